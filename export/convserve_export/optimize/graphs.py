"""Reading, editing and running ONNX graphs. An edit works on a clone, which shares the weights that it leaves alone."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx_ir.passes import common as passes

from convserve.card import INPUT_NAME
from convserve.cpus import cpu_budget
from convserve.errors import ModelError
from convserve.images import Pixels
from convserve.session import InferenceSession, one_line, open_session

T = TypeVar("T")
R = TypeVar("R")
Floats = NDArray[np.float32]

BATCH = 4  # the middle of what a server's lane takes
_MOST_LANES = 8  # each holds a batch's activations


def editable(proto: onnx.ModelProto, opset: int) -> ir.Model:
    """The model at `opset`, with every constant as an initializer and no inner shapes for an edit to outdate."""
    model = ir.from_proto(proto)
    if model.opset_imports[""] != opset:
        model = ir.from_proto(onnx.version_converter.convert_version(proto, opset))
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))
    ir.passes.Sequential(
        passes.InlinePass(),
        passes.RemoveInitializersFromInputsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.IdentityEliminationPass(),
        passes.NameFixPass(),
    )(model)
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = value.type = None
    return model


def tidy(model: ir.Model) -> ir.Model:
    """Finish an edit: order the nodes, drop what nothing reads, and make names unique."""
    ir.passes.Sequential(passes.TopologicalSortPass(), passes.RemoveUnusedNodesPass(), passes.NameFixPass())(model)
    return model


def input_shape(model: ir.Model) -> tuple[int, int, int]:
    shape = model.graph.inputs[0].shape
    assert shape is not None
    height, width, channels = ir.Shape(shape[1:]).numpy()
    return height, width, channels


def constant(value: ir.Value | None) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def add_constant(graph: ir.Graph, name: str, array: ArrayLike) -> ir.Value:
    name = next(free for number in itertools.count() if (free := f"{name}.{number}") not in graph.initializers)
    value = ir.val(name, const_value=ir.tensor(np.array(array, order="C"), name=name))
    graph.register_initializer(value)
    return value


def add_node(graph: ir.Graph, op: str, *inputs: ir.Value | ArrayLike | None, **attributes: Any) -> ir.Value:
    """Append a node and return its output. Inputs that are arrays become initializers."""
    values = [x if x is None or isinstance(x, ir.Value) else add_constant(graph, op, x) for x in inputs]
    return ir.node(op, values, attributes, graph=graph).outputs[0]


def only_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    """The node that reads `value`, if it is the only one and one of `ops`."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type in ops and not value.is_graph_output() else None


def name_of(value: ir.Value | None) -> str:
    name = value.name if value else None
    assert name  # `editable` and `tidy` name everything
    return name


def up_to(model: ir.Model, tensors: Sequence[str]) -> ir.Model:
    """The part of the model that computes these inner tensors, with them as its outputs."""
    model = model.clone()
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs[:] = [values[name] for name in tensors]
    return tidy(model)


def session_for(model: ir.Model) -> InferenceSession:
    """A session of one thread, as in a server's lane."""
    return open_session(ir.to_proto(model).SerializeToString())


def in_lanes(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`work` on every item, one lane for each core, in order. Only one result for each lane waits in memory."""
    lanes = min(cpu_budget(), _MOST_LANES)
    with ThreadPoolExecutor(lanes) as pool:
        for start in range(0, len(items), lanes):
            yield from pool.map(work, items[start : start + lanes])


def batches(pixels: Pixels, size: int = BATCH) -> list[Pixels]:
    return [pixels[start : start + size] for start in range(0, len(pixels), size)]


def run(session: InferenceSession, pixels: Pixels) -> list[NDArray[Any]]:
    try:
        return list(session.run(None, {INPUT_NAME: pixels}))
    except Exception as error:  # onnxruntime's errors share no base class
        raise ModelError(f"the model failed to run: {one_line(error)}") from None


def predict(model: ir.Model, pixels: Pixels) -> NDArray[Any]:
    """The model's output for any number of pictures."""
    session = session_for(model)
    return np.concatenate(list(in_lanes(lambda batch: run(session, batch)[0], batches(pixels))))

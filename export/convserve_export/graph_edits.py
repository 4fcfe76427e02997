"""Reading and editing ONNX graphs. An edit works on a clone, which shares the weights that it leaves alone."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray
from onnx_ir.passes import common as passes

Floats = NDArray[np.float32]


def editable(proto: onnx.ModelProto, opset: int | None = None) -> ir.Model:
    """The model at `opset` or its own, with every constant an initializer and no inner shapes for edits to outdate."""
    model = ir.from_proto(proto)
    if "ai.onnx" in model.opset_imports:  # another spelling of the default domain
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    opset = opset or model.opset_imports[""]
    if model.opset_imports[""] != opset:
        model = ir.from_proto(onnx.version_converter.convert_version(proto, opset))
    needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed, 4)  # before version 4, constants had to be inputs as well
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
    numbers = itertools.count(len(graph.initializers))
    name = next(free for number in numbers if (free := f"{name}.{number}") not in graph.initializers)
    value = ir.val(name, const_value=ir.tensor(np.array(array, order="C"), name=name))
    graph.register_initializer(value)
    return value


def add_node(
    graph: ir.Graph, op: str, *inputs: ir.Value | ArrayLike | None, name: str | None = None, **attributes: Any
) -> ir.Value:
    """Append a node and return its output. Inputs that are arrays become initializers."""
    values = [x if x is None or isinstance(x, ir.Value) else add_constant(graph, op, x) for x in inputs]
    return ir.node(op, values, attributes, name=name, graph=graph).outputs[0]


def only_reader(value: ir.Value, *ops: str) -> ir.Node | None:
    """The node that reads `value`, if it is the only one and one of `ops`."""
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and readers[0].op_type in ops and not value.is_graph_output() else None


def upstream(*values: ir.Value) -> set[ir.Node]:
    """The nodes that compute `values`."""
    found: set[ir.Node] = set()
    waiting = [value.producer() for value in values]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += node.predecessors()
    return found


def name_of(value: ir.Value | None) -> str:
    name = value.name if value else None
    assert name  # `editable` and `tidy` name everything
    return name


def up_to(model: ir.Model, tensors: Sequence[str]) -> ir.Model:
    """The part of the model that computes these inner tensors, with them as its outputs."""
    part = model.clone()
    values = ir.convenience.create_value_mapping(part.graph, include_subgraphs=False)
    part.graph.outputs[:] = [values[name] for name in tensors]
    return passes.RemoveUnusedNodesPass()(part).model


def serialised(model: ir.Model) -> bytes:
    content: bytes = ir.to_proto(model).SerializeToString()
    return content

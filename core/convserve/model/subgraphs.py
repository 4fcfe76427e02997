"""Parts of an ONNX graph that run on their own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from convserve.model.card import OUTPUT_NAME
from convserve.model.file import ModelSource, read_model


class Cascade(NamedTuple):
    """Each stage is a whole model, from the cascade's input to probabilities."""

    first: ir.Model
    threshold: float  # where the first stage's best class leads the next by less, the second stage answers
    second: ir.Model


def extract(model: ir.Model, outputs: Sequence[str], fed: Mapping[str, int] | None = None) -> ir.Model:
    """The part of `model` that computes the tensors `outputs`. It shares its weights with `model`.

    `fed` names tensors, with their ONNX types, that become further inputs instead of being computed.
    """
    model = model.clone()
    graph, values = model.graph, ir.convenience.create_value_mapping(model.graph)
    graph.outputs[:] = [values[name] for name in outputs]
    for name, dtype in (fed or {}).items():
        values[name].name = f"{name}/unused"
        graph.inputs.append(ir.val(name, ir.DataType(dtype)))
        values[name].replace_all_uses_with(graph.inputs[-1], replace_graph_outputs=True)
    model.ir_version = max(4, model.ir_version)  # before version 4, constants had to be inputs as well
    return RemoveUnusedNodesPass()(model).model


def split_cascade(source: ModelSource) -> Cascade:
    """Undo the joining of two networks by `optimize`, which ends in an If whose first branch is the second network."""
    model = ir.from_proto(read_model(source))
    last = {node.op_type: node for node in model.graph}
    guesses, threshold = last["TopK"].inputs[0], last["Less"].inputs[1]
    assert guesses is not None
    assert threshold is not None
    assert threshold.const_value is not None
    first = extract(model, [str(guesses.name)])

    branch = last["If"].attributes["then_branch"].as_graph()
    unsure, answers = branch[0].outputs[0], branch[-1].inputs[2]  # of its GatherND, and into its ScatterND
    assert answers is not None
    unsure.replace_all_uses_with(model.graph.inputs[0])
    nodes, weights = list(branch)[1:-1], list(branch.initializers.values())
    branch.initializers.clear()
    branch.remove(nodes)
    model.graph.extend(nodes)
    for weight in weights:
        model.graph.register_initializer(weight)
    model.graph.outputs[:] = [answers]
    second = RemoveUnusedNodesPass()(model).model
    first.graph.outputs[0].name = answers.name = OUTPUT_NAME
    return Cascade(first, float(threshold.const_value.numpy()), second)


def serialised(model: ir.Model) -> bytes:
    content: bytes = ir.to_proto(model).SerializeToString()
    return content


def subgraph_reads(node: onnx.NodeProto) -> Iterator[str]:
    """The tensors that the nodes inside this one's branches or loop read."""
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from inner.input
            yield from subgraph_reads(inner)


def downstream(model: onnx.ModelProto, start: str, cut: str | None = None) -> set[str]:
    """The tensors whose values depend on `start` by a way that does not pass through `cut`."""
    reached = {start}
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint((*node.input, *subgraph_reads(node))):
            reached.update(name for name in node.output if name and name != cut)
    return reached

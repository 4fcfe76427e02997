"""Parts of an ONNX graph that run on their own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from convserve.model.card import OUTPUT_NAME
from convserve.model.protos import onnx


class CascadeRule(NamedTuple):
    threshold: float  # the second stage runs for the images whose first answer has a smaller margin
    averages: bool = False  # their answer is the mean of both stages'; otherwise it is the second's
    multi_label: bool = False


class Cascade(NamedTuple):
    """Each stage is a whole model, from the cascade's input to probabilities. The first has the other outputs too."""

    first: onnx.ModelProto
    rule: CascadeRule
    second: onnx.ModelProto


def extract(
    model: onnx.ModelProto,
    outputs: Sequence[str],
    fed: Mapping[str, int] | None = None,
    inner: onnx.GraphProto | None = None,
) -> onnx.ModelProto:
    """The part of `model`, or of a graph `inner` to it, that computes the tensors `outputs`.

    `fed` names tensors, with their ONNX types, that become further inputs instead of being computed.
    """
    graph, fed = inner or model.graph, fed or {}
    needed, nodes = set(outputs), []
    for node in reversed(graph.node):
        if needed.intersection(node.output).difference(fed):
            nodes.append(node)
            needed.update(filter(None, (*node.input, *subgraph_reads(node))))
    # Before IR version 4, constants had to be inputs as well.
    part = onnx.ModelProto(ir_version=max(4, model.ir_version), opset_import=model.opset_import)
    stored = {weight.name for weight in model.graph.initializer}
    part.graph.name = "part"
    part.graph.node.extend(reversed(nodes))
    part.graph.input.extend(value for value in model.graph.input if value.name not in stored)
    for name, dtype in fed.items():
        part.graph.input.add(name=name).type.tensor_type.elem_type = dtype
    part.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    part.graph.initializer.extend(weight for weight in graph.initializer if weight.name in needed)
    return part


def split_cascade(model: onnx.ModelProto) -> Cascade:
    """Undo the joining of two networks by `optimize`, which ends in an If that holds the second. This edits `model`."""
    last = {node.op_type: node for node in model.graph.node}
    (threshold,) = (weight for weight in model.graph.initializer if weight.name == last["Less"].input[1])
    (branch,) = (attribute.g for attribute in last["If"].attribute if attribute.name == "then_branch")
    gather, *_, scatter = branch.node  # one picks the unsure images, and the other puts their answers in place
    gather.op_type = "Identity"
    del gather.input[1:]
    makers = {node.output[0]: node for node in branch.node}
    answers = makers[scatter.input[2]]
    if averages := answers.op_type == "Mean":
        (answers,) = (makers[name] for name in answers.input if makers[name].input[:1] != scatter.input[:1])
    first = extract(model, [scatter.input[0], *(output.name for output in model.graph.output[1:])])
    second = extract(model, [answers.output[0] if averages else scatter.input[2]], inner=branch)
    for stage in (first, second):
        stage.graph.node.add(op_type="Identity", input=[stage.graph.output[0].name], output=[OUTPUT_NAME])
        stage.graph.output[0].CopyFrom(model.graph.output[0])
    multi_label = next(node for node in model.graph.node if last["Less"].input[0] in node.output).op_type != "MatMul"
    (cut,) = threshold.float_data or np.frombuffer(threshold.raw_data, "<f4")
    return Cascade(first, CascadeRule(float(cut), averages, multi_label), second)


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

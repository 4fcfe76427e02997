"""Parts of an ONNX graph that run on their own."""

from collections.abc import Collection, Mapping

import onnx

from convserve.model.card import INPUT_NAME
from convserve.runtime.session import InferenceSession, open_session


def open_part(
    model: onnx.ModelProto, outputs: Collection[str], fed: Mapping[str, int] | None = None
) -> InferenceSession:
    """A session that takes the image and computes `outputs`, with only the nodes that they need.

    `fed` names tensors, with their ONNX types, that become further inputs instead of being computed.
    """
    fed = fed or {}
    needed, nodes = set(outputs), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output).difference(fed):
            nodes.append(node)
            needed |= reads(node)
    inputs = [value for value in model.graph.input if value.name == INPUT_NAME]
    inputs += [onnx.helper.make_tensor_value_info(name, dtype, None) for name, dtype in fed.items()]
    graph = onnx.helper.make_graph(
        nodes[::-1],
        "part",
        inputs,
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
        [weight for weight in model.graph.initializer if weight.name in needed],
    )
    part = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(4, model.ir_version))
    return open_session(part.SerializeToString())


def reads(node: onnx.NodeProto) -> set[str]:
    """A node's inputs, and whatever its subgraphs read."""
    inner = [reads(child) for attribute in node.attribute for child in attribute.g.node]
    return set(node.input).union(*inner) - {""}


def downstream(model: onnx.ModelProto, start: str, cut: str | None = None) -> set[str]:
    """The tensors whose values depend on `start` by a way that does not pass through `cut`."""
    reached = {start}
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and reached & reads(node):
            reached.update(name for name in node.output if name != cut)
    return reached

"""What files from Azure Custom Vision, Core ML and Caffe hold, and only onnxruntime still knows."""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from convserve.errors import ModelError, one_line
from convserve_export.graph_edits import add_node

OLDEST_OPSET = 7  # that onnxruntime runs
# ONNX had these on trial until opset 10. Each is alpha * f(beta * x), or x * scale + bias.
_ACTIVATIONS = {"ScaledTanh": "Tanh", "ParametricSoftplus": "Softplus"}
_SCALINGS = {"ImageScaler": ("scale", "bias"), "Affine": ("alpha", "beta"), "Scale": ("scale", "")}


def drop_zip_maps(model: onnx.ModelProto) -> None:
    """An output that maps class names to scores becomes those scores, under the same name."""
    for node in model.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output, node.name))
            for value in (*model.graph.output, *model.graph.value_info):
                if value.name in node.output:
                    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))


def at_runnable_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """This edits `model`."""
    versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if not versions:  # as in a linear model of scikit-learn
        model.opset_import.add(domain="", version=OLDEST_OPSET)
    if not versions or max(versions) >= OLDEST_OPSET:
        return model
    # The converter stops at an operator that it does not know. These keep their shapes, so Identity can stand in.
    hidden = {}
    for node in model.graph.node:
        if node.op_type in _ACTIVATIONS | _SCALINGS:
            hidden[node.output[0]] = node.SerializeToString()
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    try:
        for opset in (6, OLDEST_OPSET):  # the last step needs shapes, which cannot be inferred before opset 6
            model = onnx.version_converter.convert_version(model, opset)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ModelError(f"it has opset {max(versions)}, and cannot be brought up to 7: {one_line(error)}") from None
    for node in model.graph.node:
        if node.output[0] in hidden:
            node.ParseFromString(hidden[node.output[0]])
    return model


def replace_experimental(graph: ir.Graph) -> None:
    """Spell the operators that ONNX withdrew in standard ones. The caller sorts the graph."""
    for node in list(graph):
        if node.domain == "" and node.op_type in (*_ACTIVATIONS, *_SCALINGS, "Crop"):
            ir.convenience.replace_all_uses_with(node.outputs[0], _standard(graph, node), replace_graph_outputs=True)
            graph.remove(node, safe=True)


def _standard(graph: ir.Graph, node: ir.Node) -> ir.Value:
    def step(op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return add_node(graph, op, *inputs, name=f"{node.name}/{op}", **attributes)

    value, given = node.inputs[0], {name: attribute.value for name, attribute in node.attributes.items()}
    if node.op_type == "Crop":
        left, top, right, bottom = given["border"]
        ends = np.add([top, left], given["scale"]).tolist() if "scale" in given else [-bottom, -right]
        return step("Slice", value, starts=[top, left], ends=[end or 2**31 for end in ends], axes=[2, 3])
    if node.op_type in _ACTIVATIONS:
        value = step(_ACTIVATIONS[node.op_type], step("Mul", value, np.float32(given["beta"])))
        return step("Mul", value, np.float32(given["alpha"]))
    scale, bias = _SCALINGS[node.op_type]
    value, offset = step("Mul", value, np.float32(given.get(scale, 1))), np.array(given.get(bias, 0), np.float32)
    return step("Add", value, offset.reshape(-1, 1, 1) if offset.ndim else offset) if offset.any() else value

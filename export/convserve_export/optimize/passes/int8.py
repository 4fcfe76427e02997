"""Static int8 in QDQ form: uint8 activations with one scale a tensor, and weights with one scale an output channel."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from threadpoolctl import threadpool_limits

from convserve.imaging.decode import Pixels
from convserve_export.graph_edits import add_constant, add_node, name_of, only_reader, tidy, upstream
from convserve_export.optimize.inference import in_parallel
from convserve_export.optimize.passes.calibration import QuantParams, observe
from convserve_export.optimize.passes.rounding import Rounded, round_layer
from convserve_export.optimize.passes.weight_layers import Projection, WeightLayer, answering_layers

# How much worse an error from clipping is than one from rounding. Some networks shrug off the loss of their rare,
# large activations, and others depend on them, so the caller measures each.
CLIP_COSTS = (8, 128, 4096)
# onnxruntime quantises a float layer that it finds between DequantizeLinear and QuantizeLinear, even through a change
# of shape, and its weights can saturate. These nodes therefore get the same values by plain arithmetic.
_KEPT_FROM_QDQ = (
    *("Conv", "ConvTranspose", "Gemm", "MatMul"),
    *("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice"),
)
_FLOAT_READERS = ("Reshape", "HardSwish", "HardSigmoid", "Sigmoid")


class Quantiser:
    """Calibrates a float model once, and then builds int8 models with any of its layers left in float."""

    def __init__(self, model: ir.Model, pixels: Pixels) -> None:
        self._model = model
        layers = quantisable(model)
        self.layers = [layer.name for layer in layers]
        # BLAS's threads spin. Beside our own, or beside any busy process, that makes calibration many times slower.
        with threadpool_limits(1, "blas"):
            self._calibrate(layers, pixels)

    def _calibrate(self, layers: list[WeightLayer], pixels: Pixels) -> None:
        model = self._model
        sources = _integer_tensors(model, layers)
        ranges, moments = observe(model, pixels, {name_of(source) for source in sources.values()}, layers)

        def quant_params(source: ir.Value, clip_cost: int) -> QuantParams:
            return (
                (np.float32(1), np.uint8(0))
                if _pixels_under(source)
                else ranges[name_of(source)].quant_params(clip_cost)
            )

        self._params = {
            cost: {name_of(tensor): quant_params(source, cost) for tensor, source in sources.items()}
            for cost in CLIP_COSTS
        }

        def rounded(layer: WeightLayer) -> Rounded:
            finest = min(float(params_by_tensor[name_of(layer.input)][0]) for params_by_tensor in self._params.values())
            return round_layer(layer, moments.pop(layer.name), finest)

        self._rounded = dict(zip(self.layers, in_parallel(rounded, layers), strict=True))

    def build(self, clip_cost: int = CLIP_COSTS[-1], in_float: Collection[str] = ()) -> ir.Model:
        model = self._model.clone()
        graph, params_by_tensor = model.graph, self._params[clip_cost]
        layers = [layer for layer in quantisable(model) if layer.name not in in_float]
        for layer in layers:
            rounded = self._rounded[layer.name]
            zeros = np.zeros(len(rounded.scales), np.int8)
            if isinstance(layer, Projection):
                weight = add_node(graph, "DequantizeLinear", rounded.weight.T, rounded.scales, zeros, axis=1)
                layer.connect(weight, add_constant(graph, f"{layer.name}.bias", rounded.bias.astype(np.float32)))
                continue
            bias_scales = rounded.scales * params_by_tensor[name_of(layer.input)][0]
            bias = np.rint(rounded.bias / bias_scales).astype(np.int32)
            layer.connect(
                add_node(graph, "DequantizeLinear", rounded.weight, rounded.scales, zeros, axis=0),
                add_node(graph, "DequantizeLinear", bias, bias_scales, axis=0),
            )
        integer_nodes = {layer.node for layer in layers}
        for tensor in _integer_tensors(model, layers):
            scale, zero = params_by_tensor[name_of(tensor)]
            uses = tensor.uses()
            whole = _pixels_under(tensor) or add_node(graph, "QuantizeLinear", tensor, scale, zero)
            restored = add_node(graph, "DequantizeLinear", whole, scale, zero)
            floats = add_node(graph, "Cast", whole, to=ir.DataType.FLOAT)
            floats = add_node(graph, "Mul", add_node(graph, "Sub", floats, np.float32(zero)) if zero else floats, scale)
            for node, index in uses:
                stays_float = node.op_type in _KEPT_FROM_QDQ and node not in integer_nodes
                node.replace_input_with(index, floats if stays_float else restored)
        return tidy(model)


def quantisable(model: ir.Model) -> list[WeightLayer]:
    """Every layer but those that give the logits, which cost little and whose errors nothing averages out.

    What only the further outputs need, such as the distance, stays as it is.
    A depthwise convolution before a gate stays in float too. It is no faster in int8, and doubles the divergence.
    """
    layers = answering_layers(model)
    inner = upstream(*(layer.input for layer in layers))
    layers = [layer for layer in layers if layer.node in inner]
    return [layer for layer in layers if not (layer.groups > 1 and layer.weight.shape[1] == 1 and _gives_floats(layer))]


def _integer_tensors(model: ir.Model, layers: list[WeightLayer]) -> dict[ir.Value, ir.Value]:
    """The tensors that become uint8, each with the tensor whose range it takes."""
    tensors = {layer.input: layer.input for layer in layers}
    outputs = [_activated(layer.node) for layer in layers if not _gives_floats(layer)]
    tensors |= {output: output for output in outputs}
    for node in model.graph:
        if node.op_type == "MaxPool" and (source := node.inputs[0]) in tensors:
            tensors[node.outputs[0]] = tensors[source]
        elif node.op_type in ("Add", "Concat") and all(value in tensors for value in node.inputs):
            tensors[_activated(node)] = _activated(node)
    return tensors


def _gives_floats(layer: WeightLayer) -> bool:
    """Whether what follows needs floats anyway, so that rounding the layer's output would only add an error.

    That holds for attention, GELU and gates such as SiLU. It also holds for a grid that is reshaped into tokens, and
    there it matters more: with an open batch size, OpenVINO drops the bias of a layer whose rounded output is reshaped.
    """
    readers = {node.op_type for node in layer.node.outputs[0].consumers()}
    return isinstance(layer, Projection) or not readers.isdisjoint(_FLOAT_READERS)


def _activated(node: ir.Node) -> ir.Value:
    """The node's output after a ReLU or Clip, which the uint8 range then does for nothing."""
    return (only_reader(node.outputs[0], "Relu", "Clip") or node).outputs[0]


def _pixels_under(tensor: ir.Value) -> ir.Value | None:
    """The uint8 pixels, in any order, that `tensor` is a cast of, if it is one. There is nothing to round in those."""
    node = tensor.producer()
    source = node.inputs[0] if node is not None and node.op_type == "Cast" else None
    origin = source
    while origin is not None and (move := origin.producer()) and move.op_type in ("Transpose", "Reshape"):
        origin = move.inputs[0]
    return source if origin is not None and origin.is_graph_input() else None

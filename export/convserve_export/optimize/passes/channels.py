"""Edits to single channels that leave the network's output as it is: dropping dead ones, and rescaling the rest."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convserve.imaging.decode import Pixels
from convserve_export.graph_edits import Floats, add_node, name_of, tidy
from convserve_export.optimize.passes.calibration import observe
from convserve_export.optimize.passes.weight_layers import WeightLayer, layers_of

# Each keeps channels apart, and commutes with a positive scale.
_TRANSPARENT = ("Relu", "LeakyRelu", "MaxPool", "AveragePool", "GlobalAveragePool", "Add")
# Weight decay leaves unused filters tiny rather than zero. Below this share of a layer's largest weight,
# float32 loses them in its sums.
_NEGLIGIBLE = 1e-7
_CHANNEL_BLOCK = 8  # kernels fall to a slower path at other widths
_MOST_GAIN = 16


@dataclass
class _Bundle:
    """Tensors that share their channels, such as a residual stream, with the convolutions at either end."""

    tensors: list[ir.Value]
    writers: list[WeightLayer] = field(default_factory=list)
    readers: list[WeightLayer] = field(default_factory=list)


def drop_dead_channels(model: ir.Model) -> ir.Model | None:
    """Remove channels that are always zero, or that nothing reads. None if there are too few."""
    model, dropped = model.clone(), False
    for bundle in _bundles(model):
        if any(layer.groups > 1 for layer in bundle.writers + bundle.readers):
            continue
        silent = np.all([_silent(layer) for layer in bundle.writers], axis=0)
        unread = np.all([_negligible(layer.weight.swapaxes(0, 1)) for layer in bundle.readers], axis=0)
        dead = silent | unread
        width = max(1, -(-int((~dead).sum()) // _CHANNEL_BLOCK)) * _CHANNEL_BLOCK
        if width < len(dead):
            kept, dropped = np.sort(np.argsort(dead, kind="stable")[:width]), True
            for layer in bundle.writers:
                layer.store(layer.weight[kept], layer.bias[kept])
            for layer in bundle.readers:
                layer.store(layer.weight[:, kept], layer.bias)
    return tidy(model) if dropped else None


def equalise(model: ir.Model, pixels: Pixels) -> ir.Model:
    """Amplify weak channels and turn down the weights that read them, as a tensor has one int8 step for all."""
    model = model.clone()
    bundles = _bundles(model)
    ranges, _ = observe(model, pixels, {name_of(layer.input) for bundle in bundles for layer in bundle.readers})
    for bundle in bundles:
        seen = [ranges[name_of(layer.input)] for layer in bundle.readers]
        peaks = np.array([np.maximum(each.highs, -each.lows).max(axis=0) for each in seen]) + 1e-20
        peak = (peaks / peaks.max(axis=1, keepdims=True)).max(axis=0)
        # The square root shares the imbalance between the activations and the weights.
        gain = np.minimum(peak**-0.5, _MOST_GAIN)
        for layer in bundle.writers:
            layer.store(layer.weight * gain[:, None, None, None], layer.bias * gain)
        for layer in bundle.readers:
            _scale_inputs(layer, 1 / gain)
    return tidy(model)


def smooth(model: ir.Model, pixels: Pixels) -> ir.Model:
    """As `equalise`, behind activations that do not commute with a scale, such as SiLU and hard swish.

    Their channels can differ a hundredfold, which is what ruins MobileNetV3 and EfficientNet in int8. Here the gain
    needs a Mul of its own, which an engine can fold into the rounding that follows it.
    """
    model = model.clone()
    dense = [layer for layer in layers_of(model) if layer.node.op_type == "Conv" and layer.groups == 1]
    readers = [layer for layer in dense if (node := layer.input.producer()) and _is_gate(node)]
    ranges, _ = observe(model, pixels, {name_of(layer.input) for layer in readers})
    for layer in readers:
        seen = ranges[name_of(layer.input)]
        peak = np.maximum(seen.highs, -seen.lows).max(axis=0) + 1e-20
        gain = np.minimum(np.sqrt(peak.max() / peak), _MOST_GAIN)
        layer.node.replace_input_with(0, add_node(model.graph, "Mul", layer.input, gain[:, None, None]))
        _scale_inputs(layer, 1 / gain)
    return tidy(model)


def _is_gate(node: ir.Node) -> bool:
    """Whether it is a hard swish, or the Mul of a SiLU or of a squeeze-and-excitation block."""
    gates = [value.producer() for value in node.inputs if value is not None and node.op_type == "Mul"]
    return node.op_type == "HardSwish" or any(gate and "Sigmoid" in gate.op_type for gate in gates)


def _scale_inputs(layer: WeightLayer, factors: Floats) -> None:
    by_filter = factors.reshape(layer.groups, -1).repeat(len(layer.weight) // layer.groups, axis=0)
    layer.store(layer.weight * by_filter[:, :, None, None], layer.bias)


def _bundles(model: ir.Model) -> list[_Bundle]:
    """Every bundle that only convolutions write and read."""
    convolutions = {layer.node: layer for layer in layers_of(model) if layer.node.op_type == "Conv"}
    bundles, taken = [], set[ir.Value]()
    for start in (node.outputs[0] for node in convolutions):
        if start in taken:
            continue
        bundle, closed = _Bundle([start]), True
        for tensor in bundle.tensors:  # grows as it is walked
            closed &= not tensor.is_graph_output()
            for node, layers in [
                (tensor.producer(), bundle.writers),
                *((n, bundle.readers) for n in tensor.consumers()),
            ]:
                if node in convolutions:
                    layers.append(convolutions[node])
                elif node is not None and node.op_type in _TRANSPARENT and node.graph is model.graph:
                    linked = dict.fromkeys([*node.inputs, node.outputs[0]])
                    bundle.tensors += [value for value in linked if value and value not in bundle.tensors]
                else:
                    closed = False
        taken.update(bundle.tensors)
        if closed and bundle.readers and len({len(layer.weight) for layer in bundle.writers}) == 1:
            bundles.append(bundle)
    return bundles


def _negligible(weight: Floats) -> NDArray[np.bool_]:
    largest = np.abs(weight).reshape(len(weight), -1).max(axis=1)
    return np.asarray(largest <= _NEGLIGIBLE * largest.max())


def _silent(layer: WeightLayer) -> NDArray[np.bool_]:
    """Which of the layer's channels are zero for any input, once a ReLU that follows has had its say."""
    rectified = all(node.op_type == "Relu" for node in layer.node.outputs[0].consumers())
    bias = np.maximum(layer.bias, 0) if rectified else np.abs(layer.bias)
    return np.asarray(_negligible(layer.weight) & (bias <= _NEGLIGIBLE * np.abs(layer.bias).max()))

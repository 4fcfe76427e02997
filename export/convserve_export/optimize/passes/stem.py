"""Cheaper ways from uint8 pixels into the first convolution."""

import numpy as np
import onnx_ir as ir

from convserve_export.graph_edits import Floats, add_node, input_shape, name_of, tidy, up_to
from convserve_export.optimize.inference import predict
from convserve_export.optimize.passes.weight_layers import WeightLayer, layers_of


def fold_stem(model: ir.Model, blocks: bool = False) -> ir.Model | None:
    """Move the normalisation into the first convolution. None if the graph does not start that way.

    `blocks` also turns a stride of s into s x s times the channels at stride 1 (space to depth), which suits kernels
    that read several channels at once. Both are exact.
    """
    model = model.clone()
    graph = model.graph
    stem = next(iter(layers_of(model)), None)
    if stem is None or stem.node.op_type != "Conv" or stem.groups != 1 or stem.dilations != [1, 1]:
        return None
    pixels = graph.inputs[0]
    height, width, channels = shape = input_shape(model)
    down, across = stem.strides
    if blocks and (down * across == 1 or height % down or width % across):
        return None
    if (found := _normalisation(model, stem, shape)) is None:
        return None
    mean, scale = found
    weight, pads, strides = stem.weight * scale[:, None, None], stem.pads(height, width), stem.strides

    if blocks:
        weight, pads = _in_blocks(weight, pads, strides, (height, width))
        height, width, strides, mean = height // down, width // across, [1, 1], np.tile(mean, down * across)
        pixels = add_node(graph, "Reshape", pixels, [0, height, down, width, across * channels])
        pixels = add_node(graph, "Transpose", pixels, perm=[0, 1, 3, 2, 4])
        pixels = add_node(graph, "Reshape", pixels, [0, height, width, len(mean)])
    if weight.shape[2:] == (1, 1) and strides == [1, 1] and not any(pads):
        return _as_projection(model, stem, pixels, weight[:, :, 0, 0], mean)
    pixels = add_node(graph, "Transpose", pixels, perm=[0, 3, 1, 2])
    planes = add_node(graph, "Cast", pixels, to=ir.DataType.FLOAT)
    if any(pads):  # zero padding stands for the mean, which therefore cannot move into the bias
        planes, mean = add_node(graph, "Sub", planes, mean[:, None, None]), 0 * mean

    stem.node.replace_input_with(0, planes)
    stem.node.attributes.clear()
    stem.node.attributes.add(ir.AttrInt64s("pads", pads))
    stem.node.attributes.add(ir.AttrInt64s("strides", strides))
    stem.store(weight, stem.bias - weight.sum(axis=(2, 3), dtype=np.float64) @ mean)
    return tidy(model)


def _as_projection(model: ir.Model, stem: WeightLayer, pixels: ir.Value, weight: Floats, mean: Floats) -> ir.Model:
    """Patches that do not overlap, as a transformer's, are a plain matrix product. In int8 that gives floats."""
    graph = model.graph
    product = add_node(graph, "MatMul", add_node(graph, "Cast", pixels, to=ir.DataType.FLOAT), weight.T, name=stem.name)
    bias = (stem.bias - weight.astype(np.float64) @ mean).astype(np.float32)
    planes = add_node(graph, "Transpose", add_node(graph, "Add", product, bias), perm=[0, 3, 1, 2])
    stem.node.outputs[0].replace_all_uses_with(planes)
    planes.name, stem.node.outputs[0].name = stem.node.outputs[0].name, "replaced"
    graph.remove(stem.node, safe=True)
    return tidy(model)


def _normalisation(model: ir.Model, stem: WeightLayer, shape: tuple[int, int, int]) -> tuple[Floats, Floats] | None:
    """Each channel's mean and scale, if the stem reads (pixels - mean) * scale. Probed, as exporters' nodes vary."""
    probes = np.random.default_rng(0).integers(0, 256, (4, *shape), np.uint8)
    probes[0], probes[1] = 0, 255
    seen = predict(up_to(model, [name_of(stem.input)]), probes)
    if seen.shape != probes.transpose(0, 3, 1, 2).shape:
        return None
    black, white = seen[:2, :, 0, 0].astype(np.float64)
    scale = (white - black) / 255
    if not scale.all() or np.abs((seen.transpose(0, 2, 3, 1) - black) / scale - probes).max() > 1e-3:
        return None
    return (-black / scale).astype(np.float32), scale.astype(np.float32)


def _in_blocks(weight: Floats, pads: list[int], strides: list[int], size: tuple[int, int]) -> tuple[Floats, list[int]]:
    """The filters and pads that give the same output from blocks of `strides` pixels, ordered row, column, channel."""
    before, after, kernel, stride = (
        np.array(pads[:2]),
        np.array(pads[2:]),
        np.array(weight.shape[2:]),
        np.array(strides),
    )
    lead = -before % stride  # zero weights, so that the window starts and ends on the edge of a block
    trail = -(lead + kernel) % stride
    rows, columns = taps = (lead + kernel + trail) // stride
    weight = np.pad(weight, [(0, 0), (0, 0), *zip(lead, trail, strict=True)])
    weight = weight.reshape(*weight.shape[:2], rows, strides[0], columns, strides[1]).transpose(0, 3, 5, 1, 2, 4)
    first = (before + lead) // stride
    last = (size + before + after - kernel) // stride + taps - first - size // stride
    return weight.reshape(len(weight), -1, rows, columns), [*first.tolist(), *last.tolist()]

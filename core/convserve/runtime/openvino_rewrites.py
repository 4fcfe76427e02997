"""Rewrites that make a float graph cheaper on OpenVINO. Each gives the same result but for rounding.

They edit OpenVINO's own graph, at load, since they suit its kernels and would slow onnxruntime's.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.runtime.openvino_library import operators
from convserve.runtime.outputs import Floats

_CHANNELS_FIRST = [0, 3, 1, 2]
_NORMALISING = ("Add", "Subtract", "Multiply", "Divide")

# Winograd's F(2, 3): of four inputs and three weights, four products give two outputs. Each product takes two inputs.
_INPUT_PLACES = ((0, 2), (1, 2), (1, 2), (1, 3))
_INPUT_SIGNS = ((1, -1), (1, 1), (-1, 1), (1, -1))
_WEIGHT_TRANSFORM = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
# With fewer channels or more places, the transforms cost what is saved. With fewer places, the larger weights do.
_LEAST_CHANNELS = 64
_PLACES = range(14 * 14, 64 * 64 + 1)


def fold_stem(graph: Any) -> None:
    """Let the first convolution read the pixels as they lie, with each stride's columns side by side as channels.

    That saves two transpositions, and the fourth, empty channel that bf16's pairs need.
    """
    ops = operators()
    for conv, weight in _convolutions(graph):
        steps: list[tuple[Any, Floats]] = []
        node = conv.input_value(0).node
        while node.get_type_name() in _NORMALISING and (values := _constant(node, 1)) is not None:
            steps.insert(0, (getattr(ops, node.get_type_name().lower()), values))
            node = node.input_value(0).node
        transpose = node.input_value(0).node if node.get_type_name() == "Convert" else node
        if transpose.get_type_name() != "Transpose" or not np.array_equal(_constant(transpose, 1), _CHANNELS_FIRST):
            continue
        if _sides(transpose.output(0)) != _sides(conv.input_value(0)):  # as when a mean spreads grey to three channels
            continue
        (channels, height, width), (down, across) = _sides(conv.input_value(0)), conv.get_strides()
        (top, left), (bottom, _) = conv.get_pads_begin(), conv.get_pads_end()
        before = -left % across
        weight = np.pad(weight, [(0, 0), (0, 0), (0, 0), (before, -(before + weight.shape[3]) % across)])
        left, columns = (left + before) // across, weight.shape[3] // across
        right = _sides(conv.output(0))[2] - 1 + columns - width // across - left
        for_each_channel = ((), (1,), (channels, 1, 1), (1, channels, 1, 1))
        if width % across or right < 0 or any(values.shape not in for_each_channel for _, values in steps):
            continue
        rows = ops.convert(ops.reshape(transpose.input_value(0), [0, height, width * channels], True), "f32")
        for operation, values in steps:
            rows = operation(rows, np.resize(values, width * channels))
        planes = ops.transpose(ops.reshape(rows, [0, height, -1, across * channels], True), _CHANNELS_FIRST)
        weight = np.moveaxis(weight.reshape(*weight.shape[:3], columns, across), 4, 1)
        weight = weight.reshape(len(weight), across * channels, -1, columns)
        folded = ops.convolution(planes, _weights(weight), [down, 1], [top, left], [bottom, right], [1, 1])
        conv.output(0).replace(folded.output(0))


def transpose_weights(graph: Any) -> None:
    """Store dense layers' weights as OpenVINO wants them, or each compiled copy makes and keeps its own."""
    ops = operators()
    for node in graph.get_ordered_ops():
        weight = _constant(node, 1) if node.get_type_name() == "MatMul" and not node.get_transpose_b() else None
        if weight is not None and weight.ndim == 2 and weight.dtype == np.float32:
            product = ops.matmul(node.input_value(0), _weights(weight.T), node.get_transpose_a(), True)
            node.output(0).replace(product.output(0))


def use_winograd(graph: Any) -> None:
    """Compute 3x3 convolutions in tiles of 2x2 outputs, by 16 products where the plain way takes 36."""
    for conv, weight in _convolutions(graph):
        _, height, width = _sides(conv.input_value(0))
        settings = {*conv.get_strides(), *conv.get_pads_begin(), *conv.get_pads_end()}
        fits = weight.shape[2:] == (3, 3) and settings == {1} and height % 2 == width % 2 == 0
        if fits and min(weight.shape[:2]) >= _LEAST_CHANNELS and height * width in _PLACES:
            conv.output(0).replace(_winograd(conv.input_value(0), weight).output(0))


def _winograd(planes: Any, weight: Floats) -> Any:
    ops = operators()

    def product(row: int, column: int) -> Any:
        (top, bottom), (left, right) = _INPUT_PLACES[row], _INPUT_PLACES[column]
        signs = _weights(np.tile(np.outer(_INPUT_SIGNS[row], _INPUT_SIGNS[column]), (weight.shape[1], 1, 1, 1, 1)))
        # A tile's 4x4 inputs begin one place before it, and the padding moves the 2x2 kernel to the places it needs.
        pads, dilations = ([1 - top, 1 - left], [bottom - 2, right - 2]), [bottom - top, right - left]
        mixed = ops.group_convolution(planes, signs, [2, 2], *pads, dilations)
        taps = np.outer(_WEIGHT_TRANSFORM[row], _WEIGHT_TRANSFORM[column])
        transformed = _weights(np.einsum("oiyx,yx->oi", weight, taps)[..., None, None])
        return ops.convolution(mixed, transformed, [1, 1], [0, 0], [0, 0], [1, 1])

    columns = zip(*(_two_outputs([product(row, column) for row in range(4)]) for column in range(4)), strict=True)
    quarters = [quarter for row in columns for quarter in _two_outputs(row)]
    return ops.depth_to_space(ops.concat(quarters, 1), "blocks_first", 2)


def _two_outputs(products: Sequence[Any]) -> tuple[Any, Any]:
    ops, (a, b, c, d) = operators(), products
    return ops.add(ops.add(a, b), c), ops.subtract(ops.subtract(b, c), d)


def _convolutions(graph: Any) -> list[tuple[Any, Floats]]:
    """Those over two known sides, without dilation, and their float weights."""
    return [
        (node, weight)
        for node in graph.get_ordered_ops()
        if node.get_type_name() == "Convolution"
        and list(node.get_dilations()) == [1, 1]
        and _sides(node.input_value(0))
        and node.get_output_element_type(0).get_type_name() == "f32"
        and (weight := _constant(node, 1)) is not None
    ]


def _weights(values: NDArray[Any]) -> Any:
    """An operator that is given a bare array copies it by way of a Python list, which is twenty times slower."""
    return operators().constant(np.ascontiguousarray(values, np.float32))


def _constant(node: Any, index: int) -> Any:
    source = node.input_value(index).node
    return source.data if source.get_type_name() == "Constant" else None


def _sides(value: Any) -> list[int]:
    """Its shape without the batch, or nothing if that is not known."""
    sides = list(value.partial_shape)[1:] if value.partial_shape.rank.is_static else []
    return [side.get_length() for side in sides] if all(side.is_static for side in sides) else []

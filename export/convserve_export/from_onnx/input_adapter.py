"""What a foreign graph takes, and the nodes that make it out of uint8 RGB pixels."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convserve.errors import ModelError
from convserve.imaging.decode import Pixels
from convserve.model.export_advice import flat_image, is_flat
from convserve_export.graph_edits import add_node, constant, only_reader
from convserve_export.size import format_size
from convserve_export.spec import ExportSpec

Layout = Literal["nchw", "nhwc"]


@dataclass(frozen=True)
class InputAdapter:
    name: str
    dtype: ir.DataType
    layout: str  # nchw, nhwc, or nhw for grey images without an axis for channels
    batch: int | None  # where the graph fixes it
    fixed: ExportSpec  # the size and channels, where the graph fixes them
    quant_params: tuple[NDArray[Any], NDArray[Any]] | None  # the scale and zero point of a quantised input
    flat: tuple[int, ...] | None = None  # the shape of each image, where the graph takes it as one row of values
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    bgr: bool = False

    @classmethod
    def of(cls, graph: ir.Graph, layout: Layout | None, given: ExportSpec) -> Self:
        if len(graph.inputs) != 1:
            names = ", ".join(repr(value.name) for value in graph.inputs)
            raise ModelError(f"it has {len(graph.inputs)} inputs ({names}); a classifier has one, the image")
        value = graph.inputs[0]
        dtype = value.dtype
        if dtype is None or not (dtype.is_floating_point() or dtype.is_integer()):
            raise ModelError(f"its input holds {dtype}, not pixels; export it without its own image decoding")
        declared = [None] * 4 if value.shape is None else value.shape
        dims = [dim if isinstance(dim, int) and dim > 0 else None for dim in declared]
        if is_flat(dims):
            fixed, flat = _unflatten(dims[1:], layout, given)
            return cls(str(value.name), dtype, layout or "nhwc", dims[0], fixed, _quant_params(value), flat)
        axes = _layout(dims, layout)
        sizes: dict[str, Any] = {"c": 1} | dict(zip(axes, dims, strict=True))
        fixed = ExportSpec(size=(sizes["w"], sizes["h"]) if sizes["h"] and sizes["w"] else None, channels=sizes["c"])
        return cls(str(value.name), dtype, axes, sizes["n"], fixed, _quant_params(value))

    def normalising(self, mean: list[float], std: list[float], bgr: bool) -> Self:
        """`mean` and `std` are red first. An integer input takes the pixels themselves unless they say otherwise."""
        untouched = not any(mean) and (np.allclose(std, 1) or np.allclose(std, 1 / 255, rtol=0.01))
        if self.dtype.is_integer() and untouched:
            zero = 128 / 255 if self.dtype == ir.DataType.INT8 else 0
            return replace(self, quant_params=None, mean=(zero,), std=(1 / 255,), bgr=bgr)
        if self.dtype.is_integer() and not self.quant_params:
            raise ModelError(f"it takes {self.dtype} pixels and normalises them itself; leave out --mean and --std")
        return replace(self, mean=tuple(mean), std=tuple(std), bgr=bgr)

    def shape(self, batch: int, height: int, width: int, channels: int) -> list[int]:
        if self.flat:
            return [batch, *self.flat]
        return [{"n": batch, "h": height, "w": width, "c": channels}[axis] for axis in self.layout]

    def feed(self, pixels: Pixels) -> NDArray[Any]:
        """The graph's input for uint8 [N, H, W, C], worked out apart from `build`, which it checks."""
        offset, scale = self._arithmetic()
        values = (pixels.astype(np.float32) - offset) * scale
        if self.quant_params:
            limits = np.iinfo(self.dtype.numpy())
            values = np.clip(np.rint(values / self.quant_params[0]) + self.quant_params[1], limits.min, limits.max)
        values = values[..., ::-1] if self.bgr else values
        values = values.transpose(0, 3, 1, 2) if self.layout == "nchw" else values
        return np.ascontiguousarray(values.reshape(self.shape(*pixels.shape)), self.dtype.numpy())

    def build(self, graph: ir.Graph, image: ir.Value) -> ir.Value:
        """Append the nodes from `image` to the graph's input. All exist in opset 7, so the graph keeps its opset."""

        def step(op: str, *inputs: Any, **attributes: Any) -> ir.Value:
            return add_node(graph, op, *inputs, name=f"normalise/{op}", **attributes)

        offset, scale = self._arithmetic()
        value, dtype, planar = image, ir.DataType.UINT8, self.layout == "nchw"
        if planar:
            value = step("Transpose", value, perm=[0, 3, 1, 2])
            offset, scale = offset[:, None, None], scale[:, None, None]
        if self.bgr:
            value, offset, scale = step("Gather", value, [2, 1, 0], axis=1 if planar else 3), offset[::-1], scale[::-1]
        if offset.any() or (scale != 1).any() or self.quant_params:
            value, dtype = step("Cast", value, to=ir.DataType.FLOAT), ir.DataType.FLOAT
            value = step("Sub", value, offset) if offset.any() else value
            value = step("Mul", value, scale) if (scale != 1).any() else value
        if self.quant_params:
            value = step("QuantizeLinear", value, *self.quant_params)
        elif dtype != self.dtype:
            value = step("Cast", value, to=self.dtype)
        if self.flat:
            return step("Reshape", value, [0, *self.flat])
        return step("Reshape", value, [0, 0, 0]) if self.layout == "nhw" else value

    def _arithmetic(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """What is taken from a grey level, and what the rest is multiplied by."""
        return (255 * np.array(self.mean)).astype(np.float32), (1 / (255 * np.array(self.std))).astype(np.float32)


def _unflatten(dims: list[int | None], layout: Layout | None, given: ExportSpec) -> tuple[ExportSpec, tuple[int, ...]]:
    """The image that fills a row of the shape `dims`, and that shape with no size left open."""
    count = math.prod(dim or 0 for dim in dims)
    area = math.prod(given.size or [0])
    channels = count // area if count and area else given.channels or 3
    if not area or channels not in (1, 3) or count not in (0, channels * area):
        fault = f"a {format_size(given.size)} image does not fill" if given.size else "does not tell its size"
        example = f", such as --size {square[0]}" if (square := flat_image(count)) else ""
        raise ModelError(
            f"it takes each image as one row of {count or 'any number of'} values, which {fault}; "
            f"give the --size that was flattened{example}"
        )
    if channels == 3 and not layout:
        raise ModelError(
            "it takes each image as one row of values; add --layout nchw if that holds one colour after the other, as "
            "PyTorch flattens, or --layout nhwc if it holds pixel after pixel, as Keras and NumPy do"
        )
    return ExportSpec(size=given.size, channels=1 if channels == 1 else 3), tuple(
        dim or channels * area for dim in dims
    )


def _layout(dims: list[int | None], asked: Layout | None) -> str:
    shape = "x".join(str(dim or "?") for dim in dims)
    if len(dims) == 3 and 3 not in (dims[0], dims[2]):
        return "nhw"
    if len(dims) != 4:
        raise ModelError(f"its input is {shape}, not a batch of images such as Nx3x224x224 or Nx224x224x3")
    channels = {"nchw": dims[1], "nhwc": dims[3]}
    possible = [layout for layout, count in channels.items() if count in (1, 3, None) and asked in (None, layout)]
    likely = [layout for layout in possible if channels[layout]] or possible
    if not likely:
        raise ModelError(f"its input is {shape}, which as {asked or 'nchw or nhwc'} has neither 1 channel nor 3")
    if len(likely) > 1:
        raise ModelError(f"its input is {shape}, so the channels could be first or last; add --layout nchw or nhwc")
    return likely[0]


def _quant_params(value: ir.Value) -> tuple[NDArray[Any], NDArray[Any]] | None:
    while moved := only_reader(value, "Transpose", "Reshape"):
        value = moved.outputs[0]
    reader = only_reader(value, "DequantizeLinear", "QLinearConv")
    scale, zero = map(constant, [*reader.inputs, None][1:3]) if reader else (None, None)
    return (scale, zero) if scale is not None and zero is not None and scale.size == 1 else None

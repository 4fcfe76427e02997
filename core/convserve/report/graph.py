"""The records that describe a graph's input, tensors and operators."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from convserve.errors import ModelError
from convserve.model.card import METADATA_KEY

Shape = tuple[int, ...]

MAX_INPUT_VALUES = 10**10  # keeps every size within the 64 bits that ONNX has for it
MAX_CHANNELS = 4  # an input axis no longer than this is taken for colour channels


@dataclass(eq=False)
class Buffer:
    """Memory that holds a weight or a layer's output. Quantising a tensor narrows its buffer and makes no new one."""

    name: str
    elements: int
    bits: int

    @property
    def bytes(self) -> int:
        return math.ceil(self.elements * self.bits / 8)


@dataclass(eq=False)
class Tensor:
    """An activation, which `varies` with the pixels and has one buffer, or a constant made from stored `buffers`."""

    shape: Shape | None
    dtype: int
    varies: bool = False
    buffers: tuple[Buffer, ...] = ()
    value: onnx.TensorProto | None = None

    @property
    def dims(self) -> Shape:
        """The shape, for callers that have checked that it is known."""
        assert self.shape is not None
        return self.shape

    @property
    def size(self) -> int:
        return math.prod(self.dims)


@dataclass(eq=False)
class Step:
    """An operator with its tensors. `inputs` is keyed by position, as optional ones may be left out."""

    node: onnx.NodeProto
    name: str
    inputs: dict[int, Tensor]
    outputs: list[Tensor] = field(default_factory=list)

    @property
    def op(self) -> str:
        """The operator's name, with its domain unless it is a standard one."""
        return self.node.op_type if self.node.domain in ("", "ai.onnx") else f"{self.node.domain}.{self.node.op_type}"

    @property
    def activations(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs.values() if tensor.varies]

    @property
    def has_shapes(self) -> bool:
        return all(tensor.shape is not None for tensor in (*self.inputs.values(), self.outputs[0]))

    def setting(self, name: str, default: Any = None, position: int = -1) -> Any:
        """An attribute, or the constant input at `position` that later opsets put in its place."""
        if position in self.inputs and (value := self.inputs[position].value) is not None:
            return numpy_helper.to_array(value).tolist()
        for attribute in self.node.attribute:
            if attribute.name == name:
                found = helper.get_attribute_value(attribute)
                return found.decode() if isinstance(found, bytes) else found
        return default


@dataclass
class Input:
    """The graph's image input. `shape` starts with the batch, which is 1 unless the graph fixes another."""

    name: str
    dtype: int
    shape: Shape
    channels_last: bool
    resized: bool
    other_channels: bool  # than the graph declares


def image_input(model: onnx.ModelProto, asked: str | Sequence[int] | None) -> Input:
    """The model's one input, at its own size or at `asked`: channels first, whatever the graph's layout."""
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored]
    if len(inputs) != 1:
        raise ModelError(f"the model has {len(inputs)} inputs; the report needs a model with one, the image")
    declared = inputs[0].type.tensor_type
    batch, *own = [max(dim.dim_value, 0) for dim in declared.shape.dim] or [0]  # 0 where the size is left open
    channels_last = len(own) > 1 and (
        any(entry.key == METADATA_KEY for entry in model.metadata_props)
        or (0 < own[-1] <= MAX_CHANNELS and not 0 < own[0] <= MAX_CHANNELS)
    )
    if asked is None:
        if not own or not all(own):
            raise ModelError("the model leaves its input size open; give one, as in --input 3x224x224")
        size = own
    else:
        size = _parse_size(asked)
        if own and len(size) != len(own):
            example = sizes([own[-1], *own[:-1]] if channels_last else own)
            raise ModelError(f"the input size {sizes(size)} has {len(size)} axes; this model takes {example}")
        if channels_last and (size[0] == own[-1] or size[-1] != own[-1]):
            size = [*size[1:], size[0]]
    axis = -1 if channels_last else 0
    other_channels = bool(own) and own[axis] not in (0, size[axis])
    return Input(inputs[0].name, declared.elem_type, (batch or 1, *size), channels_last, size != own, other_channels)


def sizes(shape: Sequence[int | float] | None) -> str:
    """A shape as 3x32x32, with ? for what is not known."""
    return "?" if shape is None else "x".join(f"{size or '?'}" for size in shape) or "1"


def _parse_size(asked: str | Sequence[int]) -> list[int]:
    text = asked if isinstance(asked, str) else "x".join(map(str, asked))
    if not re.fullmatch(r"[1-9][0-9]{0,9}(x[1-9][0-9]{0,9}){0,5}", text.lower()):
        raise ModelError(f"the input size is {text[:60]!r}; give channels, height and width, as in 3x64x64")
    size = [int(part) for part in text.lower().split("x")]
    if math.prod(size) > MAX_INPUT_VALUES:
        raise ModelError(f"the input size {text} holds {math.prod(size):,} values; the limit is {MAX_INPUT_VALUES:,}")
    return size

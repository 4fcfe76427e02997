"""Which pixels each layer's outputs depend on, followed along each axis of the image through branches and layouts."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from convserve.report import costs
from convserve.report.graph import Shape, Step, Tensor
from convserve.report.trace import Trace
from convserve.report.windows import CONVOLUTIONS, Window, windows

MAX_PERIOD = 1024  # more upsampling than this is not followed

Span = tuple[int, int] | None  # the first and the last pixel, or None for a position that no pixel reaches


@dataclass(frozen=True)
class Reach:
    """What a tensor sees along one axis of the image.

    `spans` is for the first positions, and repeats every `shift` pixels; only upsampling makes it longer than one.
    It is empty where the pattern was lost. `places` are the axes of the tensor, counted from the end, along which
    the image's axis now runs.
    """

    places: frozenset[int]
    spans: tuple[Span, ...] = ((0, 0),)
    shift: int = 1
    whole: bool = False

    @property
    def stride(self) -> Fraction | None:
        return Fraction(self.shift, len(self.spans)) if self.spans else None

    @property
    def width(self) -> int:
        return max((span[1] - span[0] + 1 for span in self.spans if span), default=0)

    def at(self, position: int) -> Span:
        repeats, phase = divmod(position, len(self.spans))
        span = self.spans[phase]
        return span and (span[0] + repeats * self.shift, span[1] + repeats * self.shift)

    def lost(self) -> "Reach":
        return Reach(frozenset(), (), whole=self.whole)

    def gathered(self, sources: Callable[[int], Iterable[int]], down: int = 1, up: int = 1) -> "Reach":
        """After an operator whose output `position` reads `sources(position)`, at `up / down` times the resolution."""
        if not 0 < len(self.spans) * up <= MAX_PERIOD:
            return self.lost()
        spans = tuple(_hull(map(self.at, sources(position))) for position in range(len(self.spans) * up))
        return replace(self, spans=spans, shift=self.shift * down)


class Field(NamedTuple):
    """What a layer sees, with an entry for each axis of the image. None is for what cannot be followed."""

    size: list[int] | None  # in pixels
    stride: list[int | float] | None
    start: list[int] | None  # the first pixel of the first position
    axes: list[int] | None  # of the output, counted from the end


def receptive_fields(trace: Trace) -> Iterator[Field]:
    """The field of each step."""
    shape = trace.image.shape
    axes = range(1 - len(shape), -1) if trace.image.channels_last else range(2 - len(shape), 0)
    seen = {trace.tensors[trace.image.name].buffers[0]: [Reach(frozenset({axis})) for axis in axes]}
    for step in trace.steps:
        # The largest input first: the others are broadcast to it.
        inputs = sorted(step.activations, key=lambda tensor: -tensor.buffers[0].elements)
        branches = ([_through(step, tensor, reach) for reach in seen[tensor.buffers[0]]] for tensor in inputs)
        reaches = [_merged(along_axis) for along_axis in zip(*branches, strict=True)]
        seen |= {tensor.buffers[0]: reaches for tensor in step.outputs}
        field = [shape[axis] if reach.whole else reach.width for axis, reach in zip(axes, reaches, strict=True)]
        strides = [int(stride) if stride.denominator == 1 else float(stride) for r in reaches if (stride := r.stride)]
        starts = [span[0] for r in reaches if len(r.spans) == 1 and not r.whole and (span := r.spans[0])]
        places = {min(r.places): r for r in reaches if len(r.places) == 1}  # fewer if two axes were merged into one
        yield Field(
            field if field and all(field) else None,
            strides if strides and len(strides) == len(axes) else None,
            starts if starts and len(starts) == len(axes) else None,
            list(places) if places and len(places) == len(axes) else None,
        )


def _merged(branches: tuple[Reach, ...]) -> Reach:
    main = branches[0]
    if any(branch.whole for branch in branches):
        return replace(main, whole=True)
    if main.stride is None or any((other.stride, other.places) != (main.stride, main.places) for other in branches):
        return main.lost()
    period = math.lcm(*(len(branch.spans) for branch in branches))
    spans = tuple(_hull(branch.at(position) for branch in branches) for position in range(period))
    return replace(main, spans=spans, shift=int(main.stride * period))


def _through(step: Step, source: Tensor, reach: Reach) -> Reach:
    if step.op not in costs.KNOWN or not step.has_shapes:
        return reach.lost()
    before, after = source.dims, step.outputs[0].dims
    rank = len(before)
    if step.op == "Transpose":
        order = list(step.setting("perm") or reversed(range(rank)))
        return replace(reach, places=frozenset(order.index(place + rank) - rank for place in reach.places))
    if step.op in costs.RESHAPES:
        return replace(reach, places=frozenset(to for place in reach.places for to in _reshaped(place, before, after)))
    mixed = {axis % rank - rank for axis in _mixed_axes(step, rank)} if rank else set()
    if reach.places & mixed:
        if not reach.places <= mixed:  # as in attention within windows
            return reach.lost()
        reach = replace(reach, whole=True)
        if any(after[place] != before[place] for place in reach.places if -place <= len(after)):
            return reach.lost()
    if step.op in costs.REDUCTIONS and len(after) < rank:
        kept = reach.places - mixed
        reach = replace(reach, places=frozenset(place + sum(axis > place for axis in mixed) for place in kept))
        return reach.lost() if reach.whole and not kept else reach
    for place in reach.places:
        # Picking one of a stack of tensors, as attention does for its queries, leaves the later axes where they are.
        in_place = after[place] == before[place] if len(after) == rank else after[place:] == before[place:]
        if window := _window_along(step, place, before, after):
            reach = _slid(reach, window) if len(reach.places) == 1 else reach.lost()
        elif not in_place and step.op not in costs.POINTWISE | {"Concat"}:
            return reach.lost()
    return reach


def _mixed_axes(step: Step, rank: int) -> Iterable[int]:
    """The input's axes along which every output depends on every position."""
    if step.op in CONVOLUTIONS | {"LRN"}:
        return [1]
    if step.op in costs.GLOBAL_POOLS | {"InstanceNormalization", "GroupNormalization"}:
        return range(2, rank)
    if step.op == "Einsum":
        return range(rank)
    if step.op in costs.PRODUCTS:
        return [-1, -2] if len(step.activations) > 1 else [-1] if step.inputs[0].varies else [-2]
    if step.op in ("LayerNormalization", "RMSNormalization"):
        return range(step.setting("axis", -1) % rank, rank)
    if step.op in ("ArgMax", "ArgMin"):
        return [step.setting("axis", 0)]
    if step.op in costs.REDUCTIONS:
        return step.setting("axes", position=1) or range(rank)
    if step.op in ("Softmax", "LogSoftmax", "LpNormalization"):
        return [step.setting("axis", -1)]
    return []


def _window_along(step: Step, place: int, before: Shape, after: Shape) -> Window | None:
    """The window that an operator slides along an axis. Padding, slicing and upsampling are windows too."""
    sliding, size, rank = windows(step), before[place], len(before)
    if -place <= len(sliding):
        return sliding[place]
    if step.op == "Pad" and 3 not in step.inputs and (pads := step.setting("pads", position=1)):
        return Window(size, 1, 1, 1, pads[place + rank], 0)
    if step.op == "Slice" and (starts := step.setting("starts", position=1)):
        axes, steps = step.setting("axes", range(len(starts)), 3), step.setting("steps", [1] * len(starts), 4)
        for axis, start, stride in zip(axes, starts, steps, strict=True):
            if axis % rank - rank == place and stride > 0:
                return Window(size, 1, stride, 1, -slice(start, None).indices(size)[0], 0)
    if step.op in ("Resize", "Upsample") and step.setting("mode", "nearest") == "nearest" and after[place] % size == 0:
        return Window(size, after[place] // size, after[place] // size, 1, 0, 0, transposed=True)
    return None


def _slid(reach: Reach, window: Window) -> Reach:
    taps, stride = range(-window.before, window.span - window.before, window.dilation), window.stride
    if window.transposed:
        return reach.gathered(lambda at: ((at - tap) // stride for tap in taps if (at - tap) % stride == 0), up=stride)
    return reach.gathered(lambda at: (at * stride + tap for tap in taps), down=stride)


def _reshaped(place: int, before: Shape, after: Shape) -> Iterator[int]:
    """The axes of `after` that hold a part of axis `place` of `before`."""
    inner, outer = math.prod(before[place:][1:]), math.prod(before[place:])
    for axis in range(-len(after), 0):
        if max(inner, math.prod(after[axis:][1:])) < min(outer, math.prod(after[axis:])):
            yield axis


def _hull(spans: Iterable[Span]) -> Span:
    ends = [end for span in spans if span for end in span]
    return (min(ends), max(ends)) if ends else None

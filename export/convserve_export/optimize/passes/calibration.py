"""What a float model's tensors look like on real images. Memory holds summaries, never all the activations."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from convserve.imaging.decode import Pixels
from convserve_export.graph_edits import Floats, name_of, up_to
from convserve_export.optimize.inference import full_batches, in_parallel, run, session_for
from convserve_export.optimize.passes.weight_layers import WeightLayer

QuantParams = tuple[np.float32, np.uint8]  # scale and zero point

_PATCHES = 8192  # sampled for each layer
_WIDEST_PART = 1200
_PATCHES_AT_ONCE = 1024


@dataclass
class Range:
    """A tensor's extremes in each image and channel: float32 [images, channels]."""

    lows: Floats
    highs: Floats
    values: float  # how many in one image are not zero, and so have a rounding error

    def quant_params(self, clip_cost: float) -> QuantParams:
        """Those of least squared error in uint8, where clipping counts `clip_cost` times as much as rounding."""
        low, high = min(float(self.lows.min()), 0.0), max(float(self.highs.max()), 0.0)
        shares = np.geomspace(1, 1 / 16, 33)
        lows, highs = low * shares, high * shares
        below = np.array([np.square(self.lows[self.lows < edge] - edge).sum() for edge in lows])
        above = np.array([np.square(self.highs[self.highs > edge] - edge).sum() for edge in highs])
        scales = (highs - lows[:, None]) / 255
        error = self.values * scales**2 / 12 + clip_cost * (above + below[:, None]) / len(self.lows)
        best = np.unravel_index(error.argmin(), error.shape)
        scale = max(float(scales[best]), 1e-12)
        return np.float32(scale), np.uint8(round(-float(lows[best[0]]) / scale))


class Moments:
    """The mean and covariance of the patches that a layer's filters see.

    A wide filter is taken in parts of whole channels, since a covariance costs the square of its width.
    """

    def __init__(self, layer: WeightLayer) -> None:
        channels, width = layer.weight.shape[1], layer.weight[0].size
        parts = next((n for n in range(1, channels) if channels % n == 0 and width <= n * _WIDEST_PART), channels)
        self.count = 0
        self._mean = np.zeros((layer.groups * parts, width // parts))
        self._products = np.zeros((*self._mean.shape, width // parts), np.float32)
        self._waiting: list[Floats] = []  # one large product is much faster than many thin ones

    def add(self, patches: Floats) -> None:
        self.count += len(patches)
        self._waiting.append(patches.reshape(len(patches), *self._mean.shape))
        if sum(map(len, self._waiting)) >= _PATCHES_AT_ONCE:
            self._multiply()

    def mean(self) -> Floats:
        """[groups * parts, width of a part]."""
        self._multiply()
        return self._mean.astype(np.float32)

    def covariance(self) -> Floats:
        """[groups * parts, width of a part, width of a part]."""
        self._multiply()
        return np.asarray(self._products / self.count, np.float32)

    def _multiply(self) -> None:
        """Chan's update, which only adds squares of centred values.

        Taking the mean's square off at the end would leave rounding errors that outweigh a small variance.
        """
        if not self._waiting:
            return
        rows = np.concatenate([*self._waiting, self._waiting[0][:1]])  # the last row is for the move of the mean
        new, self._waiting = len(rows) - 1, []
        mean = rows[:-1].mean(axis=0, dtype=np.float64)
        rows -= mean.astype(np.float32)
        rows[-1] = (mean - self._mean) * (new * (self.count - new) / self.count) ** 0.5
        self._mean += (mean - self._mean) * new / self.count
        parts = rows.swapaxes(0, 1)
        self._products += parts.swapaxes(1, 2) @ parts


def observe(
    model: ir.Model, pixels: Pixels, tensors: Collection[str], layers: Sequence[WeightLayer] = ()
) -> tuple[dict[str, Range], dict[str, Moments]]:
    """The range of each of `tensors` and the moments of each of `layers`, by name."""
    names = sorted({*tensors, *(name_of(layer.input) for layer in layers)})
    if not names:
        return {}, {}
    session = session_for(up_to(model, names))
    chunks = full_batches(pixels, 2)  # a transformer's tensors may have the batch on any axis

    def summarise(index: int) -> tuple[list[Range], list[Floats]]:
        found = dict(zip(names, run(session, chunks[index]), strict=True))
        random, count = np.random.default_rng(index), -(-_PATCHES // len(chunks))
        patches = [layer.patches(found[name_of(layer.input)], count, random) for layer in layers]
        return [_range(found[name]) for name in tensors], patches

    parts, moments = [], {layer.name: Moments(layer) for layer in layers}
    for ranges, patches in in_parallel(summarise, range(len(chunks))):
        parts.append(ranges)
        for layer, seen in zip(layers, patches, strict=True):
            moments[layer.name].add(seen)
    return {name: _joined(each) for name, *each in zip(tensors, *parts, strict=True)}, moments


def _range(tensor: Floats) -> Range:
    tensor = np.atleast_2d(tensor)
    planes = tensor.reshape(*tensor.shape[:2], -1)
    return Range(planes.min(axis=2), planes.max(axis=2), int(np.count_nonzero(tensor[0] != 0)))


def _joined(parts: Sequence[Range]) -> Range:
    lows, highs = np.concatenate([part.lows for part in parts]), np.concatenate([part.highs for part in parts])
    return Range(lows, highs, float(np.mean([part.values for part in parts])))

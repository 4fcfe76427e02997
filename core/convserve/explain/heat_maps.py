"""Which parts of an image speak for a class. A heat map is float [rows, columns] over the model's input."""

import itertools
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from convserve.explain.heads import remove_ending, remove_rounding
from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME, OUTPUT_NAME
from convserve.model.subgraphs import downstream, extract
from convserve.report.graph import Step
from convserve.report.trace import Trace
from convserve.runtime.classifier import Classifier
from convserve.runtime.outputs import Floats, Probabilities
from convserve.runtime.session import InferenceSession, open_session

HeatMap = NDArray[np.floating]

STEP = 0.05  # of the finite difference: small enough for a curved head, large enough for float32
POSITIONS_AT_ONCE = 256
# Cells on each side, which take (cells + 1)² runs. A slow model gets a coarser grid, as a server takes a lane that is
# held for too long to be stuck.
MOST_CELLS, FEWEST_CELLS = 8, 3
OCCLUSION_WORK_S = 10
_MAXIMA = ("GlobalMaxPool", "ReduceMax")


def open_part(model: onnx.ModelProto, *outputs: str) -> InferenceSession:
    return open_session(extract(model, outputs).SerializeToString())


class ClassActivation:
    """Class-activation maps, for a network whose head sees only means or maxima of feature maps, at any depths.

    The heat at a position is how fast the class's logit rises as the pooled values move toward the position's
    features. For a linear head on means this is the class-activation map of Zhou et al., and for any other it is
    Grad-CAM, each up to a constant. It needs no gradients: the head, which is cheap, runs once for each position.
    The maps of several depths are all in logits, so they add up.
    """

    def __init__(self, model: onnx.ModelProto, pools: list[Step], head: onnx.ModelProto) -> None:
        self._pools = pools
        self._features = open_part(model, *dict.fromkeys(pool.node.input[0] for pool in pools))
        self._head = open_session(head.SerializeToString())

    @classmethod
    def of(cls, model: onnx.ModelProto, trace: Trace) -> Self | None:
        """None where the graph does not allow it."""
        found = [step for step in trace.steps if _pooled_axes(step) in ({2, 3}, {1, 2})]
        # A pool that another depends on, as in squeeze and excitation, is not the head's.
        later = {step: downstream(model, step.node.output[0]) for step in found}
        pools = [step for step in found if later[step].isdisjoint(other.node.input[0] for other in found)]
        if not pools or any(
            pool.outputs[0].dtype != onnx.TensorProto.FLOAT or pool.outputs[0].size >= pool.inputs[0].size
            for pool in pools
        ):
            return None
        head = extract(model, [OUTPUT_NAME], {pool.node.output[0]: onnx.TensorProto.FLOAT for pool in pools})
        if OUTPUT_NAME in downstream(head, INPUT_NAME):  # by a way past the pools
            return None
        smooth = remove_rounding(head, set().union(*(later[pool] for pool in pools)))
        return cls(model, pools, head) if smooth and remove_ending(head) else None

    def __call__(self, pixels: Pixels, index: int) -> HeatMap:
        names = [output.name for output in self._features.get_outputs()]
        features = dict(zip(names, self._features.run(None, {INPUT_NAME: pixels[None]}), strict=True))
        grids, pooled = {}, {}
        for pool in self._pools:
            maps = features[pool.node.input[0]][0]
            grids[pool.node.input[0]] = grid = maps if _pooled_axes(pool) == {1, 2} else maps.transpose(1, 2, 0)
            pooled[pool] = grid.max(axis=(0, 1)) if pool.op in _MAXIMA else grid.mean(axis=(0, 1))
        heats = []
        for name, grid in grids.items():
            positions, logits = grid.reshape(-1, grid.shape[-1]), []
            for some in np.array_split(positions, -(-len(positions) // POSITIONS_AT_ONCE)):
                nudged = {pool: row + STEP * (some - row) for pool, row in pooled.items() if pool.node.input[0] == name}
                logits.append(self._logits(pooled | nudged, len(some), pixels)[:, index])
            heats.append(np.concatenate(logits).astype(np.float64).reshape(grid.shape[:2]))
        finest = max(heats, key=np.size).shape
        return np.asarray(sum(_resampled(heat, finest) for heat in heats))

    def _logits(self, pooled: dict[Step, Floats], count: int, pixels: Pixels) -> Floats:
        fed = {
            pool.node.output[0]: np.broadcast_to(row, (count, row.shape[-1])).reshape(-1, *pool.outputs[0].dims[1:])
            for pool, row in pooled.items()
        }
        # The head may ask the image for the batch size, but never reads it, so these zeros take no memory.
        logits: Floats = self._head.run(None, {INPUT_NAME: np.zeros((count, *pixels.shape), np.uint8), **fed})[0]
        return logits


def over_whole_image(heat: HeatMap, crop: Sequence[int], size: Sequence[int]) -> HeatMap:
    """From a map over the middle `crop` of an image of `size`. What the network did not see is coldest."""
    cells = np.rint(np.multiply(heat.shape, size) / crop).astype(int)
    margins = np.rint(cells * (1 - np.divide(crop, size)) / 2).astype(int)
    inner = _resampled(heat, tuple(np.maximum(cells - 2 * margins, 1).tolist()))
    return np.pad(inner, [(margin, margin) for margin in margins], constant_values=heat.min())


def _resampled(heat: HeatMap, shape: tuple[int, ...]) -> HeatMap:
    if heat.shape == shape:
        return heat
    image = Image.fromarray(heat.astype(np.float32))
    return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR))


def occlusion(classifier: Classifier, pixels: Pixels, index: int) -> HeatMap:
    """How far the class's log odds fall, up to a constant, when the patches over a cell are painted out in turn.

    A patch is 2x2 cells. Patches overhang the edges, so that every cell is under four and the edges get no extra heat.
    """
    height, width, _ = pixels.shape
    affordable = math.isqrt(int(OCCLUSION_WORK_S / classifier.seconds_per_image)) - 1
    cells = max(FEWEST_CELLS, min(MOST_CELLS, affordable))
    down, across = _patch_spans(height, cells), _patch_spans(width, cells)
    patches, paint = list(itertools.product(down, across)), pixels.mean(axis=(0, 1))
    scores = []
    for start in range(0, len(patches), classifier.batch_size):
        some = patches[start : start + classifier.batch_size]
        batch = np.array([pixels] * len(some))
        for image, patch in zip(batch, some, strict=True):
            image[patch] = paint
        scores.append(_log_odds(classifier.run(batch), index, classifier.card.multi_label))
    falls = -np.concatenate(scores).reshape(len(down), len(across))
    return np.asarray(sliding_window_view(falls, (2, 2)).mean(axis=(2, 3)))


def _patch_spans(length: int, cells: int) -> list[slice]:
    """Along one axis: the pixels of the two cells beside each grid line, the outer lines included."""
    cells = min(cells, length)
    return [slice(max(0, line - 1) * length // cells, (line + 1) * length // cells) for line in range(cells + 1)]


def _log_odds(probabilities: Probabilities, index: int, multi_label: bool) -> NDArray[np.float64]:
    """A sure answer's probability rounds to 1, but those of the other classes still tell how sure it is."""
    if multi_label:  # a label's rival is its own absence
        probabilities, index = np.stack([probabilities[:, index], 1 - probabilities[:, index]], axis=1), 0
    floored = np.maximum(probabilities, np.finfo(np.float32).tiny, dtype=np.float64)
    others = np.delete(floored, index, axis=1).sum(axis=1) if floored.shape[1] > 1 else 1
    return np.asarray(np.log(floored[:, index] / others))


def _pooled_axes(step: Step) -> set[int] | None:
    """The axes of a 4-D tensor that this step takes the whole mean or maximum over."""
    if 0 not in step.inputs or not step.has_shapes or len(step.inputs[0].dims) != 4:
        return None
    if step.op in ("ReduceMean", "ReduceMax"):
        return {axis % 4 for axis in step.setting("axes", (), position=1)}
    is_whole = step.op == "AveragePool" and step.outputs[0].dims[2:] == (1, 1)
    return {2, 3} if is_whole or step.op in ("GlobalAveragePool", "GlobalMaxPool") else None

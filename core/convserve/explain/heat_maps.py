"""Which parts of an image speak for a class. A heat map is float [rows, columns] over the model's input."""

import itertools
import math
from typing import Self

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from convserve.imaging.decode import Pixels
from convserve.model.card import INPUT_NAME, OUTPUT_NAME
from convserve.model.subgraphs import downstream, extract
from convserve.report.graph import Step
from convserve.report.trace import Trace
from convserve.runtime.classifier import Classifier
from convserve.runtime.session import InferenceSession, Probabilities, open_session

HeatMap = NDArray[np.floating]

STEP = 0.05  # of the finite difference: small enough for a curved head, large enough for float32
POSITIONS_AT_ONCE = 256
# Cells on each side, which take (cells + 1)² runs. A slow model gets a coarser grid, as a server takes a lane that is
# held for too long to be stuck.
MOST_CELLS, FEWEST_CELLS = 8, 3
OCCLUSION_WORK_S = 10


def open_part(model: onnx.ModelProto, output: str, fed: dict[str, int] | None = None) -> InferenceSession:
    return open_session(extract(model, [output], fed).SerializeToString())


class ClassActivation:
    """Class-activation maps, for a network whose head sees only the mean of its last feature maps.

    The heat at a position is how fast the class's logit rises as that mean moves toward the position's features.
    For a linear head this is the class-activation map of Zhou et al., and for any other it is Grad-CAM, each up to
    a constant. It needs no gradients: the head, which is cheap, runs once for each position.
    """

    def __init__(self, model: onnx.ModelProto, pool: Step, logits: str) -> None:
        self._mean, self._mean_shape = pool.node.output[0], pool.outputs[0].dims[1:]
        self._channels_last = _pooled_axes(pool) == {1, 2}
        self._features = open_part(model, pool.node.input[0])
        self._head = open_part(model, logits, fed={self._mean: pool.outputs[0].dtype})

    @classmethod
    def of(cls, model: onnx.ModelProto, trace: Trace) -> Self | None:
        """None where the graph does not allow it."""
        pools = [step for step in trace.steps if _pooled_axes(step) in ({2, 3}, {1, 2})]
        last = trace.steps[-1]
        if not pools or last.op != "Softmax" or last.node.output[0] != OUTPUT_NAME:
            return None
        pool, logits = pools[-1], last.node.input[0]
        head = downstream(model, pool.node.output[0])
        bypassed = logits in downstream(model, INPUT_NAME, cut=pool.node.output[0])
        rounded = any("Quantize" in node.op_type and head.intersection(node.input) for node in model.graph.node)
        usable = pool.outputs[0].dtype == onnx.TensorProto.FLOAT and pool.outputs[0].size < pool.inputs[0].size
        return cls(model, pool, logits) if usable and not bypassed and not rounded else None

    def __call__(self, pixels: Pixels, index: int) -> HeatMap:
        features = self._features.run(None, {INPUT_NAME: pixels[None]})[0][0]
        grid = features if self._channels_last else features.transpose(1, 2, 0)
        positions = grid.reshape(-1, grid.shape[-1])
        mean = positions.mean(axis=0)
        nudged = (mean + STEP * (positions - mean)).reshape(-1, *self._mean_shape)
        heat = np.empty(len(nudged))
        for start in range(0, len(nudged), POSITIONS_AT_ONCE):
            some = nudged[start : start + POSITIONS_AT_ONCE]
            # The head may ask the image for the batch size, but never reads it, so these zeros take no memory.
            unread = np.zeros((len(some), *pixels.shape), np.uint8)
            heat[start : start + len(some)] = self._head.run(None, {INPUT_NAME: unread, self._mean: some})[0][:, index]
        return heat.reshape(grid.shape[:2])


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
        scores.append(_log_odds(classifier.run(batch), index))
    falls = -np.concatenate(scores).reshape(len(down), len(across))
    return np.asarray(sliding_window_view(falls, (2, 2)).mean(axis=(2, 3)))


def _patch_spans(length: int, cells: int) -> list[slice]:
    """Along one axis: the pixels of the two cells beside each grid line, the outer lines included."""
    cells = min(cells, length)
    return [slice(max(0, line - 1) * length // cells, (line + 1) * length // cells) for line in range(cells + 1)]


def _log_odds(probabilities: Probabilities, index: int) -> NDArray[np.float64]:
    """A sure answer's probability rounds to 1, but those of the other classes still tell how sure it is."""
    floored = np.maximum(probabilities, np.finfo(np.float32).tiny, dtype=np.float64)
    others = np.delete(floored, index, axis=1).sum(axis=1) if floored.shape[1] > 1 else 1
    return np.asarray(np.log(floored[:, index] / others))


def _pooled_axes(step: Step) -> set[int] | None:
    """The axes of a 4-D tensor that this step takes the whole mean over."""
    if 0 not in step.inputs or not step.has_shapes or len(step.inputs[0].dims) != 4:
        return None
    if step.op == "GlobalAveragePool" or (step.op == "AveragePool" and step.outputs[0].dims[2:] == (1, 1)):
        return {2, 3}
    return {axis % 4 for axis in step.setting("axes", (), position=1)} if step.op == "ReduceMean" else None

"""Which parts of a picture speak for a class. A heat map is float [rows, columns] over the model's input."""

from typing import Self

import numpy as np
import onnx
from numpy.typing import NDArray

from convserve.card import INPUT_NAME, OUTPUT_NAME
from convserve.classifier import Classifier
from convserve.images import Pixels
from convserve.inside.subgraphs import downstream, open_part
from convserve.report.graph import Step
from convserve.report.trace import Trace

HeatMap = NDArray[np.floating]

STEP = 0.05  # of the finite difference: small enough for a curved head, large enough for float32
OCCLUSION_CELLS = 8  # on each side. A patch covers 2x2 cells, so 49 runs cover the picture


class ClassActivation:
    """Class-activation maps, for a network whose head sees only the mean of its last feature maps.

    The heat at a position is how fast the class's logit rises as that mean moves toward the position's features.
    For a linear head this is the class-activation map of Zhou et al., and for any other it is Grad-CAM, each up to
    a constant. It needs no gradients: the head, which is cheap, runs once for each position.
    """

    def __init__(self, model: onnx.ModelProto, pool: Step, logits: str) -> None:
        self._mean, self._mean_shape = pool.node.output[0], pool.outputs[0].dims[1:]
        self._channels_last = _pooled_axes(pool) == {1, 2}
        self._features = open_part(model, [pool.node.input[0]])
        self._head = open_part(model, [logits], fed={self._mean: pool.outputs[0].dtype})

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
        # The head may ask the image for the batch size, but never reads it, so these zeros take no memory.
        unread = np.zeros((len(nudged), *pixels.shape), np.uint8)
        logits: HeatMap = self._head.run(None, {INPUT_NAME: unread, self._mean: nudged})[0]
        return logits[:, index].reshape(grid.shape[:2])


def occlusion(classifier: Classifier, pixels: Pixels, index: int) -> HeatMap:
    """How far the class's log probability falls, on average, when a patch over each cell is painted out."""
    height, width, _ = pixels.shape
    rows, columns = min(OCCLUSION_CELLS, height), min(OCCLUSION_CELLS, width)
    patches = [(row, column) for row in range(max(1, rows - 1)) for column in range(max(1, columns - 1))]
    paint = pixels.mean(axis=(0, 1))
    total, count = np.zeros((rows, columns)), np.zeros((rows, columns))
    for start in range(0, len(patches), classifier.batch_size):
        some = patches[start : start + classifier.batch_size]
        batch = np.array([pixels] * len(some))
        for image, (row, column) in zip(batch, some, strict=True):
            top, left = row * height // rows, column * width // columns
            image[top : (row + 2) * height // rows, left : (column + 2) * width // columns] = paint
        for (row, column), probability in zip(some, classifier.run(batch)[:, index], strict=True):
            total[row : row + 2, column : column + 2] -= np.log(probability + 1e-30)
            count[row : row + 2, column : column + 2] += 1
    return total / count


def _pooled_axes(step: Step) -> set[int] | None:
    """The axes of a 4-D tensor that this step takes the whole mean over."""
    if 0 not in step.inputs or not step.has_shapes or len(step.inputs[0].dims) != 4:
        return None
    if step.op == "GlobalAveragePool" or (step.op == "AveragePool" and step.outputs[0].dims[2:] == (1, 1)):
        return {2, 3}
    return {axis % 4 for axis in step.setting("axes", (), position=1)} if step.op == "ReduceMean" else None

"""What a network's output means, and how it becomes probabilities. A softmax is never applied twice."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from convserve.errors import ModelError

_WEIGHTED_SUM = re.compile("gemm|matmul|mm$|add|conv|pool|mean", re.IGNORECASE)  # in ONNX's or autograd's words


def are_probabilities(scores: NDArray[Any], last_op: str, classes: int) -> bool:
    """Whether `scores`, [images, outputs] from the operator `last_op`, are probabilities and not logits.

    Log probabilities count as logits, as their softmax is the probabilities. A lone output scores class 1 of 2.
    """
    width = scores.shape[1]
    if classes != max(width, 2):
        advice = {
            1: "; a model with one output needs two, first the class for a low score",
            classes + 1: "; if the first output is TensorFlow's background class, add a label for it",
        }
        given = "one score" if width == 1 else f"{width} scores"
        named = "is one label" if classes == 1 else f"are {classes} labels"
        raise ModelError(f"the model gives {given}, but there {named}{advice.get(width, '')}")
    if not np.isfinite(scores).all():
        raise ModelError("the model gives a score that is not a finite number; check --mean, --std and its weights")
    if "Sigmoid" in last_op:
        if width > 1:
            raise ModelError(
                "the model ends in a sigmoid, so it scores each class on its own, while convserve's probabilities sum "
                "to 1; if an image has only one class, export the model without the sigmoid"
            )
        return True
    if last_op in ("Softmax", "QLinearSoftmax"):
        return True
    if width == 1 and 0 <= scores.min() <= scores.max() <= 1 and not _WEIGHTED_SUM.search(last_op):
        raise ModelError(
            "the model's one output could be a logit or a probability; let it end in a linear layer or a sigmoid"
        )
    return bool(width > 1 and scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=2e-3))


def describe_output(scores: NDArray[Any], already: bool) -> str:
    if already:
        return "Output: the source gives probabilities, so no softmax was added."
    if scores.shape[1] == 1:
        return "Output: the source gives one logit, so a softmax over 0 and that logit was added."
    return "Output: the source gives logits, so a softmax was added."


def as_probabilities(scores: NDArray[Any], already: bool) -> NDArray[np.float64]:
    """What the model file must answer, worked out apart from its graph."""
    scores = scores.astype(np.float64)
    if scores.shape[1] == 1:
        scores = np.hstack([1 - scores if already else 0 * scores, scores])
    if already:
        return scores
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))

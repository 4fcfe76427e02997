"""How close one model's outputs are to another's, and how sure that figure is."""

import math

import numpy as np
from numpy.typing import NDArray

from convserve.decisions.intervals import Z_95
from convserve.evaluation.accuracy import average_precision
from convserve.runtime.outputs import Probabilities

_BLOCKS = 40  # of images, each left out in turn


def kept_share(original: NDArray[np.bool_], variant: NDArray[np.bool_]) -> tuple[float, tuple[float, float]]:
    """The ratio of two top-1 accuracies on the same images, and its paired 95% interval by the delta method.

    One made-up disagreement is added to the variance, so that a sample without any does not claim certainty.
    """
    right = int(original.sum())
    kept = int(variant.sum()) / right
    margin = Z_95 * math.sqrt(np.square(variant - kept * original).sum() + 1) / right
    return kept, (max(0.0, kept - margin), kept + margin)


def mean_average_precision(probabilities: Probabilities, truths: NDArray[np.bool_]) -> float:
    """Over the labels that some image has, as in `eval`."""
    each = [average_precision(*label) for label in zip(probabilities.T, truths.T, strict=True) if label[1].any()]
    return sum(each) / max(1, len(each))


def kept_precision(
    original: Probabilities, variant: Probabilities, truths: NDArray[np.bool_]
) -> tuple[float, tuple[float, float]]:
    """The ratio of two mean average precisions on the same images, and its paired 95% interval by the jackknife."""

    def ratio(rows: NDArray[np.bool_]) -> float:
        theirs, ours = (mean_average_precision(each[rows], truths[rows]) for each in (original, variant))
        return ours / theirs if ours and theirs else 1.0

    blocks = np.arange(len(truths)) % _BLOCKS
    kept = ratio(blocks >= 0)
    margin = Z_95 * math.sqrt((_BLOCKS - 1) * np.var([ratio(blocks != block) for block in range(_BLOCKS)]))
    return kept, (max(0.0, kept - margin), kept + margin)

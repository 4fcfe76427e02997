"""How close one model's outputs are to another's, and how sure that figure is."""

import math

import numpy as np
from numpy.typing import NDArray

from convserve.decisions.intervals import Z_95
from convserve.evaluation.paired import mean_average_precision as mean_average_precision
from convserve.evaluation.shares import jackknife_margin
from convserve.runtime.outputs import Probabilities


def kept_share(original: NDArray[np.bool_], variant: NDArray[np.bool_]) -> tuple[float, tuple[float, float]]:
    """The ratio of two top-1 accuracies on the same images, and its paired 95% interval by the delta method.

    One made-up disagreement is added to the variance, so that a sample without any does not claim certainty.
    """
    right = int(original.sum())
    kept = int(variant.sum()) / right
    margin = Z_95 * math.sqrt(np.square(variant - kept * original).sum() + 1) / right
    return kept, (max(0.0, kept - margin), kept + margin)


def kept_precision(
    original: Probabilities, variant: Probabilities, truths: NDArray[np.bool_]
) -> tuple[float, tuple[float, float]]:
    """The ratio of two mean average precisions on the same images, and its paired 95% interval by the jackknife."""

    def ratio(rows: NDArray[np.bool_]) -> float:
        theirs, ours = (mean_average_precision(each[rows], truths[rows]) for each in (original, variant))
        return ours / theirs if ours and theirs else 1.0

    kept, margin = ratio(np.ones(len(truths), bool)), jackknife_margin(ratio, np.arange(len(truths)))
    return kept, (max(0.0, kept - margin), kept + margin)

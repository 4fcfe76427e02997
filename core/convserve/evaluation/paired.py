"""Intervals for two models on the same images. Pairing cancels what makes an image hard for both."""

import numpy as np
from numpy.typing import NDArray

from convserve.decisions.cuts import Bools
from convserve.decisions.intervals import Z_95
from convserve.decisions.rule import Floats
from convserve.evaluation.accuracy import average_precision
from convserve.evaluation.shares import FEWEST_TO_TELL, Interval


def share_change_interval(old: Bools, new: Bools, groups: NDArray[np.int64]) -> Interval | None:
    """95%, of `new.mean() - old.mean()`: Bonett and Price's interval, with each group of images as one observation.

    One made-up gain and one made-up loss are added, so that a sample without any does not claim certainty.
    """
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < FEWEST_TO_TELL:
        return None
    gains, typical = np.bincount(numbers, new.astype(int) - old), sizes.mean()
    measured = float(gains.sum() / sizes.sum())
    gains, weights = np.append(gains, [typical, -typical]), np.append(sizes, [typical, typical])
    middle = float(gains.sum() / weights.sum())
    margin = Z_95 * float(np.linalg.norm(gains - middle * weights) / weights.sum())
    return max(-1.0, min(measured, middle - margin)), min(1.0, max(measured, middle + margin))


def mean_average_precision(probabilities: Floats, truths: Bools) -> float:
    """Over the labels that some image has, as in `eval`."""
    each = [average_precision(*label) for label in zip(probabilities.T, truths.T, strict=True) if label[1].any()]
    return sum(each) / max(1, len(each))

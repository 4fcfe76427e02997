"""A measured share, with the count and the interval without which it is not stated."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.decisions.intervals import Z_95, wilson

Interval = tuple[float, float]

FEWEST_TO_TELL = 10  # independent images
TOO_FEW = "too few to tell"
_BLOCKS = 40  # of groups, each left out in turn


class Share(NamedTuple):
    value: float
    independent: int  # the groups of near-duplicates that it was measured on

    @property
    def interval(self) -> Interval | None:
        """95%. None if the images are too few to tell."""
        return mean_interval([self])


def share_of(hits: NDArray[np.bool_], groups: NDArray[np.int64]) -> Share | None:
    return Share(float(hits.mean()), len(np.unique(groups))) if len(hits) else None


def mean_interval(shares: Sequence[Share]) -> Interval | None:
    """Of the mean of shares: at each end, the wider of two intervals.

    Adding the squared widths of the shares' own intervals (Zou and Donner's method) is too narrow for many small
    classes. Wilson's interval at the effective count is too narrow where only the small classes do badly.
    """
    if sum(share.independent for share in shares) < FEWEST_TO_TELL:
        return None
    values, counts = np.transpose(shares)
    below, above = (float(np.linalg.norm(end - values)) / len(shares) for end in wilson(values, counts))
    mean = float(values.mean())
    low, high = wilson(mean, len(shares) ** 2 / np.sum(1 / counts))
    return min(mean - below, float(low)), max(mean + above, float(high))


def jackknife_margin(figure: Callable[[NDArray[np.bool_]], float], groups: NDArray[np.int64]) -> float:
    """Half the width of a 95% interval for `figure`, which takes the images to use."""
    blocks = np.unique(groups, return_inverse=True)[1] % _BLOCKS
    figures = [figure(blocks != block) for block in np.unique(blocks)]
    return Z_95 * math.sqrt((len(figures) - 1) * np.var(figures))


def jackknife_interval(figure: Callable[[NDArray[np.bool_]], float], groups: NDArray[np.int64]) -> Interval | None:
    """95%, of a figure from 0 to 1 that is no plain share."""
    if len(np.unique(groups)) < FEWEST_TO_TELL:
        return None
    value, margin = figure(np.ones(len(groups), bool)), jackknife_margin(figure, groups)
    return round(max(0, value - margin), 6), round(min(1, value + margin), 6)


def stated(value: float | None, interval: Interval | None, digits: int = 1) -> str:
    """As "97.6% (95.1 to 98.9)". Empty if there is no value."""
    if value is None or interval is None:
        return "" if value is None else TOO_FEW
    return f"{value:.{digits}%} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"

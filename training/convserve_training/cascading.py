"""Which images the larger network should see: as few as keep the accuracy of the best way to use the two."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.runtime.cascade import margins
from convserve.runtime.outputs import Probabilities
from convserve_export.optimize.comparison import mean_average_precision
from convserve_export.optimize.scoring import SAFE_MARGIN_IMAGES
from convserve_training.config import Preference

Bools = NDArray[np.bool_]

KEPT = 0.9925  # of the best merit; the rest of optimize's 1% is left for int8
MORE_MISTAKES = 0.1  # at most, as a share of the best's: at 97% right, what KEPT allows would be a quarter more
SHARES = np.linspace(0, 1, 41)[1:-1]
EVERY_IMAGE = 2.0  # no margin is above 1


class Routing(NamedTuple):
    """Images with a margin under `threshold` go on to the second network, which overrules unless the two `average`."""

    threshold: float
    average: bool

    def unsure(self, first: Probabilities, multi_label: bool) -> Bools:
        return margins(first, multi_label) < self.threshold

    def combine(self, first: Probabilities, second: Probabilities, multi_label: bool) -> Probabilities:
        later = (first + second) / 2 if self.average else second
        return np.where(self.unsure(first, multi_label)[:, None], later, first)


FIRST_ALONE = Routing(0.0, True)


class Answers(NamedTuple):
    """Of the two networks for held-out images, each [N, classes]."""

    first: Probabilities
    second: Probabilities
    truths: Bools
    multi_label: bool

    def route(self, prefer: Preference) -> Routing:
        thresholds = [0.0, *np.quantile(margins(self.first, self.multi_label), SHARES).tolist(), EVERY_IMAGE]
        curves = {
            average: np.array([self._merit(Routing(threshold, average)) for threshold in thresholds])
            for average in (True, False)
        }
        # Only the ends count as the best, as the highest of many noisy points is mostly luck.
        ends = {FIRST_ALONE: curves[True][0]} | {Routing(EVERY_IMAGE, key): curve[-1] for key, curve in curves.items()}
        best = max(ends, key=ends.__getitem__)
        if prefer == "accuracy":
            return best
        allowed = min((1 - KEPT) * ends[best], MORE_MISTAKES * (1 - ends[best]))
        if ends[FIRST_ALONE] >= ends[best] - allowed:
            return FIRST_ALONE
        # From where the curve stays high enough, for the same reason.
        enough = ends[best] - max(0, allowed - SAFE_MARGIN_IMAGES / len(self.truths))
        return Routing(thresholds[np.flatnonzero(curves[best.average] < enough)[-1] + 1], best.average)

    def _merit(self, routing: Routing) -> float:
        return merit(routing.combine(self.first, self.second, self.multi_label), self.truths, self.multi_label)


def routes_of_others(answers: Answers, parts: NDArray[np.int64], prefer: Preference) -> list[tuple[Bools, Routing]]:
    """For each part of the images, the routing that the other parts choose. A score under those flatters no choice."""
    found = []
    for part in np.unique(parts):
        others = parts != part if (parts != part).any() else parts == part
        rest = Answers(answers.first[others], answers.second[others], answers.truths[others], answers.multi_label)
        found.append((parts == part, rest.route(prefer)))
    return found


def merit(probabilities: Probabilities, truths: Bools, multi_label: bool) -> float:
    """Halfway between top-1 and mean recall, or for several labels the mean average precision."""
    if multi_label:
        return mean_average_precision(probabilities, truths)
    classes = truths.argmax(axis=1)
    right, counts = probabilities.argmax(axis=1) == classes, np.bincount(classes)
    return float(right.mean() + (np.bincount(classes, right)[counts > 0] / counts[counts > 0]).mean()) / 2

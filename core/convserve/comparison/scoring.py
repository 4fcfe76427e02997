"""Both models' accuracy on the labelled images that neither was trained on, for any choice of classes."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.comparison.classes import JointClasses
from convserve.comparison.result import Paired
from convserve.comparison.running import Reply
from convserve.datasets import Sample
from convserve.decisions.cuts import Bools
from convserve.decisions.intervals import Z_95, group_numbers
from convserve.decisions.rule import Floats
from convserve.evaluation.paired import mean_average_precision, share_change_interval
from convserve.evaluation.shares import FEWEST_TO_TELL, jackknife_margin


class Case(NamedTuple):
    sample: Sample
    old: Reply
    new: Reply
    truth: tuple[int, ...] | None  # ascending places in the joint list; None if the image is not scored


class Top1:
    """For one class, that is its recall."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._groups = _groups(cases)
        self._truths = np.array([case.truth for case in cases]).reshape(-1)
        self._old = self._truths == [case.old.top for case in cases]
        self._new = self._truths == [case.new.top for case in cases]

    def of(self, classes: Collection[int]) -> Paired | None:
        rows = np.isin(self._truths, list(classes))
        if not rows.any():
            return None
        old, new = self._old[rows], self._new[rows]
        change = (int(new.sum()) - int(old.sum())) / len(old)
        interval = share_change_interval(old, new, self._groups[rows])
        return Paired(float(old.mean()), float(new.mean()), change, interval, len(old))


class MeanAveragePrecision:
    """A model gives every image 0 for a label that it lacks."""

    def __init__(self, cases: Sequence[Case], classes: JointClasses) -> None:
        shape = len(cases), len(classes.labels)
        self._groups, self._truths = _groups(cases), np.zeros(shape, bool)
        self._old, self._new = np.zeros((2, *shape), np.float32)
        for row, case in enumerate(cases):
            self._truths[row, list(case.truth or ())] = True
            self._old[row, classes.of_old], self._new[row, classes.of_new] = case.old.scores, case.new.scores

    def of(self, classes: Collection[int]) -> Paired | None:
        columns = [place for place in sorted(classes) if self._truths[:, place].any()]
        if not columns:
            return None
        truths, old, new = self._truths[:, columns], self._old[:, columns], self._new[:, columns]

        def figure(scores: Floats, rows: Bools | slice) -> float:
            return mean_average_precision(scores[rows], truths[rows])

        before, after, present = figure(old, slice(None)), figure(new, slice(None)), truths.any(axis=1)
        change, interval = after - before, None
        if (independent := len(np.unique(self._groups[present]))) >= FEWEST_TO_TELL:
            # One made-up disagreement, so that two perfect scores do not claim certainty.
            margin = jackknife_margin(lambda rows: figure(new, rows) - figure(old, rows), self._groups)
            margin = math.hypot(margin, Z_95 / independent)
            interval = max(-1.0, change - margin), min(1.0, change + margin)
        return Paired(before, after, change, interval, int(present.sum()) if len(classes) == 1 else len(truths))


def _groups(cases: Sequence[Case]) -> NDArray[np.int64]:
    return group_numbers([case.sample.group for case in cases], len(cases))

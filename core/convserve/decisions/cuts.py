"""Fitting the accept cut, and the threshold of each label, on held-out answers."""

import math

import numpy as np
from numpy.typing import NDArray

from convserve.decisions.intervals import MARGIN_Z, Groups, group_numbers, wilson
from convserve.decisions.rule import DEFAULT_LABEL_THRESHOLD, Floats, answers, confidences
from convserve.model.card import DEFAULT_PRECISION, ModelCard, OperatingPoint, Thresholds

Bools = NDArray[np.bool_]

CURVE_POINTS = 10
FEWEST_FOR_A_LABEL = 10  # images with it, and without it, that can place its threshold
# Where the target is measured and only the margin is lacking, a cut still stands if it does as well as this.
LEAST_COVERAGE, LEAST_SHOWN = 0.8, 0.9


class Tradeoff:
    """Coverage against precision at every cut that sets these images apart, from the strictest to the loosest.

    `truths` is bool [N, classes]. A multi-label answer is right if all its labels are. `unknown` images are never
    accepted, and the images of one group count once in an interval.
    """

    def __init__(
        self, card: ModelCard, probabilities: Floats, truths: Bools, groups: Groups = None, unknown: Bools | None = None
    ) -> None:
        confidence = confidences(card, probabilities)
        order = np.argsort(-confidence, kind="stable")
        order = order if unknown is None else order[~unknown[order]]
        right = (answers(card, probabilities) == truths).all(axis=1)[order]
        opens_group = np.zeros(len(order), bool)
        opens_group[np.unique(group_numbers(groups, len(truths))[order], return_index=True)[1]] = True
        ends = np.flatnonzero(np.diff(confidence[order], append=-1))  # equal confidences go together
        self.cuts, self.images, self.independent = confidence[order][ends], ends + 1, opens_group.cumsum()[ends]
        self.coverage, self.precision = self.images / len(truths), right.cumsum()[ends] / self.images

    def at(self, cut: float | None) -> OperatingPoint | None:
        """None if that cut accepts no image."""
        if cut is None or (row := np.count_nonzero(self.cuts.astype(float) >= cut) - 1) < 0:
            return None
        low, high = wilson(self.precision[row], self.independent[row])
        return OperatingPoint(
            confidence=cut,
            coverage=float(self.coverage[row]),
            precision=float(self.precision[row]),
            images=int(self.images[row]),
            interval=(float(low), float(high)),
        )

    def curve(self, accept: float | None = None) -> list[OperatingPoint]:
        """A point for each tenth of the images, and one for `accept`."""
        rows = np.searchsorted(self.coverage, np.arange(1, CURVE_POINTS + 1) / CURVE_POINTS - 1e-9)
        cuts = {float(self.cuts[row]) for row in rows.clip(max=len(self.cuts) - 1) if row >= 0}
        cuts |= set() if accept is None else {accept}
        return [point for cut in sorted(cuts, reverse=True) if (point := self.at(cut))]


def fit_thresholds(
    card: ModelCard,
    probabilities: Floats,
    truths: Bools,
    groups: Groups = None,
    target: float = DEFAULT_PRECISION,
    distances: Floats | None = None,
    unknown: float | None = None,
) -> Thresholds:
    """From [N, classes] probabilities of images that the model did not learn, and their bool [N, classes] truths.

    `distances` are theirs too, and `unknown` is the cut on those.
    """
    probabilities = np.asarray(probabilities, np.float32)
    far = None if distances is None or unknown is None else distances > unknown
    cuts = Thresholds(target=target, images=len(truths), unknown=unknown)
    cuts.unknown_share = None if far is None else float(far.mean())
    if card.multi_label:
        cuts.labels = [_best_f1(scores, present) for scores, present in zip(probabilities.T, truths.T, strict=True)]
    tradeoff = Tradeoff(card.model_copy(update={"thresholds": cuts}), probabilities, truths, groups, far)
    if len(tradeoff.cuts):
        shown, _ = wilson(tradeoff.precision, tradeoff.independent, MARGIN_Z)
        meets = np.flatnonzero(shown >= target)
        row = meets[-1] if len(meets) else shown.argmax()
        cuts.shown = float(shown[row])
        measured = tradeoff.precision[row] >= target and tradeoff.coverage[row] >= LEAST_COVERAGE
        if len(meets) or (measured and cuts.shown >= LEAST_SHOWN):
            cuts.accept = float(tradeoff.cuts[row])
    cuts.curve = tradeoff.curve(cuts.accept)
    return cuts


def describe(cuts: Thresholds) -> list[str]:
    """What the cuts will do, in sentences."""

    def of_all(share: float) -> str:
        low, high = wilson(share, cuts.images)
        return f"{share:.1%} ({low:.1%} to {high:.1%})"

    target, lines = f"{100 * cuts.target:g}%", []
    shown = math.floor(1000 * (cuts.shown or 0)) / 1000  # rounded down, so that it can be asked for
    if point := next((each for each in cuts.curve if each.confidence == cuts.accept), None):
        low, high = point.interval
        lines.append(
            f"Accept from a confidence of {cut_text(point.confidence)}: {of_all(point.coverage)} of {cuts.images:,} "
            f"held-out images, with a precision of {point.precision:.1%} ({low:.1%} to {high:.1%}); target {target}"
        )
        if (cuts.shown or 0) < cuts.target:
            lines.append(f"The images are too few to show {target} with a margin for chance; they show {shown:.1%}")
    else:
        remedy = f"The most that they show is {shown:.1%}; ask for it with `--target {shown:g}`"
        lines.append(
            f"No answer will be accepted, as no cut shows a precision of {target} on {cuts.images:,} held-out images"
            + (f". {remedy}" if shown else "")
        )
    if cuts.unknown is not None and cuts.unknown_share is not None:
        lines.append(f"Unknown beyond a distance of {cuts.unknown:.3g}: {of_all(cuts.unknown_share)} of those images")
    return lines


def cut_text(cut: float) -> str:
    """Rounded down, and with the digits that tell 0.99991 from 0.99998."""
    digits = 2 + math.ceil(-math.log10(min(max(1 - cut, 1e-7), 0.1)))
    return f"{math.floor(round(cut * 10**digits, 6)) / 10**digits:.{digits}f}" if cut < 1 else "1"


def _best_f1(scores: Floats, present: Bools) -> float:
    """The threshold lies halfway between two scores, which leaves room for rounding on either side."""
    if min(present.sum(), (~present).sum()) < FEWEST_FOR_A_LABEL:
        return DEFAULT_LABEL_THRESHOLD
    order = np.argsort(-scores, kind="stable")
    ranked = np.append(scores[order], 0)
    f1 = 2 * present[order].cumsum() / (np.arange(1, len(order) + 1) + present.sum())
    last = int(np.where(np.diff(ranked) < 0, f1, 0).argmax())
    return float(ranked[last : last + 2].mean()) or DEFAULT_LABEL_THRESHOLD

"""From a model's outputs to `decision` and `labels`. Serving, `predict` and `eval` all decide here."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convserve.model.card import ModelCard, Thresholds

Decision = Literal["accept", "review", "unknown"]
DECISIONS: tuple[Decision, ...] = ("accept", "review", "unknown")
DEFAULT_LABEL_THRESHOLD = 0.5

Floats = NDArray[np.float32]
_NO_CUTS = Thresholds()


class Verdict(NamedTuple):
    decision: Decision | None  # None if there is no cut to decide by
    labels: list[str] | None  # those that pass their thresholds, likeliest first; None unless the model is multi-label


def decide(
    card: ModelCard, probabilities: Floats, distances: Floats | None = None, min_confidence: float | None = None
) -> list[Verdict]:
    """A verdict for each row of [N, classes]. `distances` is the model's output of that name, [N].

    `min_confidence` takes the place of the card's accept cut. It moves neither `unknown` nor `labels`.
    """
    decisions: list[Decision | None] = [None] * len(probabilities)
    if card.thresholds or min_confidence is not None:
        cuts = card.thresholds or _NO_CUTS
        accept = cuts.accept if min_confidence is None else min_confidence
        decisions = [
            "accept" if accept is not None and confidence >= accept else "review"
            for confidence in confidences(card, probabilities).tolist()
        ]
        if cuts.unknown is not None and distances is not None:
            pairs = zip(decisions, distances.tolist(), strict=True)
            decisions = [decision if distance <= cuts.unknown else "unknown" for decision, distance in pairs]
    if not card.multi_label:
        return [Verdict(decision, None) for decision in decisions]
    verdicts = []
    for decision, row, given in zip(decisions, probabilities, answers(card, probabilities), strict=True):
        indices = sorted(np.flatnonzero(given).tolist(), key=row.__getitem__, reverse=True)
        verdicts.append(Verdict(decision, [card.labels[index] for index in indices]))
    return verdicts


def answers(card: ModelCard, probabilities: Floats) -> NDArray[np.bool_]:
    """[N, classes]: each image's likeliest class, or for a multi-label model the labels that pass their thresholds."""
    if card.multi_label:
        return probabilities >= np.array((card.thresholds or _NO_CUTS).labels or DEFAULT_LABEL_THRESHOLD, np.float32)
    return np.asarray(np.arange(probabilities.shape[1]) == probabilities.argmax(axis=1, keepdims=True))


def confidences(card: ModelCard, probabilities: Floats) -> Floats:
    """[N]: the top probability, or for a multi-label model that of its least sure yes or no."""
    if card.multi_label:
        return np.asarray(np.where(answers(card, probabilities), probabilities, 1 - probabilities).min(axis=1))
    return np.asarray(probabilities.max(axis=1))

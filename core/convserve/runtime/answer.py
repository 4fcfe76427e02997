"""A model's answer for one image: its ranked classes, and what to do with them."""

from dataclasses import dataclass

import numpy as np

from convserve.decisions.rule import Decision, decide
from convserve.model.card import ModelCard
from convserve.runtime.outputs import Floats, Outputs, Probabilities


@dataclass
class Prediction:
    index: int
    label: str
    probability: float


class Answer(list[Prediction]):
    """The likeliest classes, best first. Equal probabilities keep the labels' order."""

    probabilities: Probabilities  # float32 [classes], in the labels' order
    decision: Decision | None = None  # None if the model has no thresholds
    labels: list[str] | None = None  # of a multi-label model: all that pass their thresholds
    distance: float | None = None  # from the training images, if the model measures it
    embedding: Floats | None = None  # float32 [features], if it was asked for


def answers_from(card: ModelCard, outputs: Outputs, top_k: int, min_confidence: float | None = None) -> list[Answer]:
    probabilities, distances, embeddings = outputs
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
    best = probabilities[np.arange(len(order))[:, None], order]
    labels, answers = card.labels, []
    for row, indices, values in zip(probabilities, order.tolist(), best.tolist(), strict=True):
        answer = Answer(map(Prediction, indices, map(labels.__getitem__, indices), values))
        answer.probabilities = row
        answers.append(answer)
    for answer, verdict in zip(answers, decide(card, probabilities, distances, min_confidence), strict=True):
        answer.decision, answer.labels = verdict
    if distances is not None:
        for answer, distance in zip(answers, distances.tolist(), strict=True):
            answer.distance = distance
    if embeddings is not None:
        for answer, embedding in zip(answers, embeddings, strict=True):
            answer.embedding = embedding
    return answers

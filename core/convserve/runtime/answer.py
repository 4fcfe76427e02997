"""A model's answer for one image: its ranked classes, and what to do with them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from convserve.decisions.rule import Decision, decide
from convserve.errors import ImageError
from convserve.model.card import ModelCard
from convserve.runtime.outputs import Floats, Outputs, Probabilities

if TYPE_CHECKING:
    import pandas

_EXTRAS = ("decision", "labels")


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
    path: str | None = None  # if the image was given as one, or found in a folder or an archive
    error: ImageError | None = None  # why the image could not be read; the list is then empty

    def fields(self) -> dict[str, Any]:
        """What `predict --json` prints, with the predictions still as objects."""
        if self.error:
            return {"path": self.path, "error": str(self.error), "code": self.error.code}
        fields = {"path": self.path, "predictions": self}
        return fields | {name: value for name in _EXTRAS if (value := getattr(self, name)) is not None}

    def to_row(self) -> dict[str, Any]:
        """The same, flat. `row_columns` gives every key that it may have."""
        row = self.fields()
        if row.pop("predictions", None):
            row.update(label=self[0].label, probability=self[0].probability, index=self[0].index)
            for rank, each in enumerate(self[1:], 2):
                row[f"label_{rank}"], row[f"probability_{rank}"] = each.label, each.probability
        return row

    def to_json(self) -> str:
        return json.dumps(self.fields(), default=vars)

    def to_dataframe(self) -> "pandas.DataFrame":
        return Answers([self]).to_dataframe()


class Answers(list[Answer]):
    """One for each image, in order."""

    def to_json(self) -> str:
        """An array of the objects that `predict --json` prints."""
        return json.dumps([answer.fields() for answer in self], default=vars)

    def to_dataframe(self) -> "pandas.DataFrame":
        """A row for each image, with the columns of `predict --out`. It needs pandas."""
        import pandas

        extras = [name for name in _EXTRAS if any(getattr(answer, name) is not None for answer in self)]
        columns = row_columns(max(map(len, self), default=1), extras)
        return pandas.DataFrame([answer.to_row() for answer in self], columns=columns).astype({"index": "Int64"})


def row_columns(top_k: int, extras: Iterable[str]) -> list[str]:
    """`extras` are those of `decision` and `labels` that the model gives."""
    others = (f"{name}_{rank}" for rank in range(2, top_k + 1) for name in ("label", "probability"))
    return ["path", "label", "probability", "index", *extras, *others, "error"]


def named(path: str | None, outcome: Answer | ImageError) -> Answer:
    """The answer with its path, or an empty one that holds the error."""
    if isinstance(outcome, ImageError):
        error, outcome = type(outcome)(str(outcome)), Answer()  # a copy, as its traceback would keep the image alive
        outcome.error = error
    outcome.path = path
    return outcome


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

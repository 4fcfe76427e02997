"""Accuracy, precision and recall, confusions and calibration."""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convserve.datasets import Sample, class_indices
from convserve.errors import DataError, ImageError
from convserve.evaluation.held_out import HeldOut, TrainingImageError
from convserve.files import replacing
from convserve.model.card import Accuracy
from convserve.runtime.classifier import Classifier
from convserve.terminal import progress

CALIBRATION_BINS = 10
MOST_MISTAKES = 24
CLASS_HEADINGS = ("Class", "Images", "Precision", "Recall")


@dataclass
class ClassScore:
    index: int
    label: str
    images: int
    precision: float | None  # None if the model never answers this class
    recall: float | None  # None if the data has none of it

    def cells(self) -> list[str]:
        """A row under CLASS_HEADINGS."""
        shares = ("" if share is None else f"{share:.1%}" for share in (self.precision, self.recall))
        return [self.label, f"{self.images:,}", *shares]


@dataclass
class Confusion:
    truth: int
    answer: int
    images: int


@dataclass
class Bin:
    """The images whose top probability lies in one tenth of the range."""

    images: int
    confidence: float
    top1: float


@dataclass
class Mistake:
    path: str
    truth: str
    answer: str
    probability: float


@dataclass
class Evaluation:
    top1: float  # 0 to 1
    top5: float
    images: int  # those that were scored; the rest are in `unreadable` and `trained_on`
    confidence: float  # the mean probability of the top class
    calibration_error: float  # the mean gap between confidence and top-1, over the images of all bins
    classes: list[ClassScore]  # those that are in the data or among the answers
    confusion: list[Confusion]  # the cells of the matrix that are not 0
    calibration: list[Bin]
    mistakes: list[Mistake]  # the most confident ones
    unreadable: dict[str, str]  # path -> cause
    trained_on: int  # images that were left out, as the model was trained on them

    def accuracy(self, data: str) -> Accuracy:
        return Accuracy(top1=self.top1, images=self.images, data=data, confidence=self.confidence)


class _Outcome(NamedTuple):
    path: Path
    truth: int
    answer: int
    confidence: float
    place: int  # how many classes rank above the truth


def evaluate(classifier: Classifier, samples: Sequence[Sample], include_training: bool = False) -> Evaluation:
    """Score the samples that the model was not trained on. An unreadable file is named, and is not scored."""
    truths, labels = class_indices(samples, classifier.card), classifier.card.labels
    rows = classifier.score([sample.source for sample in samples], HeldOut(classifier.card, include_training).pixels)
    outcomes, unreadable, trained_on = [], {}, 0
    for row, sample, truth in zip(progress(rows, len(samples), "Evaluating"), samples, truths, strict=True):
        if isinstance(row, TrainingImageError):
            trained_on += 1
        elif isinstance(row, ImageError):
            unreadable[str(sample.path)] = str(row)
        else:
            answer = int(row.argmax())
            place = np.count_nonzero(row > row[truth]) + np.count_nonzero(row[:truth] == row[truth])
            outcomes.append(_Outcome(sample.path, truth, answer, float(row[answer]), int(place)))
    if not outcomes and trained_on:
        raise DataError(
            f"the model was trained on all {trained_on:,} of these images, so they cannot show how it does on new "
            "ones; give other images, or add --include-training"
        )
    if not outcomes:
        path, cause = next(iter(unreadable.items()))
        raise DataError(f"none of the {len(samples)} files can be read; {path}: {cause}")

    count, bins = len(outcomes), _calibration(outcomes)
    cells = Counter((outcome.truth, outcome.answer) for outcome in outcomes)
    wrong = sorted((outcome for outcome in outcomes if outcome.place), key=lambda outcome: -outcome.confidence)
    return Evaluation(
        top1=(count - len(wrong)) / count,
        top5=sum(outcome.place < 5 for outcome in outcomes) / count,
        images=count,
        confidence=sum(outcome.confidence for outcome in outcomes) / count,
        calibration_error=sum(each.images * abs(each.confidence - each.top1) for each in bins) / count,
        classes=_classes(outcomes, labels),
        confusion=[Confusion(*cell, images) for cell, images in sorted(cells.items())],
        calibration=bins,
        mistakes=[
            Mistake(str(each.path), labels[each.truth], labels[each.answer], each.confidence)
            for each in wrong[:MOST_MISTAKES]
        ],
        unreadable=unreadable,
        trained_on=trained_on,
    )


def record(classifier: Classifier, accuracy: Accuracy) -> None:
    """Write `accuracy` into the card of the file that `classifier` was loaded from."""
    import onnx  # slow to import, and plain scoring does without

    from convserve.model.file import save_model

    path = classifier.path.resolve()  # a link stays a link
    model = onnx.load_model_from_string(path.read_bytes())
    if not classifier.file_is_unchanged():
        raise DataError(f"{classifier.path} changed while it was being scored, so nothing was recorded; run this again")
    card = classifier.card.model_copy(update={"accuracy": accuracy})
    with replacing(path) as draft:
        save_model(model, card, draft)
        shutil.copymode(path, draft)


def _classes(outcomes: list[_Outcome], labels: list[str]) -> list[ClassScore]:
    present = Counter(outcome.truth for outcome in outcomes)
    answered = Counter(outcome.answer for outcome in outcomes)
    right = Counter(outcome.truth for outcome in outcomes if outcome.answer == outcome.truth)
    return [
        ClassScore(
            index,
            labels[index],
            present[index],
            precision=right[index] / answered[index] if answered[index] else None,
            recall=right[index] / present[index] if present[index] else None,
        )
        for index in sorted(present | answered)
    ]


def _calibration(outcomes: list[_Outcome]) -> list[Bin]:
    bins: list[list[_Outcome]] = [[] for _ in range(CALIBRATION_BINS)]
    for outcome in outcomes:
        bins[min(int(outcome.confidence * CALIBRATION_BINS), CALIBRATION_BINS - 1)].append(outcome)
    return [
        Bin(
            len(held),
            sum(each.confidence for each in held) / len(held),
            sum(not each.place for each in held) / len(held),
        )
        for held in bins
        if held
    ]

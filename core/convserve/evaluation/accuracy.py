"""Accuracy, precision and recall, confusions, calibration, and coverage against precision."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convserve.datasets import Sample, class_indices, truth_matrix
from convserve.decisions.cuts import Bools, Tradeoff
from convserve.decisions.intervals import Groups, group_numbers
from convserve.decisions.rule import Floats, answers
from convserve.evaluation.scoring import LeftOut, score
from convserve.evaluation.shares import Interval, Share, jackknife_interval, mean_interval, share_of
from convserve.model.card import Accuracy, ModelCard, OperatingPoint, Thresholds
from convserve.runtime.classifier import Classifier

CALIBRATION_BINS = 10
MOST_MISTAKES = 24


@dataclass
class ClassScore:
    """An interval is None where the images are too few to tell."""

    index: int
    label: str
    images: int
    precision: float | None  # None if the model never answers this class
    recall: float | None  # None if the data has none of it
    answered: int  # the images that were given this class
    precision_interval: Interval | None
    recall_interval: Interval | None
    average_precision: float | None  # multi-label models only
    average_precision_interval: Interval | None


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
    balanced: float | None  # the mean recall of the classes that the data has
    map: float | None  # multi-label models only: the mean average precision
    exact: float | None  # multi-label models only: the share of images with every label right
    unknown: float | None  # the share of unknown images, if the model tells them
    intervals: dict[str, Interval | None]  # 95%, of the figures above and of the two on confidence; None if too few
    images: int  # those that were scored; the rest are in `unreadable`, `trained_on` and `missing`
    groups: int  # how many are left of those if near-duplicates count once
    model_classes: int
    confidence: float  # the mean probability of the top class
    calibration_error: float  # the mean gap between confidence and top-1, over the images of all bins
    accepted: OperatingPoint | None  # at the model's own cut, if that accepts any image
    coverage: list[OperatingPoint]  # from the strictest cut to the loosest
    classes: list[ClassScore]  # those that are in the data or among the answers
    confusion: list[Confusion]  # the cells of the matrix that are not 0; a multi-label model has none
    calibration: list[Bin]
    mistakes: list[Mistake]  # the most confident ones
    other_mistakes: list[Mistake]  # all the rest, in the same order
    unreadable: dict[str, str]  # path -> cause
    trained_on: int  # images that were left out, as the model was trained on them
    missing: dict[str, int]  # a class that was left out, as the model lacks it -> its images

    @property
    def all_mistakes(self) -> list[Mistake]:
        return self.mistakes + self.other_mistakes

    def accuracy(self, data: str) -> Accuracy:
        return Accuracy(
            top1=self.top1,
            images=self.images,
            data=data,
            confidence=self.confidence,
            interval=self.intervals["top1"],
            balanced=self.balanced,
            map=self.map,
        )


def evaluate(classifier: Classifier, samples: Sequence[Sample], include_training: bool = False) -> Evaluation:
    """Score the samples that the model was not trained on. An unreadable file is named, and is not scored."""
    scored, outputs, left_out = score(classifier, samples, include_training)
    return summarise(classifier.card, scored, outputs.probabilities, distances=outputs.distance, left_out=left_out)


def summarise(
    card: ModelCard,
    samples: Sequence[Sample],
    probabilities: Floats,
    groups: Groups = None,
    distances: Floats | None = None,
    left_out: LeftOut | None = None,
) -> Evaluation:
    """From [N, classes] probabilities and [N] distances, a row for each sample. `groups` defaults to the samples'."""
    probabilities, cuts = np.asarray(probabilities, np.float32), card.thresholds or Thresholds()
    numbers = group_numbers([sample.group for sample in samples] if groups is None else groups, len(samples))
    truths, given = truths_of(samples, card), answers(card, probabilities)
    top, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1).astype(float)
    places = _places(probabilities, truths)
    rightly_bare = ~(truths | given).any(axis=1)  # an image that has no label, and is given none
    far = None if distances is None or cuts.unknown is None else distances > cuts.unknown
    hits = {
        "top1": (places < 1) | rightly_bare,
        "top5": (places < 5) | rightly_bare,
        "exact": (given == truths).all(axis=1) if card.multi_label else None,
        "unknown": far,
    }
    parts = {name: [share] for name, each in hits.items() if each is not None and (share := share_of(each, numbers))}
    classes, parts["balanced"], parts["map"] = _classes(card, probabilities, truths, given, numbers)
    figures = {name: float(np.mean([share.value for share in shares])) for name, shares in parts.items() if shares}
    bins, tradeoff = _calibration(confidence, places < 1), Tradeoff(card, probabilities, truths, numbers, far)
    cells = Counter(() if card.multi_label else zip(truths.argmax(axis=1).tolist(), top.tolist(), strict=True))
    intervals = {name: mean_interval(parts[name]) for name in figures} | {
        "confidence": jackknife_interval(lambda used: float(confidence[used].mean()), numbers),
        "calibration_error": jackknife_interval(
            lambda used: _mean_gap(_calibration(confidence[used], places[used] < 1)), numbers
        ),
    }
    mistakes = _mistakes(card, samples, probabilities, truths, given)
    return Evaluation(
        top1=figures["top1"],
        top5=figures["top5"],
        balanced=figures.get("balanced"),
        map=figures.get("map"),
        exact=figures.get("exact"),
        unknown=figures.get("unknown"),
        intervals=intervals,
        images=len(samples),
        groups=int(numbers.max()) + 1,
        model_classes=len(card.labels),
        confidence=float(confidence.mean()),
        calibration_error=_mean_gap(bins),
        accepted=tradeoff.at(cuts.accept),
        coverage=tradeoff.curve(cuts.accept),
        classes=classes,
        confusion=[Confusion(*cell, images) for cell, images in sorted(cells.items())],
        calibration=bins,
        mistakes=mistakes[:MOST_MISTAKES],
        other_mistakes=mistakes[MOST_MISTAKES:],
        **vars(left_out or LeftOut()),
    )


def truths_of(samples: Sequence[Sample], card: ModelCard) -> Bools:
    """[samples, classes]."""
    if not card.multi_label:
        class_indices(samples, card)  # refuses an image that has not exactly one label
    return truth_matrix(samples, card)


def average_precision(scores: Floats, present: Bools) -> float:
    """The mean, over the images that have a label, of the precision at a threshold that just lets each pass."""
    every, found = np.sort(-scores), np.sort(-scores[present])
    return float(np.mean(np.searchsorted(found, found, "right") / np.searchsorted(every, found, "right")))


def _places(probabilities: Floats, truths: Bools) -> NDArray[np.float64]:
    """How many classes rank above each image's likeliest true one. Equal probabilities keep the labels' order."""
    best = np.where(truths, probabilities, -1).argmax(axis=1, keepdims=True)
    level, earlier = np.take_along_axis(probabilities, best, axis=1), np.arange(truths.shape[1]) < best
    above = (probabilities > level) | ((probabilities == level) & earlier)
    return np.where(truths.any(axis=1), above.sum(axis=1), np.inf)


def _classes(
    card: ModelCard, probabilities: Floats, truths: Bools, given: Bools, groups: NDArray[np.int64]
) -> tuple[list[ClassScore], list[Share], list[Share]]:
    """Each class's scores, and the recalls and average precisions among them."""
    classes, recalls, averages = [], [], []
    for index in np.flatnonzero((truths | given).any(axis=0)).tolist():
        present, answered = truths[:, index], given[:, index]
        recall, precision = share_of(answered[present], groups[present]), share_of(present[answered], groups[answered])
        average = None
        if recall:
            recalls.append(recall)
            if card.multi_label:
                averages.append(average := recall._replace(value=average_precision(probabilities[:, index], present)))
        classes.append(
            ClassScore(
                index,
                card.labels[index],
                int(present.sum()),
                precision=precision and precision.value,
                recall=recall and recall.value,
                answered=int(answered.sum()),
                precision_interval=precision and precision.interval,
                recall_interval=recall and recall.interval,
                average_precision=average and average.value,
                average_precision_interval=average and average.interval,
            )
        )
    return classes, recalls, averages


def _calibration(confidence: NDArray[np.float64], right: Bools) -> list[Bin]:
    tenths = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    members = (tenths == tenth for tenth in np.unique(tenths))
    return [Bin(int(held.sum()), float(confidence[held].mean()), float(right[held].mean())) for held in members]


def _mean_gap(bins: list[Bin]) -> float:
    return sum(each.images * abs(each.confidence - each.top1) for each in bins) / sum(each.images for each in bins)


def _mistakes(
    card: ModelCard, samples: Sequence[Sample], probabilities: Floats, truths: Bools, given: Bools
) -> list[Mistake]:
    """A mistake's probability is that of the surest wrong yes, or for a multi-label model of a wrong no too."""
    wrong = np.flatnonzero((given != truths).any(axis=1))
    sureness = np.where(given[wrong], probabilities[wrong], 1 - probabilities[wrong] if card.multi_label else 0)
    surest = (sureness * (given != truths)[wrong]).max(axis=1)

    def names(row: Bools) -> str:
        return ", ".join(card.labels[index] for index in np.flatnonzero(row)) or "no label"

    return [
        Mistake(
            str(samples[wrong[each]].path), names(truths[wrong[each]]), names(given[wrong[each]]), float(surest[each])
        )
        for each in np.argsort(-surest, kind="stable")
    ]

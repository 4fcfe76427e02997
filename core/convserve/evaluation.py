"""Accuracy of a model file on labelled pictures, through the same path as serving."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convserve.classifier import Classifier
from convserve.datasets import Sample, class_indices
from convserve.errors import DataError, ImageError
from convserve.terminal import progress


@dataclass
class ClassScore:
    label: str
    images: int
    top1: float


@dataclass
class Evaluation:
    top1: float  # 0 to 1
    top5: float
    images: int  # those that were read; the rest are in `unreadable`
    classes: list[ClassScore]
    unreadable: dict[str, str]  # path -> cause


def evaluate(classifier: Classifier, samples: Sequence[Sample]) -> Evaluation:
    """Score every sample. An unreadable file is named, and counts neither as right nor as wrong."""
    truths = class_indices(samples, classifier.card)
    outcomes = progress(classifier.score([sample.path for sample in samples]), len(samples), "Evaluating")
    places: dict[int, list[int]] = {}  # class -> for each of its images, how many classes ranked above it
    unreadable = {}
    for outcome, sample, truth in zip(outcomes, samples, truths, strict=True):
        if isinstance(outcome, ImageError):
            unreadable[str(sample.path)] = str(outcome)
        else:
            above = np.count_nonzero(outcome > outcome[truth]) + np.count_nonzero(outcome[:truth] == outcome[truth])
            places.setdefault(truth, []).append(int(above))
    if not places:
        path, cause = next(iter(unreadable.items()))
        raise DataError(f"none of the {len(samples)} files can be read; {path}: {cause}")
    every = np.concatenate(list(places.values()))
    classes = [
        ClassScore(classifier.card.labels[index], len(found), found.count(0) / len(found))
        for index, found in sorted(places.items())
    ]
    return Evaluation(float(np.mean(every == 0)), float(np.mean(every < 5)), len(every), classes, unreadable)

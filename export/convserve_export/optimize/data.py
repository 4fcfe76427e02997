"""Which images calibrate and which score. None does both, and none that a model was trained on scores."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convserve.datasets import (
    Sample,
    known_samples,
    missing_classes,
    truth_matrix,
)
from convserve.errors import DataError, ImageError
from convserve.evaluation.held_out import HeldOut, TrainingImageError, left_out_note, may_be_training_data
from convserve.evaluation.unlabelled import read_maybe_labelled
from convserve.imaging.decode import Pixels
from convserve.model.card import ModelCard, ResizeRule
from convserve.model.fingerprints import of_pixels
from convserve.terminal import note, printable, progress
from convserve_export.optimize.inference import in_parallel

MOST_CALIBRATION = 256


@dataclass
class OptimizeData:
    """Calibration images are held as pixels. Scoring images, of any number, are read again as they are needed."""

    rule: ResizeRule
    calibration: Pixels
    calibration_name: str
    scoring: list[Sample]
    scoring_name: str
    truths: NDArray[np.bool_] | None  # [images, classes]
    may_be_trained_on: bool = False  # the scoring images


def choose_images(data: Path, calibrate: Path | None, card: ModelCard, include_training: bool = False) -> OptimizeData:
    """Score where `eval` does. Calibrate on `calibrate`, or the train split, or else a part of `data`."""
    dataset, labelled = read_maybe_labelled(data, [card])
    samples = known_samples(dataset.scoring_samples, card) if labelled else dataset.scoring_samples
    if labelled and (lacking := missing_classes(dataset.scoring_samples, card)):
        counts = ", ".join(f"{name!r} ({images:,})" for name, images in itertools.islice(lacking.items(), 10))
        note(f"Left out of the score, as the model has no such class: {counts}")
    if not labelled:
        note(f"No folder in {data} is named after a class, so variants are judged by agreement with the original.")
    source = read_maybe_labelled(calibrate, [card])[0] if calibrate else dataset
    split = "train" if "train" in source.splits else source.scoring_split
    usable, trained_on = _sort_out(samples, HeldOut(card, include_training))
    if trained_on:
        note(left_out_note(len(trained_on)))

    pool, draw = source.splits[split], random.Random(0).sample
    if pool == dataset.scoring_samples:  # those that cannot score calibrate first, up to a fifth of all at least
        missing = max(0, max(1, min(len(pool) // 5, MOST_CALIBRATION)) - len(trained_on))
        pool = trained_on + [sample for sample, _ in draw(usable, min(missing, len(usable)))]
    drawn, reader = draw(pool, min(len(pool), MOST_CALIBRATION)), HeldOut(card, include_training=True)
    pixels = [each for each in in_parallel(lambda one: _try(reader, one), drawn) if isinstance(each, np.ndarray)]
    if not pixels:
        raise DataError(f"none of the files drawn from {calibrate or data} for calibration can be read")

    used = set(map(of_pixels, pixels))
    if not (scoring := [sample for sample, fingerprint in usable if fingerprint not in used]):
        raise DataError(
            f"no image in {data} is left to score on: each is unreadable, trained on or used for calibration; "
            "give images that the model has not seen"
        )
    if doubtful := may_be_training_data(card, dataset):
        note(f"The model has no fingerprints of its training images, and {data} seems to hold them.")
    return OptimizeData(
        card.resize,
        np.array(pixels),
        printable(source.describe(split)),
        scoring,
        printable(dataset.describe(dataset.scoring_split)),
        truth_matrix(scoring, card) if labelled else None,
        doubtful or include_training,
    )


def _sort_out(samples: Sequence[Sample], reader: HeldOut) -> tuple[list[tuple[Sample, bytes]], list[Sample]]:
    """The samples that can score, with their fingerprints, and those that the model was trained on."""
    usable, trained_on = [], []
    outcomes = progress(in_parallel(lambda sample: _try(reader, sample), samples), len(samples), "Reading images")
    for outcome, sample in zip(outcomes, samples, strict=True):
        if isinstance(outcome, TrainingImageError):
            trained_on.append(sample)
        elif isinstance(outcome, ImageError):
            note(f"Skipped {sample.path}: {outcome}")
        else:
            usable.append((sample, of_pixels(outcome)))
    return usable, trained_on


def _try(reader: HeldOut, sample: Sample) -> Pixels | ImageError:
    try:
        return reader.pixels(sample.source)
    except ImageError as error:
        return error

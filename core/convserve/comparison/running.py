"""Running each of the two models, and timing them."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convserve.datasets import Sample
from convserve.decisions.rule import Decision, Floats, answers
from convserve.errors import ImageError
from convserve.evaluation.held_out import HeldOut, TrainingImageError
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import ImageSource, to_pixels
from convserve.runtime.classifier import Classifier
from convserve.terminal import progress

TIMED_IMAGES = 64
TIMING_S = 1.0
MOST_ROUNDS = 5


class Reply(NamedTuple):
    """One model's answer for one image. Classes are places in the joint list."""

    top: int
    probability: float
    given: tuple[int, ...]  # the top class, or those that pass their thresholds; ascending
    decision: Decision | None
    scores: Floats | None  # the model's own outputs, if they were asked for
    trained_on: bool


def replies(
    classifier: Classifier, places: Sequence[int], samples: Sequence[Sample], include_training: bool, with_scores: bool
) -> list[Reply | str]:
    """For each sample, the reply or why it cannot be read. An image that was trained on is answered, and marked."""
    card, reader, learnt = classifier.card, HeldOut(classifier.card, include_training), set[int]()

    def decode(source: ImageSource) -> Pixels:
        try:
            return reader.pixels(source)
        except TrainingImageError:
            learnt.add(id(source))
            return to_pixels(source, card.resize)

    sources, found = [sample.source for sample in samples], list[Reply | str]()
    outcomes = progress(classifier.answers(sources, decode), len(sources), f"Running {classifier.path.name}")
    for answer, source in zip(outcomes, sources, strict=True):
        if isinstance(answer, ImageError):
            found.append(str(answer))
            continue
        best, scores = answer[0], answer.probabilities
        indices = np.flatnonzero(answers(card, scores[None])).tolist() if card.multi_label else [best.index]
        given, kept = tuple(sorted(places[index] for index in indices)), scores if with_scores else None
        found.append(Reply(places[best.index], best.probability, given, answer.decision, kept, id(source) in learnt))
    return found


def ms_per_image(classifiers: Sequence[Classifier], samples: Sequence[Sample]) -> list[float]:
    """On images from all over the data, as a cascade's cost depends on them. The models take turns; the best counts."""
    spread = samples[:: -(-len(samples) // TIMED_IMAGES)]
    pixels = [np.array([to_pixels(sample.source, each.card.resize) for sample in spread]) for each in classifiers]
    rounds: list[list[float]] = []
    while len(rounds) < 2 or (len(rounds) < MOST_ROUNDS and np.sum(rounds) < TIMING_S):  # the first one warms up
        rounds.append(list(map(_seconds, classifiers, pixels)))
    return [1000 * min(times) / len(spread) for times in zip(*rounds, strict=True)]


def _seconds(classifier: Classifier, pixels: Pixels) -> float:
    start = time.perf_counter()
    for first in range(0, len(pixels), classifier.batch_size):
        classifier.run(pixels[first : first + classifier.batch_size])
    return time.perf_counter() - start

"""How often an answer survives when the image moves by a few pixels. Strides and pooling make that less than sure."""

import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from convserve.datasets import Sample
from convserve.decisions.intervals import group_numbers
from convserve.decisions.rule import answers
from convserve.evaluation.shares import Interval, Share
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from convserve.runtime.classifier import Classifier

DISTANCES_PX = (1, 2, 4)
_DIRECTIONS = ((0, 1), (1, 0), (0, -1), (-1, 0))


@dataclass
class Shift:
    pixels: int  # of the model's input
    images: int
    unchanged: float  # the share that keeps its top class, or all its labels
    interval: Interval | None  # 95%; None if too few to tell


def images_tried(rule: ResizeRule) -> int:
    """Fewer for large inputs, whose models are slow."""
    return 500 if max(rule.height, rule.width) <= 64 else 40


def shift_survival(classifier: Classifier, samples: Sequence[Sample]) -> list[Shift]:
    """Move a seeded choice of readable `samples` right, down, left and up in turn."""
    rule = classifier.card.resize
    chosen = random.Random(0).sample(samples, min(len(samples), images_tried(rule)))

    def survives(position: int) -> list[bool]:
        pixels = to_pixels(chosen[position].source, rule)
        down, right = _DIRECTIONS[position % len(_DIRECTIONS)]
        views = [_moved(pixels, down * distance, right * distance) for distance in (0, *DISTANCES_PX)]
        still, *moved = answers(classifier.card, classifier.run(np.array(views)))
        return [np.array_equal(answer, still) for answer in moved]

    with ThreadPoolExecutor(classifier.cores) as pool:
        shares = np.mean(list(pool.map(survives, range(len(chosen)))), axis=0).tolist()
    groups = len(set(group_numbers([sample.group for sample in chosen], len(chosen))))
    return [
        Shift(distance, len(chosen), share, Share(share, groups).interval)
        for distance, share in zip(DISTANCES_PX, shares, strict=True)
    ]


def _moved(pixels: Pixels, down: int, right: int) -> Pixels:
    """The edge is repeated into the gap."""
    height, width, _ = pixels.shape
    return pixels.take(np.arange(height) - down, 0, mode="clip").take(np.arange(width) - right, 1, mode="clip")

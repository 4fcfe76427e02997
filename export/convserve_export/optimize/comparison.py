"""How close one model's outputs are to another's, how sure that figure is, and how long a model takes."""

import math
import time
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from convserve.imaging.decode import Pixels
from convserve_export.optimize.inference import BATCH, run, session_for

FASTER = 0.98  # a smaller gain than this is lost in the timing noise
_Z = 1.96


def kept_share(original: NDArray[np.bool_], variant: NDArray[np.bool_]) -> tuple[float, tuple[float, float]]:
    """The ratio of two top-1 accuracies on the same images, and its paired 95% interval by the delta method.

    One made-up disagreement is added to the variance, so that a sample without any does not claim certainty.
    """
    right = int(original.sum())
    kept = int(variant.sum()) / right
    margin = _Z * math.sqrt(np.square(variant - kept * original).sum() + 1) / right
    return kept, (max(0.0, kept - margin), kept + margin)


def wilson_interval(share: float, images: int) -> tuple[float, float]:
    middle = share + _Z**2 / (2 * images)
    margin = _Z * math.sqrt(share * (1 - share) / images + (_Z / (2 * images)) ** 2)
    return (middle - margin) / (1 + _Z**2 / images), (middle + margin) / (1 + _Z**2 / images)


def seconds_per_image(models: Sequence[ir.Model], pixels: Pixels) -> list[float]:
    """Each model's best time on one core. They take turns, so that other work on the machine hits all alike."""
    sessions, batch = [session_for(model) for model in models], pixels[:BATCH]
    rounds: list[list[float]] = []
    while len(rounds) < 4 or sum(map(sum, rounds)) < 0.2:
        rounds.append([])
        for session in sessions:
            start = time.perf_counter()
            run(session, batch)
            rounds[-1].append(time.perf_counter() - start)
    return [min(times) / len(batch) for times in zip(*rounds, strict=True)]

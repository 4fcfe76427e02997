"""How close one model's outputs are to another's, and how sure that figure is."""

import math

import numpy as np
from numpy.typing import NDArray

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

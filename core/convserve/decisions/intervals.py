"""How far a share that was measured on some images can be from that of all images like them."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Z_95 = 1.96
# A cut must meet its target at the end of a one-sided 90% interval. The loosest cut that merely measures the target
# misses it on new images more often than not.
MARGIN_Z = 1.28

Groups = Sequence[Hashable] | NDArray[Any] | None  # for each image; those with equal values are near-duplicates


def wilson(share: ArrayLike, count: ArrayLike, z: float = Z_95) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Wilson's score interval, which holds near 0 and 1 too. `count` is that of the independent images."""
    share, count = np.asarray(share, float), np.asarray(count, float)
    middle, half = share + z**2 / (2 * count), z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    scale = 1 + z**2 / count
    return np.clip((middle - half) / scale, 0, share), np.clip((middle + half) / scale, share, 1)


def group_numbers(groups: Groups, images: int) -> NDArray[np.int64]:
    """A number from 0 up for each image's group. An image whose group is None has one of its own."""
    if groups is None:
        return np.arange(images)
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(object() if each is None else each, len(numbers)) for each in groups], np.int64)

"""A look at some of the training images, from which a network and its input are chosen."""

import random
import statistics

import numpy as np

from convserve.datasets import Sample
from convserve.errors import DataError, ImageError
from convserve.imaging.decode import Pixels, read_image
from convserve.model.card import ResizeRule
from convserve_export.size import Size
from convserve_training.config import Resize
from convserve_training.data.cache import decoded

SMALL_IMAGE_PX = 64


class Preview:
    def __init__(self, samples: list[Sample]) -> None:
        self._samples = random.Random(0).sample(samples, min(len(samples), 400))
        self.typical_size = _typical_size(self._samples)
        self.is_small = max(self.typical_size) <= SMALL_IMAGE_PX

    def pixels(self, size: Size, mode: Resize) -> Pixels:
        """uint8 [N, rows, columns, C]: a grid of each image's pixels at `size`. C is 1 if all are grey."""
        every = max(1, max(size) // SMALL_IMAGE_PX)
        images = decoded(self._samples, ResizeRule(width=size[0], height=size[1], mode=mode))
        seen = np.array([each.pixels[::every, ::every] for each in images if not isinstance(each, ImageError)])
        return seen[..., :1] if (seen == seen[..., :1]).all() else seen


def _typical_size(samples: list[Sample]) -> Size:
    """The median width and height of the first few that can be read."""
    sizes: list[Size] = []
    for path, _, pixels, *_ in samples:
        try:
            sizes.append(read_image(path.read_bytes()).size if pixels is None else (pixels.shape[1], pixels.shape[0]))
        except (ImageError, OSError):
            continue  # it is named when the cache is filled
        if len(sizes) == 41:
            break
    if not sizes:
        raise DataError(f"{samples[0].path} and the {len(samples) - 1} other files that were tried are not images")
    widths, heights = zip(*sizes, strict=True)
    return statistics.median_low(widths), statistics.median_low(heights)

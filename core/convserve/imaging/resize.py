"""Resampling, with Pillow's kernels. cykooz.resizer is several times faster than Pillow, and does it where it can."""

import importlib.util
import math
import threading

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from convserve.imaging.colour import MODES

Box = tuple[float, float, float, float]  # left, top, width and height

_LONGEST_SIDE = 16_384  # a resizer's weights and its image between the two passes grow with this

# pyproject.toml asks for it only on the platforms that it has wheels for.
HAS_CYKOOZ = importlib.util.find_spec("cykooz_resizer") is not None
if HAS_CYKOOZ:
    import cykooz_resizer as cykooz

    _FILTERS = {
        "bilinear": cykooz.ResizeAlg.convolution(cykooz.FilterType.bilinear),
        "bicubic": cykooz.ResizeAlg.convolution(cykooz.FilterType.catmull_rom),  # the same kernel as Pillow's bicubic
        "lanczos": cykooz.ResizeAlg.convolution(cykooz.FilterType.lanczos3),
    }
    _PIXEL_TYPES = {1: cykooz.PixelType.U8, 3: cykooz.PixelType.U8x3, 4: cykooz.PixelType.U8x4}

    class _PerThread(threading.local):
        def __init__(self) -> None:
            self.resizer = cykooz.Resizer()  # it owns scratch buffers

    _thread = _PerThread()


def resize(pixels: NDArray[np.uint8], box: Box, width: int, height: int, filter_name: str) -> NDArray[np.uint8]:
    """A box of [H, W, 1, 3 or 4] pixels, as [height, width, the same]. No channel is treated as alpha."""
    left, top, box_width, box_height = box
    if (factor := math.ceil(box_width / _LONGEST_SIDE)) > 1:
        pixels, left, box_width = _average(pixels, 1, factor), left / factor, box_width / factor
    if (factor := math.ceil(box_height / _LONGEST_SIDE)) > 1:
        pixels, top, box_height = _average(pixels, 0, factor), top / factor, box_height / factor
    rows, columns, channels = pixels.shape
    # Rounding may leave the box a hair outside the image, which both libraries refuse.
    left, top = max(0.0, left), max(0.0, top)
    box_width, box_height = min(box_width, columns - left), min(box_height, rows - top)
    if HAS_CYKOOZ and not _overruns_cykooz(left, box_width, width):
        source = cykooz.ImageData(columns, rows, _PIXEL_TYPES[channels], pixels.tobytes())
        target = cykooz.ImageData(width, height, _PIXEL_TYPES[channels])
        crop = cykooz.CropBox(left, top, box_width, box_height)
        options = cykooz.ResizeOptions(_FILTERS[filter_name], use_alpha=False, crop_box=crop)
        _thread.resizer.resize(source, target, options)
        resized = target.get_buffer()
    else:
        image = Image.frombytes(MODES[channels], (columns, rows), pixels.tobytes())
        corners = left, top, left + box_width, top + box_height
        resized = image.resize((width, height), Image.Resampling[filter_name.upper()], corners).tobytes()
    return np.frombuffer(resized, np.uint8, height * width * channels).reshape(height, width, channels)


def memory_needed(source_side: int, target_side: int) -> int:
    """The most bytes for weights, the image between the two passes and the result, given the longer sides."""
    return (min(source_side, _LONGEST_SIDE) + 2 * target_side) * (4 * target_side + 64)


def _average(pixels: NDArray[np.uint8], axis: int, factor: int) -> NDArray[np.uint8]:
    """The mean of each `factor` rows (axis 0) or columns (1)."""
    lines = pixels.swapaxes(0, axis)
    groups = lines[: len(lines) // factor * factor].reshape(-1, factor, *lines.shape[1:])
    sums = groups.sum(axis=1, dtype=np.uint32)
    sums += factor // 2
    sums //= factor
    return np.asarray(sums, np.uint8).swapaxes(0, axis)


def _overruns_cykooz(left: float, box_width: float, width: int) -> bool:
    """Whether cykooz.resizer 4.0 would read outside its buffer, which can crash the process.

    It keeps only the columns from the first output pixel's first weight to the last one's last. When enlarging, such
    a pixel may fall exactly on a source pixel. It then has just that one weight, and its neighbour reaches further.
    """
    step = box_width / width
    if step > 1.000001 or (step == 1 and left.is_integer()):
        return False
    return any(abs(centre % 1 - 0.5) < 1e-6 for centre in (left + step / 2, left + box_width - step / 2))

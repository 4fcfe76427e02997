"""The one way from an image to a model's input. Training, evaluation and serving all go through `to_pixels`."""

import io
import os
import threading

import numpy as np
from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer
from PIL import Image

from convserve.errors import ImageError, UnsupportedImageError
from convserve.imaging.decode import MAX_MEGAPIXELS, Decoded, Pixels, Reserve, Size, decode, from_pillow
from convserve.model.card import ResizeRule

# Encoded bytes, a path, a Pillow image, or uint8 pixels: [H, W], or [H, W, C] in grey, RGB or RGBA.
ImageSource = bytes | str | os.PathLike[str] | Image.Image | Pixels

# Shrinking by whole factors while decoding is a coarse filter. Stopping this many times above the final scale
# leaves the last step to the model's own filter. On camera photos that is about 0.5 grey levels from a full
# decode, on average; 2 gives 0.3 for 8% more time, and 1 gives 0.9.
HEADROOM = 1.4

_FILTERS = {
    "bilinear": ResizeAlg.convolution(FilterType.bilinear),
    "bicubic": ResizeAlg.convolution(FilterType.catmull_rom),  # the same kernel as Pillow's bicubic
    "lanczos": ResizeAlg.convolution(FilterType.lanczos3),
}
_PIXEL_TYPES = {1: PixelType.U8, 3: PixelType.U8x3, 4: PixelType.U8x4}


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.resizer = Resizer()  # it owns scratch buffers


_thread = _PerThread()


def to_pixels(
    source: ImageSource, rule: ResizeRule, max_megapixels: float = MAX_MEGAPIXELS, reserve: Reserve | None = None
) -> Pixels:
    """uint8 [height, width, channels] of the image as a person sees it. Raises ImageError if there is none."""
    scale = HEADROOM / rule.crop_fraction
    decoded = _decode(source, (rule.width * scale, rule.height * scale), max_megapixels, reserve)
    transpose, mirror, flip = decoded.orientation
    width, height = (decoded.height, decoded.width) if transpose else (decoded.width, decoded.height)
    if width == rule.width and height == rule.height and rule.crop_fraction == 1 and decoded.step == (1, 1):
        return decoded.as_seen(decoded.pixels, rule.channels)

    left, top, box_width, box_height = crop_box(width, height, rule)
    left = width - left - box_width if mirror else left
    top = height - top - box_height if flip else top
    if transpose:
        resized = _resize(decoded, (top, left, box_height, box_width), rule.height, rule.width, rule.filter)
    else:
        resized = _resize(decoded, (left, top, box_width, box_height), rule.width, rule.height, rule.filter)
    return decoded.as_seen(resized, rule.channels)


def crop_box(width: int, height: int, rule: ResizeRule) -> tuple[float, float, float, float]:
    """Left, top, width and height of the part that the model sees, in the image's own pixels.

    Sizes and offsets round as in timm's and torchvision's resize-then-crop, so the pixel grids coincide.
    """
    scaled_width, scaled_height = int(rule.width / rule.crop_fraction), int(rule.height / rule.crop_fraction)
    if rule.mode == "crop":
        scaled_width, scaled_height = (
            max(scaled_width, width * scaled_height // height),
            max(scaled_height, height * scaled_width // width),
        )
    left, top = round((scaled_width - rule.width) / 2), round((scaled_height - rule.height) / 2)
    step_x, step_y = width / scaled_width, height / scaled_height
    return left * step_x, top * step_y, rule.width * step_x, rule.height * step_y


def _decode(source: ImageSource, enough: Size, max_megapixels: float, reserve: Reserve | None) -> Decoded:
    if isinstance(source, bytes):
        return decode(source, enough, max_megapixels, reserve)
    if isinstance(source, str | os.PathLike):
        try:
            with io.FileIO(source) as file:  # half the system calls of a buffered file
                data = file.readall()
        except OSError as error:
            raise ImageError(f"the file cannot be read: {error.strerror}") from None
        return decode(data, enough, max_megapixels, reserve)
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim < 2 or source.shape[2:] not in ((), (1,), (3,), (4,)):
            raise UnsupportedImageError(
                f"pixels must be uint8 [H, W] or [H, W, 1, 3 or 4], not {source.dtype} {list(source.shape)}"
            )
        source = Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    if not isinstance(source, Image.Image):
        raise TypeError(f"expected bytes, a path, a Pillow image or an array, not {type(source).__name__}")
    if 0 in source.size:
        raise ImageError("the image has no pixels")
    try:
        return from_pillow(source, enough)
    except OSError as error:
        raise ImageError(f"the image is truncated or damaged: {error}") from None


def _resize(decoded: Decoded, box: tuple[float, ...], width: int, height: int, filter_name: str) -> Pixels:
    """Resize only `box`, so that a very long, thin image costs no more than a square one."""
    rows, columns, channels = decoded.pixels.shape
    left, top, box_width, box_height = (max(0.0, edge / step) for edge, step in zip(box, decoded.step * 2, strict=True))
    # Rounding may leave the box a hair outside the image, which the resizer refuses.
    crop = CropBox(left, top, min(box_width, columns - left), min(box_height, rows - top))
    source = ImageData(columns, rows, _PIXEL_TYPES[channels], decoded.pixels.tobytes())
    target = ImageData(width, height, _PIXEL_TYPES[channels])
    _thread.resizer.resize(source, target, ResizeOptions(_FILTERS[filter_name], use_alpha=False, crop_box=crop))
    return np.frombuffer(target.get_buffer(), np.uint8, height * width * channels).reshape(height, width, channels)

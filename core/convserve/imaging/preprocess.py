"""The one way from an image to a model's input. Training, evaluation and serving all go through `to_pixels`."""

import io
import os
from typing import IO, NamedTuple

import numpy as np
from PIL import Image

from convserve.errors import ImageError, UnsupportedImageError
from convserve.imaging import jpeg
from convserve.imaging.decode import MAX_MEGAPIXELS, Decoded, Pixels, Reserve, Size, decode, from_pillow
from convserve.imaging.resize import resize
from convserve.model.card import ResizeRule

# Encoded bytes, a path, an open file, a Pillow image, or uint8 pixels: [H, W], or [H, W, C] in grey, RGB or RGBA.
ImageSource = bytes | bytearray | memoryview | str | os.PathLike[str] | IO[bytes] | Image.Image | Pixels

PAD_GREY = 128

# Shrinking by whole factors while decoding is a coarse filter. Stopping this many times above the final scale
# leaves the last step to the model's own filter. On camera photos that is about 0.5 grey levels from a full
# decode, on average; 2 gives 0.3 for 8% more time, and 1 gives 0.9.
HEADROOM = 1.4


class _Span(NamedTuple):
    """A part of one side of the stored image, in its pixels at full size, and how many pixels that becomes."""

    start: float
    length: float
    pixels: int


def to_pixels(
    source: ImageSource, rule: ResizeRule, max_megapixels: float = MAX_MEGAPIXELS, reserve: Reserve | None = None
) -> Pixels:
    """uint8 [height, width, channels] of the image as a person sees it. Raises ImageError if there is none."""
    uncropped = rule.crop_fraction == 1 and rule.width * rule.height <= max_megapixels * 1e6
    if uncropped and isinstance(source, bytes) and (ready := jpeg.decode_if_ready(source, rule.shape)) is not None:
        return ready  # at this size, the steps below would add a third to the time
    scale = HEADROOM / rule.crop_fraction
    decoded = _decode(source, (rule.width * scale, rule.height * scale), max_megapixels, reserve)
    transpose, mirror, flip = decoded.orientation
    width, height = (decoded.height, decoded.width) if transpose else (decoded.width, decoded.height)
    if width == rule.width and height == rule.height and rule.crop_fraction == 1 and decoded.step == (1, 1):
        return decoded.as_seen(decoded.pixels, rule.channels)

    scaled_width, scaled_height = _scaled_size(width, height, rule)
    across, down = _middle(width, scaled_width, rule.width, mirror), _middle(height, scaled_height, rule.height, flip)
    resized = _resize(decoded, *((down, across) if transpose else (across, down)), rule.filter)
    return _pad(decoded.as_seen(resized, rule.channels), rule)


def _scaled_size(width: int, height: int, rule: ResizeRule) -> tuple[int, int]:
    """Sizes round as in timm's and torchvision's resize-then-crop, so the pixel grids coincide."""
    box_width, box_height = int(rule.width / rule.crop_fraction), int(rule.height / rule.crop_fraction)
    if rule.mode == "crop":
        return max(box_width, width * box_height // height), max(box_height, height * box_width // width)
    if rule.mode == "pad":
        scale = min(box_width / width, box_height / height)
        return max(1, round(width * scale)), max(1, round(height * scale))
    return box_width, box_height


def _middle(length: int, scaled: int, wanted: int, backwards: bool) -> _Span:
    """What is kept of a side of `length` pixels, once it is `scaled` and cut to at most `wanted`."""
    kept, step = min(scaled, wanted), length / scaled
    start = round((scaled - kept) / 2) * step
    return _Span(length - start - kept * step if backwards else start, kept * step, kept)


def _pad(pixels: Pixels, rule: ResizeRule) -> Pixels:
    """It comes after turning and colour conversion, so that the border is the same for every file."""
    if pixels.shape == rule.shape:
        return pixels
    rows, columns, _ = pixels.shape
    top, left = (rule.height - rows) // 2, (rule.width - columns) // 2
    padded = np.full(rule.shape, PAD_GREY, np.uint8)
    padded[top : top + rows, left : left + columns] = pixels
    return padded


def _decode(source: ImageSource, enough: Size, max_megapixels: float, reserve: Reserve | None) -> Decoded:
    if isinstance(source, bytes | bytearray | memoryview):
        return decode(bytes(source), enough, max_megapixels, reserve)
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
        if not hasattr(source, "read"):
            raise TypeError(f"expected bytes, a path, a file, a Pillow image or an array, not {type(source).__name__}")
        return decode(_read(source), enough, max_megapixels, reserve)
    if 0 in source.size:
        raise ImageError("the image has no pixels")
    return from_pillow(source, enough)


def _read(file: IO[bytes]) -> bytes:
    """The whole of it, as `Image.open` takes it: a BytesIO that was just written stands at its end."""
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        data = "" if isinstance(file, io.TextIOBase) else file.read()
    except (OSError, ValueError) as error:  # the latter, if it is closed
        raise ImageError(f"the file cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if isinstance(data, str):
        raise TypeError("the file is open as text; open it with mode 'rb'")
    return bytes(data)


def _resize(decoded: Decoded, across: _Span, down: _Span, filter_name: str) -> Pixels:
    """Resize only these spans, so that a very long, thin image costs no more than a square one."""
    step_x, step_y = decoded.step
    box = across.start / step_x, down.start / step_y, across.length / step_x, down.length / step_y
    return resize(decoded.pixels, box, across.pixels, down.pixels, filter_name)

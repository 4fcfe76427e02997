"""Encoded bytes to images. The format is found from the content, never from a name or a content type."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from convserve.errors import ConvserveError, EmptyImageError, ImageError, ImageTooLargeError, UnsupportedImageError
from convserve.imaging import colour, frames, jpeg, resize

Pixels = NDArray[np.uint8]
Size = tuple[float, float]  # width, height
Reserve = Callable[[int, float], None]  # told the most bytes that a decode will need, and its rough seconds, up front

MAX_MEGAPIXELS = 120.0
# Roughly one core's nanoseconds for each pixel of an image, and for each byte of its file.
_NANOSECONDS = {
    "baseline JPEG": (0.3, 6),
    "JPEG": (1.5, 12),
    "PNG": (8, 3),
    "WebP": (5, 20),
    "AVIF": (10, 60),
    "HEIF": (12, 60),
    "GIF": (8, 5),
    "BMP": (3, 0),
    "TIFF": (6, 5),
}
_RESIZE_NANOSECONDS = 1  # for each decoded pixel


class Orientation(NamedTuple):
    """The steps from stored pixels to upright ones, in this order."""

    transpose: bool = False
    mirror: bool = False
    flip: bool = False


UPRIGHT = Orientation()
_EXIF_ORIENTATIONS = {
    2: Orientation(mirror=True),
    3: Orientation(mirror=True, flip=True),
    4: Orientation(flip=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, mirror=True),
    7: Orientation(transpose=True, mirror=True, flip=True),
    8: Orientation(transpose=True, flip=True),
}


class Decoded(NamedTuple):
    """Pixels as stored. Turning and colour conversion wait for `as_seen`, as they are cheaper after a resize."""

    pixels: Pixels  # [H, W, C] in grey, RGB or CMYK
    width: int  # at full size, as stored
    height: int
    step: Size  # how many full-size pixels each of `pixels` spans
    orientation: Orientation
    profile: colour.Profile

    def as_seen(self, pixels: Pixels, channels: int) -> Pixels:
        """Turn `pixels`, which are this image's or a resized part of them, upright and into sRGB or grey."""
        if self.orientation is not UPRIGHT:
            transpose, mirror, flip = self.orientation
            pixels = pixels.swapaxes(0, 1) if transpose else pixels
            pixels = np.ascontiguousarray(pixels[:: -1 if flip else 1, :: -1 if mirror else 1])
        return colour.to_srgb(pixels, self.profile, channels)


def read_image(data: bytes, max_megapixels: float = MAX_MEGAPIXELS) -> Image.Image:
    """The image at full size, as a person sees it: first frame, upright, 8-bit sRGB, transparency on white."""
    decoded = decode(bytes(data), None, max_megapixels)
    return Image.fromarray(decoded.as_seen(decoded.pixels, channels=3))


def decode(data: bytes, enough: Size | None, max_megapixels: float, reserve: Reserve | None = None) -> Decoded:
    """Decode the first frame, shrunk by 2, 4 or 8 as long as that leaves `enough` (upright width and height).

    Whatever the bytes are, this raises only ImageError, MemoryError, or the ConvserveError that `reserve` raises.
    """
    if header := jpeg.read_header(data):
        width, height, orientation = header.width, header.height, _orientation(header.exif)
        check_size(width, height, max_megapixels)
        shrink = _shrink(width, height, enough, orientation)
        if reserve:
            kind, held_bytes = ("JPEG", 8 * width * height) if header.progressive else ("baseline JPEG", 0)
            reserve(
                _memory_needed(width, height, shrink, enough, held_bytes), _seconds(kind, data, width * height, shrink)
            )
        if (pixels := jpeg.decode(data, header, shrink)) is not None:
            return Decoded(pixels, width, height, (shrink, shrink), orientation, header.profile)
    if not data:
        raise EmptyImageError("the image is empty (0 bytes)")
    if (format := frames.format_of(data)) is None:
        raise UnsupportedImageError(
            "this is not an image in a supported format (JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF)"
        )
    held_bytes = 0
    try:
        frame = frames.open_frame(data, format)
        held_bytes = frame.held_bytes
        check_size(frame.width, frame.height, max_megapixels)
        if reserve:
            width, height = frame.width, frame.height
            shrink = _shrink(width, height, enough, _orientation(frame.exif))
            strip_bytes = 16 * min(width * height, max(frames.STRIP_PIXELS, width * shrink))
            needed = _memory_needed(width, height, shrink, enough, held_bytes + strip_bytes)
            reserve(needed, _seconds(format, data, width * height, shrink))
        return _decode_frame(frame, enough)
    except (ConvserveError, MemoryError):  # neither is damage
        raise
    except ImportError:
        frames.require_memory(0)  # or else the library could not be mapped
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):  # a GIF far larger than it says
        raise ImageTooLargeError(
            f"the image is over the limit of {max_megapixels:g} megapixels (--max-megapixels)"
        ) from None
    except Exception as error:  # on damaged files the libraries raise a dozen unrelated types
        raise _failure(f"the {format} image", error, held_bytes) from None


def from_pillow(image: Image.Image, enough: Size | None) -> Decoded:
    """Like `decode`, for an image that is already open."""
    colour.rescale_transparent_colour(image)
    try:
        image.load()  # a PNG may keep its EXIF after the pixels
    except (OSError, RuntimeError) as error:
        raise _failure("the image", error, frames.from_pillow(image).held_bytes) from None
    return _decode_frame(frames.from_pillow(image), enough)


def check_size(width: int, height: int, max_megapixels: float) -> None:
    if width * height > max_megapixels * 1e6:
        raise ImageTooLargeError(
            f"the image is {width * height / 1e6:.4g} megapixels; the limit is {max_megapixels:g} (--max-megapixels)"
        )


def _failure(subject: str, error: Exception, held_bytes: int) -> ImageError:
    """The error for a damaged image, unless it is memory that is short, which raises MemoryError.

    Most decoders report a failed allocation just as they report damage, so the only way to tell is to try one.
    """
    cause = " ".join(str(error).split())
    if "out of memory" in cause.lower():  # another thread may have freed some since
        raise MemoryError
    frames.require_memory(held_bytes)
    return ImageError(f"{subject} is truncated or damaged: {cause}")


def _decode_frame(frame: frames.Frame, enough: Size | None) -> Decoded:
    orientation = _orientation(frame.exif)
    pixels, step = frame.decode(_shrink(frame.width, frame.height, enough, orientation))
    return Decoded(pixels, frame.width, frame.height, step, orientation, frame.profile)


def _shrink(width: int, height: int, enough: Size | None, orientation: Orientation) -> int:
    if enough is None:
        return 1
    across, down = enough[::-1] if orientation.transpose else enough
    room = min(width / across, height / down)
    return 1 if room < 2 else 2 if room < 4 else 4 if room < 8 else 8


def _memory_needed(width: int, height: int, shrink: int, enough: Size | None, held_bytes: int) -> int:
    """An upper estimate in bytes: what the decoder holds, four RGBA copies of its result, and the resizer's own."""
    resizing = resize.memory_needed(max(width, height) // shrink, int(max(enough))) if enough else 0
    row_pointers = 16 * height  # Pillow's, which outweigh the pixels of a narrow image
    return held_bytes + 16 * width * height // shrink**2 + row_pointers + resizing


def _seconds(kind: str, data: bytes, pixels: int, shrink: int) -> float:
    each_pixel, each_byte = _NANOSECONDS[kind]
    return (pixels * (each_pixel + _RESIZE_NANOSECONDS / shrink**2) + len(data) * each_byte) / 1e9


def _orientation(exif: bytes | None) -> Orientation:
    """Read the one tag only: `ImageOps.exif_transpose` writes all tags back, and fails on any bad one."""
    if not exif:
        return UPRIGHT
    try:
        tags = Image.Exif()
        tags.load(exif)
        return _EXIF_ORIENTATIONS.get(tags.get(ExifTags.Base.Orientation, 1), UPRIGHT)
    except Exception:  # viewers show an image with broken metadata as it is stored
        return UPRIGHT

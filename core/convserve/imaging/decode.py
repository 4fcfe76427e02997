"""Encoded bytes to images. The format is found from the content, never from a name or a content type."""

import functools
import io
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from convserve.errors import ConvserveError, EmptyImageError, ImageError, ImageTooLargeError, UnsupportedImageError
from convserve.imaging import colour, jpeg

Pixels = NDArray[np.uint8]
Size = tuple[float, float]  # width, height
Reserve = Callable[[int], None]  # told how many bytes a decode will need, before it starts

MAX_MEGAPIXELS = 120.0
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF")  # Pillow's other readers stay off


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

    pixels: Pixels  # [H, W, C] in grey, RGB or CMYK, at 1/shrink of full size
    width: int  # at full size, as stored
    height: int
    shrink: int = 1
    orientation: Orientation = UPRIGHT
    profile: bytes | None = None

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
    if header := jpeg.plain_header(data):
        width, height, _, progressive = header
        check_size(width, height, max_megapixels)
        shrink = _shrink(width, height, enough)
        if reserve:
            reserve(_memory_needed(width * height, shrink, progressive))
        if (pixels := jpeg.decode(data, header, shrink)) is not None:
            return Decoded(pixels, width, height, shrink)
    if not data:
        raise EmptyImageError("the image is empty (0 bytes)")
    _load_readers()
    if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own guard must not refuse what our limit allows
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, int(max_megapixels * 1e6))
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            width, height = image.size
            check_size(width, height, max_megapixels)
            drafted = 1
            if image.format in ("JPEG", "MPO"):  # only JPEG can shrink while it decodes, which is far cheaper
                drafted = _shrink(width, height, enough, _orientation(image))
                image.draft(None, (width // drafted, height // drafted))
            if reserve:
                reserve(_memory_needed(width * height, drafted, "progressive" in image.info))
            if drafted > 1:
                return from_pillow(image, None)._replace(width=width, height=height, shrink=drafted)
            return from_pillow(image, enough)
    except (ConvserveError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise ImageTooLargeError(
            f"the image is over the limit of {max_megapixels:g} megapixels (--max-megapixels)"
        ) from None
    except Exception as error:  # on damaged files Pillow's readers raise a dozen unrelated types
        raise _unreadable(data, error) from None


def from_pillow(image: Image.Image, enough: Size | None) -> Decoded:
    """Like `decode`, for an image that is already open."""
    colour.rescale_transparent_colour(image)
    image.load()  # TIFF turns itself upright here, and a PNG may keep its EXIF after the pixels
    orientation = _orientation(image)
    shrink = _shrink(*image.size, enough, orientation)
    flat = colour.flatten(image)
    pixels = np.atleast_3d(np.asarray(flat.reduce(shrink) if shrink > 1 else flat))
    profile = image.info.get("icc_profile")
    profile = profile if isinstance(profile, bytes) and image.mode != "LAB" else None
    return Decoded(pixels, *image.size, shrink, orientation, profile)


def check_size(width: int, height: int, max_megapixels: float) -> None:
    if width * height > max_megapixels * 1e6:
        raise ImageTooLargeError(
            f"the image is {width * height / 1e6:.4g} megapixels; the limit is {max_megapixels:g} (--max-megapixels)"
        )


def _shrink(width: int, height: int, enough: Size | None, orientation: Orientation = UPRIGHT) -> int:
    if enough is None:
        return 1
    across, down = enough[::-1] if orientation.transpose else enough
    room = min(width / across, height / down)
    return 1 if room < 2 else 2 if room < 4 else 4 if room < 8 else 8


def _memory_needed(pixels: int, shrink: int, progressive: bool) -> int:
    """An upper estimate in bytes: four RGBA copies of the frame, and a progressive JPEG's full-size coefficients."""
    return 16 * pixels // shrink**2 + (8 * pixels if progressive else 0)


def _orientation(image: Image.Image) -> Orientation:
    """Read the one tag only: `ImageOps.exif_transpose` writes all tags back, and fails on any bad one."""
    if "exif" not in image.info:
        return UPRIGHT
    try:
        exif = Image.Exif()
        exif.load(image.info["exif"])
        return _EXIF_ORIENTATIONS.get(exif.get(ExifTags.Base.Orientation, 1), UPRIGHT)
    except Exception:  # viewers show an image with broken metadata as it is stored
        return UPRIGHT


def _unreadable(data: bytes, error: Exception) -> ImageError:
    for name in FORMATS:
        accepts = Image.OPEN[name][1]
        if accepts and accepts(data[:16]):
            cause = "its header cannot be read" if isinstance(error, UnidentifiedImageError) else str(error).strip()
            return ImageError(f"the {name} image is truncated or damaged: {cause}")
    return UnsupportedImageError(
        "this is not an image in a supported format (JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP or TIFF)"
    )


@functools.cache
def _load_readers() -> None:
    """Put off until needed: a server that only sees plain JPEGs starts sooner and holds less memory."""
    import pillow_heif
    from PIL import AvifImagePlugin, TiffImagePlugin, WebPImagePlugin  # noqa: F401 - importing registers them

    Image.preinit()
    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

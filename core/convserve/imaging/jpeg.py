"""A short cut for the commonest upload: a JPEG whose pixels need no turning and no colour conversion.

simplejpeg and Pillow both decode with libjpeg-turbo and give the same pixels, but opening a file in Pillow costs
more than decoding a small one. Whatever is unusual in any way is left to Pillow, which also words the errors.
"""

from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

_START_OF_SCAN, _PROGRESSIVE = 0xDA, 0xC2
_EXIF, _ICC_PROFILE = 0xE1, 0xE2
_MAX_SEGMENTS = 32  # ordinary files have about ten; the limit bounds this Python loop
_COLOUR_SPACES = {"YCbCr": "RGB", "Gray": "GRAY"}


class Header(NamedTuple):
    width: int
    height: int
    colour_space: str  # to decode to
    progressive: bool


def plain_header(data: bytes) -> Header | None:
    """None if this is not a plain JPEG. Takes microseconds, whatever the bytes are."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, progressive = 2, False
    try:
        for _ in range(_MAX_SEGMENTS):
            marker = data[at + 1]
            if data[at] != 0xFF or marker in (_EXIF, _ICC_PROFILE, 0xFF):
                return None
            if marker == _START_OF_SCAN:
                height, width, stored, _ = simplejpeg.decode_jpeg_header(data)
                return Header(width, height, _COLOUR_SPACES[stored], progressive)
            progressive |= marker == _PROGRESSIVE
            at += 2 + (data[at + 2] << 8 | data[at + 3])
    except (LookupError, ValueError):
        pass
    return None


def is_tiny(data: bytes) -> bool:
    """Whether this is a JPEG that is sure to decode in well under a millisecond."""
    if len(data) > 16_384 or b"ICC_PROFILE" in data:
        return False
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(data)
    except (LookupError, ValueError):
        return False
    return bool(height * width <= 128 * 128)


def decode(data: bytes, header: Header, shrink: int) -> NDArray[np.uint8] | None:
    """uint8 [H, W, 1 or 3] at 1/`shrink` of full size, or None if libjpeg has any complaint."""
    width, height, colour_space, _ = header
    least = {"min_width": -(-width // shrink), "min_height": -(-height // shrink)} if shrink > 1 else {}
    try:
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(data, colour_space, **least)
    except ValueError:
        return None
    return pixels

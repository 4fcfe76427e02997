"""A short cut for the commonest upload: a grey or YCbCr JPEG.

simplejpeg and Pillow both decode with libjpeg-turbo and give the same pixels, but opening a file in Pillow costs
more than decoding a small one. Whatever is unusual in any way is left to Pillow, which also words the errors.
"""

import re
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

_PROGRESSIVE, _END_OF_IMAGE, _START_OF_SCAN, _QUANTISATION, _EXIF, _ICC_PROFILE = 0xC2, 0xD9, 0xDA, 0xDB, 0xE1, 0xE2
_MAX_SEGMENTS = 64  # ordinary files have about ten, and progressive ones thirty; the limit bounds the Python loops
_TINY_BYTES = 16_384
_COLOUR_SPACES = {"YCbCr": "RGB", "Gray": "GRAY"}
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # other than a restart, which is part of a scan


class Header(NamedTuple):
    width: int
    height: int
    colour_space: str  # to decode to
    progressive: bool
    exif: bytes | None
    profile: bytes | None


def read_header(data: bytes) -> Header | None:
    """None if this is not an ordinary JPEG. Takes microseconds, whatever the bytes are."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, progressive, exif = 2, False, None
    profile: list[bytes] = []
    try:
        for _ in range(_MAX_SEGMENTS):
            marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
            if data[at] != 0xFF or marker == 0xFF:
                return None
            if marker == _START_OF_SCAN:
                height, width, stored, _ = simplejpeg.decode_jpeg_header(data)
                joined = b"".join(part[2:] for part in sorted(profile)) if profile else None
                return Header(width, height, _COLOUR_SPACES[stored], progressive, exif, joined)
            if marker == _PROGRESSIVE:
                progressive = True
            elif marker == _EXIF and data.startswith(b"Exif\0\0", at + 4):
                exif = exif or data[at + 4 : end]
            elif marker == _ICC_PROFILE and data.startswith(b"ICC_PROFILE\0", at + 4):
                profile.append(data[at + 16 : end])  # its number, the count, and a piece
            at = end
    except (LookupError, ValueError):
        pass
    return None


def is_tiny(data: bytes) -> bool:
    """Whether this is a JPEG that is sure to decode in well under a millisecond."""
    if len(data) > _TINY_BYTES or b"ICC_PROFILE" in data:
        return False
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(data)
    except (LookupError, ValueError):
        return False
    return bool(height * width <= 128 * 128)


def decode_if_ready(data: bytes, shape: tuple[int, int, int]) -> NDArray[np.uint8] | None:
    """The pixels of a tiny colour JPEG that has this shape as it is, and no metadata that could turn or tint it."""
    if len(data) > _TINY_BYTES or b"Exif" in data or b"ICC_PROFILE" in data:
        return None
    try:
        height, width, stored, _ = simplejpeg.decode_jpeg_header(data)
        return simplejpeg.decode_jpeg(data, "RGB") if (height, width, 3) == shape and stored == "YCbCr" else None
    except (LookupError, ValueError):
        return None


def decode(data: bytes, header: Header, shrink: int) -> NDArray[np.uint8] | None:
    """uint8 [H, W, 1 or 3] at 1/`shrink` of full size, or None if libjpeg has any complaint."""
    least = {"min_width": -(-header.width // shrink), "min_height": -(-header.height // shrink)} if shrink > 1 else {}
    try:
        needed = _without_detail(data) if header.progressive and shrink == 8 else data
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(needed, header.colour_space, **least)
    except (LookupError, ValueError):
        return None
    return pixels


def _without_detail(data: bytes) -> bytes | bytearray:
    """A progressive file less the scans that do not change its pixels at an eighth of full size.

    There a block of 8x8 samples becomes its mean, so its other coefficients are not needed. The exception is a
    component that is subsampled both ways, of which a block becomes 2x2 pixels.
    """
    kept, at, means_only = bytearray(data[:2]), 2, set()
    for _ in range(_MAX_SEGMENTS):
        marker = data[at + 1]
        if marker == _END_OF_IMAGE:
            return kept + data[at : at + 2]
        body_end = at + 2 + (data[at + 2] << 8 | data[at + 3])
        if not (following := _MARKER.search(data, body_end)):
            break
        body, start = data[at + 4 : body_end], len(kept)
        if marker != _START_OF_SCAN or body[-3] == 0 or body[1] not in means_only:
            kept += memoryview(data)[at : following.start()]
        if marker == _PROGRESSIVE:
            sampling = {body[first]: divmod(body[first + 1], 16) for first in range(6, len(body), 3)}
            most_across, most_down = map(max, zip(*sampling.values(), strict=True))
            means_only = {
                name for name, (across, down) in sampling.items() if across == most_across or down == most_down
            }
        elif marker == _QUANTISATION and body[0] < 16:
            # libjpeg blurs an image that lacks scans, unless a step is zero. This one's coefficient is not used.
            kept[start + 8] = 0
        elif marker == _QUANTISATION:
            kept[start + 11 : start + 13] = b"\0\0"  # the same, in a table of 16 bits
        at = following.start()
    return data

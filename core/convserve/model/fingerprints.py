"""Which images a model was trained on, as Bloom filters that its card carries.

An image has two fingerprints. That of its file survives another decoder and another resize rule; that of its pixels
survives edited metadata and lossless conversion. A filter answers whether it holds a fingerprint, and nothing of an
image can be rebuilt from it. It never misses an image. By chance it claims about one other in two million, and more
once it is at its largest size, which leaves those images out of a score without biasing it.
"""

import base64
import hashlib
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

BYTES_EACH = 4
FEWEST_BYTES, MOST_BYTES = 1024, 2_000_000
_HASHES = 12


def of_file(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def of_pixels(pixels: NDArray[np.uint8]) -> bytes:
    """Of an image as the model gets it."""
    return hashlib.sha256(pixels.tobytes()).digest()


def pack(fingerprints: Collection[bytes]) -> str:
    """A filter that holds these, as base64. Only the first 10 bytes of each count."""
    bits = np.zeros(8 * min(max(BYTES_EACH * len(fingerprints), FEWEST_BYTES), MOST_BYTES), bool)
    for fingerprint in fingerprints:
        bits[_places(fingerprint, len(bits))] = True
    return base64.b64encode(np.packbits(bits, bitorder="little").tobytes()).decode()


class Fingerprints:
    """The union of packed filters."""

    def __init__(self, packed: Sequence[str]) -> None:
        self._filters = [base64.b64decode(text) for text in packed]

    def __contains__(self, fingerprint: bytes) -> bool:
        return any(
            all(bits[place >> 3] >> (place & 7) & 1 for place in _places(fingerprint, 8 * len(bits)))
            for bits in self._filters
        )


def _places(fingerprint: bytes, bits: int) -> list[int]:
    """Model files store the result of this, so it can never change."""
    stream = hashlib.shake_128(fingerprint[:10]).digest(4 * _HASHES)
    return [place % bits for place in np.frombuffer(stream, "<u4").tolist()]

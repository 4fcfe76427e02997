"""As much of HTTP/2 and of gRPC's framing as it takes to count what passes, and to end a call."""

import contextlib
import struct
import zlib
from collections.abc import Callable, Iterator
from typing import Any

# RFC 9113.
PREFACE_BYTES = 24
_FRAME_HEAD = struct.Struct(">BHBBI")  # the length in two parts, the type, the flags and the stream
DATA, HEADERS, RST_STREAM, _CONTINUATION = 0, 1, 3, 9
END_STREAM, END_HEADERS, _PADDED = 1, 4, 8
NO_ERROR, CANCEL = 0, 8
_PREFIX_BYTES = 5  # of a gRPC message: whether it is compressed, and its length
_GZIP_OR_ZLIB, _INFLATE_STEP = 47, 1 << 20


class Frames:
    """One direction of a connection, cut into whole frames, between which others can be put."""

    def __init__(self, preface_bytes: int = 0) -> None:
        self.buffer, self.preface_bytes = bytearray(), preface_bytes
        self._whole, self._in_headers = 0, False
        self.inserted = b""

    def read(self, data: bytes) -> Iterator[tuple[int, int, int, bytearray]]:
        """The type, flags, stream and payload of each frame that `data` completes."""
        buffer = self.buffer
        buffer += data
        if len(buffer) >= self.preface_bytes > 0:
            self._whole, self.preface_bytes = self.preface_bytes, 0
        while not self.preface_bytes and len(buffer) >= (start := self._whole + _FRAME_HEAD.size):
            high, low, kind, flags, stream = _FRAME_HEAD.unpack_from(buffer, self._whole)
            if len(buffer) < (end := start + (high << 16 | low)):
                return
            self._whole = end
            self._in_headers = kind in (HEADERS, _CONTINUATION) and not flags & END_HEADERS
            if kind == DATA and flags & _PADDED and end > start:
                start, end = start + 1, end - buffer[start]
            yield kind, flags, stream & 0x7FFFFFFF, buffer[start:end]

    def insert(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        self.inserted += _FRAME_HEAD.pack(0, len(payload), kind, flags, stream) + payload

    def take(self) -> bytes:
        """What can be passed on now."""
        whole = bytes(self.buffer[: self._whole])
        del self.buffer[: self._whole]
        self._whole = 0
        if not self._in_headers:
            whole, self.inserted = whole + self.inserted, b""
        return whole


class Messages:
    """One direction of a call: where its messages begin and end."""

    prefix = b""
    length = left = 0  # of the message under way
    count = 0  # of whole ones
    _inflater: Any = None

    def read(self, payload: bytearray, on_inflated: Callable[[int], None] | None = None) -> None:
        """A compressed message is inflated only to be measured, in steps that `on_inflated` is told of."""
        at = 0
        while at < len(payload):
            if not self.left:
                part = payload[at : at + _PREFIX_BYTES - len(self.prefix)]
                self.prefix, at = self.prefix + part, at + len(part)
                if len(self.prefix) < _PREFIX_BYTES:
                    return
                self.length = self.left = int.from_bytes(self.prefix[1:], "big")
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB) if self.prefix[0] else None
                self.prefix = b""
            step = min(self.left, len(payload) - at)
            if on_inflated and self._inflater:
                self._measure(payload[at : at + step], on_inflated)
            self.left, at = self.left - step, at + step
            if not self.left:
                self.length, self.count, self._inflater = 0, self.count + 1, None

    def _measure(self, data: bytearray, on_inflated: Callable[[int], None]) -> None:
        with contextlib.suppress(zlib.error):  # grpcio will refuse it
            while not self._inflater.eof and (size := len(self._inflater.decompress(data, _INFLATE_STEP))):
                on_inflated(size)
                data = self._inflater.unconsumed_tail


def literal_headers(fields: dict[str, str]) -> bytes:
    """HPACK's literals without indexing (RFC 7541, 6.2.2), which leave both ends' tables as they are."""

    def literal(text: str) -> bytes:
        data = text.encode()[:126]  # a longer one would need more than a byte for its length
        return bytes([len(data)]) + data

    return b"".join(b"\0" + literal(name) + literal(value) for name, value in fields.items())

"""Answers, and the one shape that errors have."""

import asyncio
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import orjson
from starlette.responses import Response
from starlette.types import Send

from convserve.errors import ConvserveError
from convserve_service.errors import HEADERS, describe, status_of

Headers = Sequence[tuple[bytes, bytes]]

JSON = ((b"content-type", b"application/json"),)
CHUNK_BYTES = 1 << 19
_SOCKET_BYTES = 1 << 16  # what a connection may buffer before a `send` waits for the client

to_json = functools.partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)


async def send_body(send: Send, body: bytes, headers: Headers = JSON) -> None:
    """A 200, without the cost of building a Response."""
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    if len(body) > _SOCKET_BYTES:
        await _send_rest(send, (body[start : start + CHUNK_BYTES] for start in range(0, len(body), CHUNK_BYTES)))
    else:
        await send({"type": "http.response.body", "body": body})


async def send_pieces(send: Send, pieces: Iterable[bytes], headers: Headers = JSON) -> None:
    """A 200 whose body is made only as fast as the client reads it, once it outgrows one chunk."""
    chunks = _chunks(pieces)
    if len(first := next(chunks)) < CHUNK_BYTES:
        return await send_body(send, first, headers)
    await send({"type": "http.response.start", "status": 200, "headers": [*headers]})
    await _send_rest(send, itertools.chain([first], chunks))


def error_response(error: ConvserveError) -> Response:
    status = status_of(error)
    return Response(orjson.dumps(describe(error)), status, HEADERS.get(status), "application/json")


async def _send_rest(send: Send, chunks: Iterable[bytes]) -> None:
    """Each `send` waits until the one before has been read. So the last is empty, and the caller's lease lasts."""
    for chunk in chunks:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await asyncio.sleep(0)  # a quick reader never makes `send` wait, and the other requests need their turn
    await send({"type": "http.response.body", "body": b""})


def _chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Only the last is shorter than CHUNK_BYTES."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)

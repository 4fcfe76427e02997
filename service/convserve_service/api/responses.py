"""Answers, and the one shape that errors have."""

from collections.abc import Awaitable

import orjson
from starlette.responses import Response
from starlette.types import Send

from convserve.errors import ConvserveError
from convserve_service.errors import HEADERS, describe, status_of


async def send_body(send: Send, body: bytes, headers: list[tuple[bytes, bytes]]) -> None:
    """A 200, without the cost of building a Response."""
    headers.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def send_json(send: Send, content: object) -> Awaitable[None]:
    return send_body(send, orjson.dumps(content), [(b"content-type", b"application/json")])


def error_response(error: ConvserveError) -> Response:
    status = status_of(error)
    return Response(orjson.dumps(describe(error)), status, HEADERS.get(status), "application/json")

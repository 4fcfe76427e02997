"""JSON answers. Every error, from any route, has the same shape."""

import orjson
from starlette.responses import Response
from starlette.types import Send

from convserve.errors import ConvserveError
from convserve_service.errors import HEADERS, STATUSES, describe


async def send_json(send: Send, content: object) -> None:
    """A 200, without the cost of building a Response."""
    body = orjson.dumps(content)
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def error_response(error: ConvserveError) -> Response:
    status = STATUSES.get(error.code, 500)
    return Response(orjson.dumps(describe(error)), status, HEADERS.get(status), "application/json")

"""Reading a request's body, within the limit on its size and the memory budget."""

import io

from starlette.types import Receive

from convserve_service.errors import RequestError
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.settings import Settings

SMALL_BODY = 16_384  # not worth counting against the budget: each connection may buffer more than this anyway


def check_length(length: int, settings: Settings) -> None:
    if length > settings.max_body_mb * 1e6:
        raise RequestError(
            "body_too_large",
            f"the request is at least {length / 1e6:.4g} MB; the limit is {settings.max_body_mb:g} (--max-body-mb)",
        )


async def read_body(receive: Receive, settings: Settings, lease: Lease) -> bytes:
    """The whole body, within the limit on its size. `lease` grows as it arrives."""
    whole = io.BytesIO()  # grows in place; a list of pieces and their join would hold twice what the lease counts
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise RequestError("client_gone", "the connection closed before the whole body had come")
        piece: bytes = message.get("body", b"")
        length, more = whole.tell() + len(piece), message.get("more_body", False)
        check_length(length, settings)
        if length > SMALL_BODY:
            lease.grow_to(length)
        if not more and length == len(piece):
            return bytes(piece)
        whole.write(piece)
        if not more:
            return whole.getvalue()

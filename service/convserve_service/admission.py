"""The one way in for any request with images: limits, memory budget, queue, and dropping work that nobody awaits."""

import asyncio

from starlette.types import Receive, Scope

from convserve_service.budget import Lease
from convserve_service.errors import RequestError
from convserve_service.lane import Outcome, View
from convserve_service.service import Service
from convserve_service.store import Model
from convserve_service.uploads import SMALL_BODY, check_length, extract_images, read_body
from convserve_service.waiting import Ticket


async def admit(
    service: Service,
    model: Model,
    scope: Scope,
    receive: Receive,
    top_k: int,
    many: bool = False,
    view: View | None = None,
) -> list[Outcome]:
    """Read the request's images and give each one's outcome: its ranking, or what `view` makes of its pixels."""
    settings, batcher = service.settings, service.batcher
    headers = dict(scope["headers"])
    # Whatever can be refused from the headers alone is refused before the body is read.
    length = int(headers.get(b"content-length", 0))
    if length > SMALL_BODY:
        check_length(length, settings)
        batcher.queue.check_room()
        service.uploads.check_room(length)

    with Lease(service.uploads) as lease:
        content_type = headers.get(b"content-type", b"")
        entries = extract_images(await read_body(receive, settings, lease), content_type, settings.max_images)
        if len(entries) > 1 and not many:
            raise RequestError("bad_request", f"the request has {len(entries)} images; only /predict/batch takes many")
        images = [entry for entry in entries if isinstance(entry, bytes)]
        outcomes: list[Outcome] = []
        if images and view:
            async with service.turns.take():
                outcomes = await _unless_client_leaves(service, batcher.submit(model, images, top_k, view), receive)
        elif images:
            ticket = batcher.submit(model, images, top_k)
            # For tiny work, watching for the client to leave would cost more than it could save.
            outcomes = await (ticket.answer if ticket.tiny else _unless_client_leaves(service, ticket, receive))
    if len(images) == len(entries):
        return outcomes
    remaining = iter(outcomes)
    return [next(remaining) if isinstance(entry, bytes) else entry for entry in entries]


async def _unless_client_leaves(service: Service, ticket: Ticket, receive: Receive) -> list[Outcome]:
    left = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect
    left.add_done_callback(lambda _: ticket.fail(RequestError("client_gone", "the client left")))
    try:
        return await ticket.answer
    finally:
        left.cancel()
        service.batcher.queue.remove(ticket)

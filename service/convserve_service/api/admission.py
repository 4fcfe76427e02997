"""The one way in for any request with images: limits, memory budget, queue, and dropping work that nobody awaits."""

import asyncio
from collections.abc import Sequence

from starlette.types import Receive, Scope

from convserve_service.api.uploads import SMALL_BODY, check_length, extract_images, read_body
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.lane import Input, Outcome, View
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service


async def admit(
    service: Service,
    model: ServedModel,
    scope: Scope,
    receive: Receive,
    top_k: int,
    many: bool = False,
    view: View | None = None,
) -> list[Outcome]:
    """Read the request's images and give each one's outcome: its ranking, or what `view` makes of its pixels."""
    settings, headers = service.settings, dict(scope["headers"])
    with make_room(service, model, int(headers.get(b"content-length", 0))) as lease:
        content_type = headers.get(b"content-type", b"")
        entries = extract_images(await read_body(receive, settings, lease), content_type, settings.max_images)
        if len(entries) > 1 and not many:
            raise RequestError("bad_request", f"the request has {len(entries)} images; only /predict/batch takes many")
        images = [entry for entry in entries if isinstance(entry, bytes)]
        outcomes: list[Outcome] = []
        if images and view:
            async with service.explain_slot.take():
                outcomes = await classify(service, model, images, top_k, receive, view)
        elif images:
            outcomes = await classify(service, model, images, top_k, receive)
    if len(images) == len(entries):
        return outcomes
    remaining = iter(outcomes)
    return [next(remaining) if isinstance(entry, bytes) else entry for entry in entries]


def make_room(service: Service, model: ServedModel, length: int) -> Lease:
    """A lease for a body of `length` bytes. Whatever can be refused before the body is read is refused here."""
    if length > SMALL_BODY:
        check_length(length, service.settings)
        model.queue.check_room()
        service.uploads.check_room(length)
    return Lease(service.uploads)


async def classify(
    service: Service,
    model: ServedModel,
    images: Sequence[Input],
    top_k: int,
    receive: Receive | None = None,
    view: View | None = None,
) -> list[Outcome]:
    """Each image's outcome. The work is dropped if this is cancelled, or if `receive` says that the client left."""
    job = service.batcher.submit(model, images, top_k, view)
    left = None
    if receive and not job.tiny:  # for tiny work, watching would cost more than it could save
        left = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect

        def drop(_: object) -> None:
            if not (view and job.taken):  # a view under way keeps its turn, or the next would block a second lane
                job.fail(RequestError("client_gone", "the client left"))

        left.add_done_callback(drop)
    try:
        return await job.answer
    finally:
        if left:
            left.cancel()
        if job.left:
            model.queue.remove(job)

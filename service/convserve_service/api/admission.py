"""The one way in for any request with images: limits, memory budget, queue, and dropping work that nobody awaits."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from starlette.types import Receive, Scope

from convserve.imaging.decode import Pixels
from convserve.runtime.outputs import Want
from convserve_service.api.images import extract_image
from convserve_service.api.uploads import SMALL_BODY, check_length, read_body
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.lane import Input, Outcome
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service

T = TypeVar("T")


async def explain_upload(
    service: Service, model: ServedModel, scope: Scope, receive: Receive, view: Callable[[Pixels], T]
) -> T:
    """What `view` makes of the pixels of the request's one image."""
    headers = dict(scope["headers"])
    with make_room(service, model, int(headers.get(b"content-length", 0))) as lease:
        image = extract_image(await read_body(receive, service.settings, lease), headers, service.settings)
        service.batcher.check_room(model)  # a model that turns predictions away has no time for views
        left = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect
        try:
            return await service.explainer.run_on_image(model, image, view, left)
        finally:
            left.cancel()


def make_room(service: Service, model: ServedModel, length: int) -> Lease:
    """A lease for a body of `length` bytes. Whatever can be refused before the body is read is refused here."""
    if length > SMALL_BODY:
        check_length(length, service.settings)
        service.batcher.check_room(model)
        service.uploads.check_room(length)
    return Lease(service.uploads)


async def classify(
    service: Service,
    model: ServedModel,
    images: Sequence[Input],
    top_k: int,
    receive: Receive | None = None,
    want: Want = Want.ANSWER,
) -> list[Outcome]:
    """Each image's outcome. The work is dropped if this is cancelled, or if `receive` says that the client left."""
    job = service.batcher.submit(model, images, top_k, want)
    left = None
    if receive and not job.tiny:  # for tiny work, watching would cost more than it could save
        left = asyncio.ensure_future(receive())
        left.add_done_callback(lambda _: job.fail(RequestError("client_gone", "the client left")))
    try:
        return await job.answer
    except BaseException as error:
        service.batcher.withdraw(model, job, gave_up=isinstance(error, asyncio.CancelledError | RequestError))
        raise
    finally:
        if left:
            left.cancel()

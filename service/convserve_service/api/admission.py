"""The one way in for any request with images: limits, memory budget, queue, and dropping work that nobody awaits."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from starlette.types import Receive, Scope

from convserve.errors import ConvserveError
from convserve.imaging.decode import Pixels
from convserve.runtime.classifier import Prediction
from convserve_service.api.uploads import SMALL_BODY, check_length, extract_images, read_body
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.lane import Input, Outcome
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service

T = TypeVar("T")


async def classify_upload(
    service: Service, model: ServedModel, scope: Scope, receive: Receive, top_k: int
) -> list[Prediction]:
    """The likeliest classes of the request's one image."""
    headers = dict(scope["headers"])
    with make_room(service, model, int(headers.get(b"content-length", 0))) as lease:
        image = _only(extract_images(await read_body(receive, service.settings, lease), headers, service.settings))
        (outcome,) = await classify(service, model, [image], top_k, receive)
    if isinstance(outcome, ConvserveError):
        raise outcome
    return outcome.ranking[:top_k]


async def classify_uploads(
    service: Service, model: ServedModel, scope: Scope, receive: Receive, top_k: int
) -> list[Outcome]:
    """The outcome of each of the request's images."""
    headers = dict(scope["headers"])
    with make_room(service, model, int(headers.get(b"content-length", 0))) as lease:
        entries = extract_images(await read_body(receive, service.settings, lease), headers, service.settings)
        images = [entry for entry in entries if isinstance(entry, bytes)]
        outcomes = iter(await classify(service, model, images, top_k, receive) if images else ())
    return [next(outcomes) if isinstance(entry, bytes) else entry for entry in entries]


async def explain_upload(
    service: Service, model: ServedModel, scope: Scope, receive: Receive, view: Callable[[Pixels], T]
) -> T:
    """What `view` makes of the pixels of the request's one image."""
    headers = dict(scope["headers"])
    with make_room(service, model, int(headers.get(b"content-length", 0))) as lease:
        image = _only(extract_images(await read_body(receive, service.settings, lease), headers, service.settings))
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
    service: Service, model: ServedModel, images: Sequence[Input], top_k: int, receive: Receive | None = None
) -> list[Outcome]:
    """Each image's outcome. The work is dropped if this is cancelled, or if `receive` says that the client left."""
    job = service.batcher.submit(model, images, top_k)
    left = None
    if receive and not job.tiny:  # for tiny work, watching would cost more than it could save
        left = asyncio.ensure_future(receive())
        left.add_done_callback(lambda _: job.fail(RequestError("client_gone", "the client left")))
    try:
        return await job.answer
    except BaseException:
        service.batcher.withdraw(model, job)
        raise
    finally:
        if left:
            left.cancel()


def _only(entries: list[bytes | RequestError]) -> bytes:
    if len(entries) > 1:
        raise RequestError("bad_request", f"the request has {len(entries)} images; only /predict/batch takes many")
    if isinstance(entries[0], RequestError):
        raise entries[0]
    return entries[0]

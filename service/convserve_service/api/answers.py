"""From a request to its images' answers, and the memory that those take until they are sent."""

from collections.abc import Sequence
from typing import Any

from starlette.types import Receive, Scope

from convserve.errors import ConvserveError
from convserve.runtime.answer import Answer, Prediction
from convserve.runtime.outputs import Want
from convserve_service.api.admission import classify, make_room
from convserve_service.api.images import extract_image, extract_images
from convserve_service.api.options import Options
from convserve_service.api.records import decision_of, record_answers, record_model
from convserve_service.api.responses import CHUNK_BYTES
from convserve_service.api.uploads import SMALL_BODY, read_body
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.lane import Input, Outcome
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service

# A ranked class takes a hundred times the memory of its probability. So a lane ranks no more than this, and longer
# rankings are made for one image at a time, as the answer is written.
RANKED_IN_LANE = 20
PREDICTION_BYTES = 400  # the object, and its JSON

HeaderMap = dict[bytes, bytes]


def admit(service: Service, model: ServedModel, scope: Scope) -> tuple[HeaderMap, Lease]:
    """The request's headers, and its lease, which the caller holds until the answer is sent."""
    headers = dict(scope["headers"])
    if service.access_log.log_all:
        record_model(model)
    return headers, make_room(service, model, int(headers.get(b"content-length", 0)))


async def answer_upload(
    service: Service,
    model: ServedModel,
    headers: HeaderMap,
    receive: Receive,
    lease: Lease,
    top_k: int,
    min_confidence: float | None = None,
    want: Want = Want.ANSWER,
) -> Answer:
    """For the request's one image."""
    image = extract_image(await read_body(receive, service.settings, lease), headers, service.settings)
    if top_k > RANKED_IN_LANE:
        (outcome,) = await answer_images(service, model, [image], lease, top_k, want, receive)
    else:  # too small to count
        (outcome,) = await classify(service, model, [image], top_k, receive, want)
    if isinstance(outcome, ConvserveError):
        raise outcome
    if service.keeps_records and want is Want.ANSWER:
        record_answers(service, model, [image], [outcome], min_confidence)
    return outcome


async def answer_uploads(
    service: Service,
    model: ServedModel,
    headers: HeaderMap,
    receive: Receive,
    lease: Lease,
    top_k: int,
    min_confidence: float | None = None,
    want: Want = Want.ANSWER,
) -> list[Outcome]:
    """The outcome of each of the request's images."""
    entries = extract_images(await read_body(receive, service.settings, lease), headers, service.settings)
    images = [entry for entry in entries if isinstance(entry, bytes)]
    answered = iter(await answer_images(service, model, images, lease, top_k, want, receive) if images else ())
    outcomes = [next(answered) if isinstance(entry, bytes) else entry for entry in entries]
    if service.keeps_records and want is Want.ANSWER:
        record_answers(service, model, entries, outcomes, min_confidence)
    return outcomes


async def answer_images(
    service: Service,
    model: ServedModel,
    images: Sequence[Input],
    lease: Lease,
    top_k: int,
    want: Want,
    receive: Receive | None,
    whole_bytes: int | None = None,
) -> list[Outcome]:
    """Adds the answers to `lease` before any work is done for them.

    `whole_bytes` is what the written answer takes, if it cannot be sent in chunks.
    """
    classes = len(model.classifier.card.labels)
    floats = classes + (model.classifier.need_embedding() if Want.EMBEDDING in want else 0)
    kept = len(images) * (4 * floats + PREDICTION_BYTES * min(top_k, classes, RANKED_IN_LANE))
    ranking = PREDICTION_BYTES * min(top_k, classes)
    written = min(2 * CHUNK_BYTES, len(images) * ranking + 3 * kept) if whole_bytes is None else whole_bytes
    size = kept + ranking + written
    if len(images) > 1 and size > (limit_mb := service.settings.upload_budget_mb) * 1e6:
        raise RequestError(
            "answer_too_large",
            f"the answer would take {size / 1e6:.4g} MB; the limit is {limit_mb:g} (--upload-budget-mb). "
            "Send fewer images at once, or ask for fewer classes (top_k, or classification in v2)",
        )
    if size > SMALL_BODY:
        lease.grow_to(size + sum(len(image) if isinstance(image, bytes) else image.nbytes for image in images))
    return await classify(service, model, images, min(top_k, RANKED_IN_LANE), receive, want)


def ranking_of(model: ServedModel, answer: Answer, top_k: int) -> list[Prediction]:
    if top_k <= RANKED_IN_LANE:
        return answer[:top_k]  # a batch is ranked as far as any of its requests asks
    return model.classifier.rank(answer.probabilities[None], top_k)[0]


def describe_answer(model: ServedModel, answer: Answer, options: Options, fields: dict[str, Any]) -> dict[str, Any]:
    """`fields`, with `predictions`, and with `decision` and `labels` where there are such."""
    top_k, _, cut, _ = options
    # Nearly every answer can go out as it is, and with a light model every call counts.
    fields["predictions"] = answer if len(answer) == top_k else ranking_of(model, answer, top_k)
    if decision := answer.decision if cut is None else decision_of(model, answer, cut):
        fields["decision"] = decision
    if answer.labels is not None:
        fields["labels"] = answer.labels
    return fields

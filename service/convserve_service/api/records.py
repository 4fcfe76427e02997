"""What is kept of a request's answers: their fields in its log line, and its images in the capture folder."""

from collections.abc import Sequence

from convserve.runtime.answer import Answer
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.lane import Input, Outcome
from convserve_service.service import Service
from convserve_service.telemetry.access_log import current_request


def record_model(model: ServedModel) -> None:
    """Only for a service that logs every request."""
    current_request.get().fields.update(model=model.name, version=model.version)


def record_answers(
    service: Service,
    model: ServedModel,
    images: Sequence[Input | RequestError],
    outcomes: Sequence[Outcome],
    min_confidence: float | None,
) -> None:
    """Only for a service that `keeps_records`."""
    request, rows = current_request.get(), list[tuple[object, object, object]]()
    for image, outcome in zip(images, outcomes, strict=True):
        if isinstance(outcome, Answer) and not isinstance(image, RequestError):
            decision = decision_of(model, outcome, min_confidence)
            if service.capture:
                service.capture.offer(model, image, outcome, decision, request.id)
            rows.append((outcome[0].label, outcome[0].probability, decision))
        else:
            rows.append((None, None, None))
    if service.access_log.log_all:
        values = rows[0] if len(rows) == 1 else tuple(zip(*rows, strict=True))
        request.fields.update(zip(("label", "probability", "decision"), values, strict=False))  # a batch may be empty


def decision_of(model: ServedModel, answer: Answer, min_confidence: float | None) -> str | None:
    return (answer if min_confidence is None else model.classifier.decide(answer, min_confidence)).decision

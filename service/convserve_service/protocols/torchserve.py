"""TorchServe's inference API, as its `image_classifier` handler answers."""

from urllib.parse import quote

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from convserve.errors import ConvserveError
from convserve_service.api.answers import admit, answer_upload, ranking_of
from convserve_service.api.options import Options, parse_query
from convserve_service.api.records import decision_of
from convserve_service.api.responses import JSON, send_body
from convserve_service.errors import HEADERS, status_of
from convserve_service.service import Service

OPTIONS = ("top_k", "min_confidence", "version")
INVOCATION_OPTIONS = (*OPTIONS, "model_name")
MAX_LABELS_HEADER = 3000  # nginx takes 4 kB of an answer's headers, and turns more into a 502
_EXCEPTIONS = {
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}


async def predictions(
    service: Service, scope: Scope, receive: Receive, send: Send, name: str, version: str | None = None
) -> None:
    options = parse_query(scope["query_string"], OPTIONS)
    await _predict(service, scope, receive, send, name, version or options.version, options)


async def invocations(service: Service, scope: Scope, receive: Receive, send: Send) -> None:
    """The route that SageMaker calls."""
    options = parse_query(scope["query_string"], INVOCATION_OPTIONS)
    await _predict(service, scope, receive, send, options.model_name, options.version, options)


async def _predict(
    service: Service,
    scope: Scope,
    receive: Receive,
    send: Send,
    name: str | None,
    version: str | None,
    options: Options,
) -> None:
    """Clients read every key of the body as a label, so the decision and the labels go into headers."""
    model = service.store.get(name, version)
    headers, lease = admit(service, model, scope)
    with lease:
        answer = await answer_upload(service, model, headers, receive, lease, options.top_k, options.min_confidence)
        body: dict[str, float] = {}
        for found in ranking_of(model, answer, options.top_k):  # ImageNet has two classes called crane
            body[f"{found.label} ({found.index})" if found.label in body else found.label] = found.probability
        about = [*JSON]
        if decision := decision_of(model, answer, options.min_confidence):
            about.append((b"x-decision", decision.encode()))
        if answer.labels is not None:
            labels = ",".join(quote(label, safe="") for label in answer.labels)
            about.append((b"x-labels", _within_limit(labels).encode()))
        await send_body(send, orjson.dumps(body), about)


def _within_limit(labels: str) -> str:
    """The likeliest that fit, and then `*`, which no quoted label can be."""
    return labels if len(labels) <= MAX_LABELS_HEADER else labels[: labels.rfind(",", 0, MAX_LABELS_HEADER) + 1] + "*"


def error_response(error: ConvserveError) -> Response:
    status = status_of(error)
    body = {"code": status, "type": _EXCEPTIONS.get(status, "BadRequestException"), "message": str(error)}
    return Response(orjson.dumps(body), status, HEADERS.get(status), "application/json")

"""TorchServe's inference API, as its `image_classifier` handler answers."""

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from convserve.errors import ConvserveError
from convserve_service.api.admission import classify_upload
from convserve_service.api.responses import send_json
from convserve_service.errors import HEADERS, status_of
from convserve_service.service import Service

TOP_K = 5
_EXCEPTIONS = {
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    500: "InternalServerException",
    503: "ServiceUnavailableException",
}


async def predictions(
    service: Service, scope: Scope, receive: Receive, send: Send, name: str, version: str | None = None
) -> None:
    ranking = await classify_upload(service, service.store.get(name, version), scope, receive, TOP_K)
    answer: dict[str, float] = {}
    for found in ranking:  # ImageNet has two classes called crane
        answer[f"{found.label} ({found.index})" if found.label in answer else found.label] = found.probability
    await send_json(send, answer)


def error_response(error: ConvserveError) -> Response:
    status = status_of(error)
    body = {"code": status, "type": _EXCEPTIONS.get(status, "BadRequestException"), "message": str(error)}
    return Response(orjson.dumps(body), status, HEADERS.get(status), "application/json")

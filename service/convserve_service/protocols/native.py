"""convserve's own prediction routes."""

import functools
import re
from urllib.parse import parse_qs

from starlette.types import Receive, Scope, Send

from convserve.errors import ConvserveError
from convserve_service.api.admission import classify_upload, classify_uploads
from convserve_service.api.responses import send_json
from convserve_service.api.schemas import DEFAULT_TOP_K
from convserve_service.errors import RequestError, describe
from convserve_service.service import Service


async def predict(service: Service, scope: Scope, receive: Receive, send: Send, name: str | None = None) -> None:
    top_k, version = _options(scope["query_string"])
    model = service.store.get(name, version)
    ranking = await classify_upload(service, model, scope, receive, top_k)
    await send_json(send, {"model": model.name, "version": model.version, "predictions": ranking})


async def predict_batch(service: Service, scope: Scope, receive: Receive, send: Send, name: str | None = None) -> None:
    top_k, version = _options(scope["query_string"])
    model = service.store.get(name, version)
    outcomes = await classify_uploads(service, model, scope, receive, top_k)
    results = [
        describe(item) if isinstance(item, ConvserveError) else {"predictions": item.ranking[:top_k]}
        for item in outcomes
    ]
    await send_json(send, {"model": model.name, "version": model.version, "results": results})


@functools.lru_cache(maxsize=16)
def _options(query: bytes) -> tuple[int, str | None]:
    given = {name: values[-1] for name, values in parse_qs(query.decode("latin-1"), keep_blank_values=True).items()}
    top_k = given.get("top_k", str(DEFAULT_TOP_K))
    if not re.fullmatch(r"0*[1-9][0-9]{0,99}", top_k[:200]):
        raise RequestError("bad_request", f"top_k is {top_k[:20]!r}; it must be a whole number, 1 or more")
    return int(top_k), given.get("version")

"""The prediction routes, as plain ASGI.

For a light model, FastAPI's routing and dependency solving would cost more than decoding and inference together.
So these requests are answered ahead of the router. `schemas.py` describes them for the OpenAPI document.
"""

import functools
import re
from urllib.parse import parse_qs

from starlette.types import ASGIApp, Receive, Scope, Send

from convserve.errors import ConvserveError
from convserve_service.admission import admit
from convserve_service.errors import RequestError, describe
from convserve_service.responses import error_response, send_json
from convserve_service.service import Service

DEFAULT_TOP_K = 5
ROUTE_KEY = "convserve.route"  # where a request's route template is left in its scope, for the metrics
_PATH = re.compile(r"(?:/models/([^/]+))?/predict(/batch)?/?")
# (names a model, takes many images) -> template
TEMPLATES = {
    (False, False): "/predict",
    (False, True): "/predict/batch",
    (True, False): "/models/{name}/predict",
    (True, True): "/models/{name}/predict/batch",
}


class PredictionRoutes:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = scope["type"] == "http" and _PATH.fullmatch(route_path(scope))
        if not match:
            return await self._app(scope, receive, send)
        name, many = match[1], bool(match[2])
        scope[ROUTE_KEY] = TEMPLATES[name is not None, many]
        try:
            if scope["method"] != "POST":
                raise RequestError("method_not_allowed", f"{scope['method']} is not allowed here; POST an image")
            model = self._service.store.get(name)
            outcomes = await admit(self._service, model, scope, receive, _top_k(scope["query_string"]), many)
        except ConvserveError as error:
            response = error_response(error)
            if error.code == "method_not_allowed":
                response.headers["Allow"] = "POST"
            return await response(scope, receive, send)
        if many:
            results = [
                describe(item) if isinstance(item, ConvserveError) else {"predictions": item} for item in outcomes
            ]
            await send_json(send, {"model": model.name, "version": model.version, "results": results})
        elif isinstance(outcome := outcomes[0], ConvserveError):
            await error_response(outcome)(scope, receive, send)
        else:
            await send_json(send, {"model": model.name, "version": model.version, "predictions": outcome})


def route_path(scope: Scope) -> str:
    """The request's path within this application, which may be mounted inside another."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


@functools.lru_cache(maxsize=16)
def _top_k(query: bytes) -> int:
    text = parse_qs(query.decode("latin-1"), keep_blank_values=True).get("top_k", [str(DEFAULT_TOP_K)])[-1]
    if not re.fullmatch(r"0*[1-9][0-9]{0,99}", text):
        raise RequestError("bad_request", f"top_k is {text[:20]!r}; it must be a whole number, 1 or more")
    return int(text)

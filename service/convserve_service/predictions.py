"""The prediction routes, as plain ASGI.

For a light model, FastAPI's routing and dependency solving would cost more than decoding and inference together.
So these requests are answered ahead of the router. `schemas.py` describes them for the OpenAPI document.
"""

import asyncio
import functools
import re
from urllib.parse import parse_qs

from starlette.types import ASGIApp, Receive, Scope, Send

from convserve.errors import ConvserveError
from convserve_service.budget import Lease
from convserve_service.errors import RequestError, describe
from convserve_service.lane import Outcome
from convserve_service.responses import error_response, send_json
from convserve_service.service import Service
from convserve_service.store import Model
from convserve_service.uploads import SMALL_BODY, check_length, extract_images, read_body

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
            outcomes = await self._classify(model, many, scope, receive)
        except ConvserveError as error:
            response = error_response(error)
            if error.code == "method_not_allowed":
                response.headers["Allow"] = "POST"
            return await response(scope, receive, send)
        if many:
            results = [{"predictions": item} if isinstance(item, list) else describe(item) for item in outcomes]
            await send_json(send, {"model": model.name, "version": model.version, "results": results})
        elif isinstance(outcome := outcomes[0], list):
            await send_json(send, {"model": model.name, "version": model.version, "predictions": outcome})
        else:
            await error_response(outcome)(scope, receive, send)

    async def _classify(self, model: Model, many: bool, scope: Scope, receive: Receive) -> list[Outcome]:
        settings, batcher = self._service.settings, self._service.batcher
        top_k = _top_k(scope["query_string"])
        headers = dict(scope["headers"])
        # Whatever can be refused from the headers alone is refused before the body is read.
        length = int(headers.get(b"content-length", 0))
        check_length(length, settings)
        if length > SMALL_BODY:
            batcher.queue.check_room()
            self._service.uploads.check_room(length)

        with Lease(self._service.uploads) as lease:
            content_type = headers.get(b"content-type", b"")
            entries = extract_images(await read_body(receive, settings, lease), content_type, settings.max_images)
            if len(entries) > 1 and not many:
                raise RequestError("bad_request", f"the request has {len(entries)} images; send them to /predict/batch")
            images = [entry for entry in entries if isinstance(entry, bytes)]
            outcomes = await self._outcomes(model, images, top_k, receive) if images else []
        if len(images) == len(entries):
            return outcomes
        remaining = iter(outcomes)
        return [next(remaining) if isinstance(entry, bytes) else entry for entry in entries]

    async def _outcomes(self, model: Model, images: list[bytes], top_k: int, receive: Receive) -> list[Outcome]:
        batcher = self._service.batcher
        ticket = batcher.submit(model, images, top_k)
        if ticket.tiny:  # watching for the client to leave would cost more than the work
            return await ticket.answer
        left = asyncio.ensure_future(receive())  # after the body, the only message is a disconnect
        left.add_done_callback(lambda _: ticket.fail(RequestError("client_gone", "the client left")))
        try:
            return await ticket.answer
        finally:
            left.cancel()
            batcher.queue.remove(ticket)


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

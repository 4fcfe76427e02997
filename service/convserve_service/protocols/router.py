"""The routes that classify images, as plain ASGI.

For a light model, FastAPI's routing and dependency solving would cost more than decoding and inference together.
So these requests are answered ahead of its router, and `ROUTES` also puts them into the OpenAPI document.
"""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import FastAPI
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from convserve.errors import ConvserveError
from convserve_service.api.middleware import ROUTE_KEY, route_path
from convserve_service.api.responses import error_response
from convserve_service.errors import RequestError
from convserve_service.protocols import native, openapi, torchserve
from convserve_service.protocols.v2 import rest
from convserve_service.service import Service


class Route(NamedTuple):
    answer: Callable[..., Awaitable[None]]  # takes the service, ASGI's three arguments, and the path's parameters
    description: dict[str, Any]  # arguments of `add_api_route`
    refuse: Callable[[ConvserveError], Response] = error_response
    methods: tuple[str, ...] = ("POST",)


_ONE, _MANY = Route(native.predict, openapi.plain(many=False)), Route(native.predict_batch, openapi.plain(many=True))
_V2 = Route(rest.infer, openapi.V2)
_EMBED = Route(native.embed, openapi.embed(many=False))
_EMBED_MANY = Route(native.embed_batch, openapi.embed(many=True))
_TORCHSERVE = Route(
    torchserve.predictions,
    openapi.torchserve("predictions", torchserve.OPTIONS),
    torchserve.error_response,
    ("POST", "PUT"),  # curl -T
)
_INVOCATIONS = _TORCHSERVE._replace(
    answer=torchserve.invocations, description=openapi.torchserve("invocations", torchserve.INVOCATION_OPTIONS)
)
ROUTES = {
    "/predict": _ONE,
    "/predict/batch": _MANY,
    "/models/{name}/predict": _ONE,
    "/models/{name}/predict/batch": _MANY,
    "/embed": _EMBED,
    "/embed/batch": _EMBED_MANY,
    "/models/{name}/embed": _EMBED,
    "/models/{name}/embed/batch": _EMBED_MANY,
    "/v2/models/{name}/infer": _V2,
    "/v2/models/{name}/versions/{version}/infer": _V2,
    "/predictions/{name}": _TORCHSERVE,
    "/predictions/{name}/{version}": _TORCHSERVE,
    "/invocations": _INVOCATIONS,
    "/models/{name}/invoke": _TORCHSERVE,
}
_PATTERNS = {template: compile_path(template)[0] for template in ROUTES}


def add_prediction_routes(app: FastAPI, _: Service, options: dict[str, Any]) -> None:
    for template, route in ROUTES.items():
        described = openapi.with_path_parameters(template, route.description)
        app.add_api_route(template, _described_only, methods=["POST"], **described, **options)


async def _described_only() -> None:
    raise AssertionError("PredictionRoutes answers these routes before the router sees them")


class PredictionRoutes:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (found := scope["type"] == "http" and _find(route_path(scope))):
            return await self._app(scope, receive, send)
        scope[ROUTE_KEY], route, parameters = found
        if scope["method"] in route.methods:
            try:
                return await route.answer(self._service, scope, receive, send, *parameters)
            except ConvserveError as error:
                # The traceback's frames hold the error and the upload, in a cycle that only a collection would end.
                response = route.refuse(error.with_traceback(None))
        else:
            response = route.refuse(
                RequestError("method_not_allowed", f"{scope['method']} is not allowed here; POST an image")
            )
            response.headers["Allow"] = ", ".join(route.methods)
        await response(scope, receive, send)


@functools.lru_cache(maxsize=64)
def _find(path: str) -> tuple[str, Route, tuple[str, ...]] | None:
    for template, pattern in _PATTERNS.items():
        if match := pattern.match(path.removesuffix("/")):
            return template, ROUTES[template], match.groups()
    return None

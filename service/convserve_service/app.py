"""The FastAPI application."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Lifespan

from convserve.errors import ConvserveError
from convserve_service.api.explain import add_explain_routes
from convserve_service.api.middleware import Observe, RequireKey
from convserve_service.api.responses import error_response
from convserve_service.api.routes import add_metrics_route, add_model_routes, add_page_routes, add_probes
from convserve_service.errors import STATUSES, InternalError, OutOfMemoryError, RequestError
from convserve_service.protocols.router import PredictionRoutes, add_prediction_routes
from convserve_service.protocols.v2.rest_routes import add_v2_probes, add_v2_routes
from convserve_service.service import Service, single_process
from convserve_service.settings import Settings
from convserve_service.telemetry.metrics import Kind

PathName = str | os.PathLike[str]
_HANDLED = (ConvserveError, HTTPException, RequestValidationError, Exception)
_ROUTE_KINDS: dict[Callable[[FastAPI, Service, dict[str, Any]], None], Kind] = {
    add_prediction_routes: "prediction",
    add_model_routes: "other",
    add_explain_routes: "explain",
    add_page_routes: "other",
    add_metrics_route: "scrape",
    add_probes: "probe",
    add_v2_probes: "probe",
    add_v2_routes: "other",
}


def create_app(models: PathName | Iterable[PathName] = (), **options: Any) -> FastAPI:
    """The service as an application for any ASGI server, or to mount in your own. Its models are loaded and warm.

    `models` are files or folders; with none, the bundled model. `options` are those of `convserve serve`, as in
    `max_body_mb=10`. Those about sockets and processes are left to whatever runs the application.
    The models are freed when its lifespan ends, or when nothing refers to it any more.
    """
    paths = [Path(models)] if isinstance(models, str | os.PathLike) else [Path(model) for model in models]
    service, watcher, _ = single_process(paths, Settings.checked(**options))

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await asyncio.to_thread(watcher.start)
        try:
            yield
        finally:
            await asyncio.to_thread(service.batcher.end_threads)
            await asyncio.to_thread(watcher.close)
            await asyncio.to_thread(service.flush)

    app = _routes(service, lifespan)
    weakref.finalize(service, watcher.stop)  # a mounted application gets no lifespan
    if service.capture:
        weakref.finalize(service, service.capture.stop)
    app.user_middleware = _middleware(service)  # inside FastAPI, so that what a user adds goes around it
    return app


def build_served_app(service: Service) -> ASGIApp:
    """The same for `convserve serve`, where predictions need not pass through FastAPI's own outer layers."""
    app: ASGIApp = _routes(service)
    for layer, arguments, options in reversed(_middleware(service)):
        app = layer(app, *arguments, **options)
    return app


def _routes(service: Service, lifespan: Lifespan[FastAPI] | None = None) -> FastAPI:
    # FastAPI keeps every handler in a global cache, where it must not keep the service alive.
    service, settings = weakref.proxy(service), service.settings
    app = FastAPI(
        title="convserve",
        version=version("convserve"),
        summary="Image classification over HTTP.",
        lifespan=lifespan,
        docs_url=None,  # FastAPI's pages need a CDN; add_page_routes has ours
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # only --traces sends anything anywhere
        exception_handlers=dict.fromkeys(_HANDLED, _answer_error),
    )
    # RequireKey does the checking; this only tells the OpenAPI document.
    keyed: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(auto_error=False))]} if settings.api_key else {}
    for added in app.routes:  # FastAPI's own
        service.metrics.add_route(added.path, "other")  # type: ignore[attr-defined]
    for add_routes, kind in _ROUTE_KINDS.items():
        first = len(app.routes)
        add_routes(app, service, {} if kind in _open_kinds(settings) else keyed)
        for added in app.routes[first:]:
            service.metrics.add_route(added.path, kind)  # type: ignore[attr-defined]
    _drop_422(app)
    return app


def _middleware(service: Service) -> list[Middleware]:
    """Outermost first."""
    settings = service.settings
    layers = [Middleware(Observe, service.access_log)]
    if settings.cors_origins:
        origins = [origin.strip().rstrip("/") for origin in settings.cors_origins.split(",")]
        shown = ["Retry-After", "X-Request-ID", "X-Decision", "X-Labels"]
        layers += [Middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=shown)]
    if settings.api_key:
        open_paths = {path for path, route in service.metrics.routes.items() if route.kind in _open_kinds(settings)}
        layers += [Middleware(RequireKey, settings.api_key, open_paths)]
    return [*layers, Middleware(PredictionRoutes, service)]


def _open_kinds(settings: Settings) -> set[Kind]:
    """The routes that need no key."""
    return {"probe", "scrape"} if settings.public_metrics else {"probe"}


def _drop_422(app: FastAPI) -> None:
    """FastAPI documents a 422 for every route with a parameter. Ours answer 400, in our own shape."""
    generate = app.openapi

    def openapi() -> dict[str, Any]:
        document = generate()
        for methods in document["paths"].values():
            for operation in methods.values():
                operation["responses"].pop("422", None)
        for unused in ("HTTPValidationError", "ValidationError"):
            document["components"]["schemas"].pop(unused, None)
        return document

    app.openapi = openapi  # type: ignore[method-assign]


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ConvserveError):
        return error_response(error)
    if isinstance(error, HTTPException):
        code = next((code for code, status in STATUSES.items() if status == error.status_code), "bad_request")
        response = error_response(RequestError(code, f"{error.detail}; /docs lists the routes"))
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        return error_response(RequestError("bad_request", f"{fault['loc'][-1]}: {fault['msg']}"))
    return error_response(OutOfMemoryError() if isinstance(error, MemoryError) else InternalError())

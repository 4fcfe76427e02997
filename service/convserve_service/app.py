"""The FastAPI application."""

import os
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from convserve.errors import ConvserveError
from convserve_service import schemas
from convserve_service.errors import STATUSES, RequestError
from convserve_service.middleware import Observe, RequireKey
from convserve_service.predictions import TEMPLATES, PredictionRoutes
from convserve_service.responses import error_response
from convserve_service.routes import add_model_routes, add_operations_routes, add_probes
from convserve_service.service import Service
from convserve_service.settings import Settings

PathName = str | os.PathLike[str]


def create_app(models: PathName | Iterable[PathName] = (), **options: Any) -> FastAPI:
    """The service as an application for any ASGI server, or to mount in your own. Its models are loaded and warm.

    `models` are files or folders; with none, the bundled model. `options` are those of `convserve serve`, as in
    `max_body_mb=10`. Those about sockets and processes are left to whatever runs the application.
    """
    paths = [Path(models)] if isinstance(models, str | os.PathLike) else [Path(model) for model in models]
    service = Service(paths, Settings.checked(**options | {"workers": 1}))
    service.warm_up()
    return build_app(service)


def build_app(service: Service) -> FastAPI:
    settings = service.settings
    app = FastAPI(
        title="convserve",
        version=version("convserve"),
        summary="Image classification over HTTP.",
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # the server sends nothing anywhere
        exception_handlers=dict.fromkeys((ConvserveError, HTTPException, RequestValidationError), _answer_error),
    )
    # RequireKey does the checking; this only tells the OpenAPI document.
    keyed: dict[str, Any] = {"dependencies": [Depends(HTTPBearer(auto_error=False))]} if settings.api_key else {}
    for (named, many), template in TEMPLATES.items():
        app.add_api_route(template, _described_only, methods=["POST"], **schemas.prediction_route(named, many), **keyed)
    add_model_routes(app, service, keyed)
    add_operations_routes(app, service, keyed)
    add_probes(app, service)
    _drop_422(app)
    for route in app.routes:
        service.metrics.add_route(route.path)  # type: ignore[attr-defined]

    # Innermost first. Middleware that a user adds later goes around all of these.
    app.add_middleware(PredictionRoutes, service)
    if settings.api_key:
        open_paths = {"/healthz", "/readyz", *["/metrics"] * settings.public_metrics}
        app.add_middleware(RequireKey, settings.api_key.get_secret_value(), open_paths)
    if settings.cors_origins:
        origins = [origin.strip().rstrip("/") for origin in settings.cors_origins.split(",")]
        exposed = ["Retry-After", "X-Request-ID"]
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed)
    app.add_middleware(Observe, service)
    return app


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


async def _described_only() -> None:
    raise AssertionError("PredictionRoutes answers these routes before the router sees them")


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ConvserveError):
        return error_response(error)
    if isinstance(error, HTTPException):
        code = next((code for code, status in STATUSES.items() if status == error.status_code), "bad_request")
        response = error_response(RequestError(code, f"{error.detail}; /docs lists the routes"))
        response.headers.update(error.headers or {})
        return response
    assert isinstance(error, RequestValidationError)
    fault = error.errors()[0]
    return error_response(RequestError("bad_request", f"{fault['loc'][-1]}: {fault['msg']}"))

"""The routes beside prediction: model cards and reports, probes, metrics and the page."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Query, Response
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from convserve.report import LayerReport
from convserve_service.errors import RequestError
from convserve_service.memory import release_freed_memory
from convserve_service.schemas import ModelDescription, ModelList, Status, errors
from convserve_service.service import Service
from convserve_service.store import Model

PAGE = Path(__file__).with_name("page.html")
InputSize = Annotated[
    str | None, Query(alias="input", max_length=40, description="Answer for another input size, such as 3x64x64.")
]

# Every handler is async: a plain def would wait for a shared thread pool, and probes must never wait.


def add_model_routes(app: FastAPI, service: Service, options: dict[str, Any]) -> None:
    store = service.store
    options = {"tags": ["models"], **options}
    reporter = ThreadPoolExecutor(1, "report")  # one at a time, as each reads a whole model into memory

    @app.get("/models", **options)
    async def list_models() -> ModelList:
        """Every model's card."""
        return ModelList(default=store.default.name, models=[_describe(model) for model in store.models.values()])

    @app.get("/models/{name}", responses=errors(404), **options)
    async def model_card(name: str) -> ModelDescription:
        """Labels, preprocessing, provenance and measured accuracy."""
        return _describe(store.get(name))

    @app.get("/models/{name}/report", responses=errors(400, 404, 409, 500), **options)
    async def layer_report(name: str, size: InputSize = None) -> LayerReport:
        """Each layer's shape, parameters, MACs and FLOPs, for one image."""
        model = store.get(name)
        try:
            return await asyncio.get_running_loop().run_in_executor(reporter, model.layer_report, size)
        finally:
            release_freed_memory()

    @app.get("/report", responses=errors(400, 409, 500), **options)
    async def default_layer_report(size: InputSize = None) -> LayerReport:
        """The layer report of the default model."""
        return await layer_report(store.default.name, size)


def add_operations_routes(app: FastAPI, service: Service, options: dict[str, Any]) -> None:
    @app.get("/", response_class=HTMLResponse, include_in_schema=False)
    async def page() -> bytes:
        return PAGE.read_bytes()

    text = {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}
    options = {"responses": text, **({} if service.settings.public_metrics else options)}

    @app.get("/metrics", response_class=Response, tags=["operations"], **options)
    async def metrics() -> Response:
        """Metrics in Prometheus' text format."""
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def add_probes(app: FastAPI, service: Service) -> None:
    @app.get("/healthz", responses=errors(503), tags=["operations"])
    async def liveness() -> Status:
        """Fails if only a restart will help."""
        if service.batcher.stuck_lanes():
            raise RequestError("not_ready", "a batch is stuck (--run-timeout-s); restart the server")
        return Status()

    @app.get("/readyz", responses=errors(503), tags=["operations"])
    async def readiness() -> Status:
        """Succeeds from the end of warm-up until shutdown begins."""
        if not service.ready:
            raise RequestError("not_ready", "the server is shutting down")
        return await liveness()


def _describe(model: Model) -> ModelDescription:
    classifier = model.classifier
    return ModelDescription(**dict(classifier.card), name=model.name, version=model.version, device=classifier.device)

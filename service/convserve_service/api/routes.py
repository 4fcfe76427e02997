"""The routes beside prediction: model cards, probes, metrics and the page."""

from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from convserve_service.api.options import checking_query
from convserve_service.api.schemas import FailedFile, ModelDescription, ModelList, Status, errors
from convserve_service.api.web_page import SAMPLES, page_response
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.models.store import ModelStore
from convserve_service.service import Service

# Every handler is async: a plain def would wait for a shared thread pool, and probes must never wait.


def add_model_routes(app: FastAPI, service: Service, options: dict[str, Any]) -> None:
    options = {"tags": ["models"], **checking_query(options)}

    @app.get("/models", responses=errors(400), **options)
    async def list_models() -> ModelList:
        """Every model's card."""
        store = service.store
        live = [_describe(store, model) for _, model in sorted(store.live.items())]
        failed = [FailedFile(name=name, version=version) for name, version in store.catalog.failed]
        return ModelList(default=store.catalog.default_name, models=live, failed=failed)

    @app.get("/models/{name}", responses=errors(400, 404), **options)
    async def model_card(name: str, version: str | None = None) -> ModelDescription:
        """Labels, preprocessing, provenance and measured accuracy."""
        return _describe(service.store, service.store.get(name, version))


def add_page_routes(app: FastAPI, _: Service, __: dict[str, Any]) -> None:
    @app.get("/", include_in_schema=False)
    async def page() -> Response:
        return page_response("/")

    @app.get("/docs", include_in_schema=False)
    async def api_reference() -> Response:
        return page_response("/docs")

    @app.get("/samples/{file}", include_in_schema=False)
    async def sample(file: str) -> Response:
        if file not in SAMPLES:
            raise RequestError("not_found", f"the samples are: {', '.join(sorted(SAMPLES))}")
        return Response(SAMPLES[file].read_bytes(), media_type="image/jpeg")


def add_metrics_route(app: FastAPI, service: Service, options: dict[str, Any]) -> None:
    text = {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}
    options = {"responses": text, **options}

    @app.get("/metrics", response_class=Response, tags=["operations"], **options)
    async def metrics() -> Response:
        """Metrics in Prometheus' text format."""
        return Response(service.metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def add_probes(app: FastAPI, service: Service, _: dict[str, Any]) -> None:
    @app.get("/healthz", responses=errors(503), tags=["operations"])
    async def liveness() -> Status:
        """Fails if only a restart will help."""
        service.check_live()
        return Status()

    @app.get("/readyz", responses=errors(503), tags=["operations"])
    async def readiness() -> Status:
        """Succeeds from the end of warm-up until shutdown begins."""
        service.check_ready()
        return Status()

    @app.get("/ping", responses=errors(503), tags=["torchserve"])
    async def ping() -> dict[str, str]:
        """Readiness, as TorchServe words it."""
        service.check_ready()
        return {"status": "Healthy"}


def _describe(store: ModelStore, model: ServedModel) -> ModelDescription:
    classifier = model.classifier
    served: dict[str, Any] = {"name": model.name, "version": model.version, "versions": store.versions_of(model)}
    served["live"] = live.version if (live := store.live.get(model.name)) else None
    runtime = {"device": classifier.device, "engine": classifier.engine, "precision": classifier.precision}
    gives = {"embedding_size": classifier.embedding_size, "sha256": model.sha256}
    return ModelDescription.model_validate(classifier.card.model_dump() | served | runtime | gives)

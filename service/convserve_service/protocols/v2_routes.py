"""The v2 REST routes beside inference: health, metadata, configuration and the repository index."""

from collections.abc import Callable
from typing import Any

import orjson
from fastapi import FastAPI, Request

from convserve_service.budget import Lease
from convserve_service.model import Model
from convserve_service.protocols import v2
from convserve_service.schemas import errors
from convserve_service.service import Service
from convserve_service.uploads import SMALL_BODY, read_body


def add_v2_routes(app: FastAPI, service: Service, options: dict[str, Any]) -> None:
    probe: dict[str, Any] = {"tags": ["kserve"], "responses": errors(503)}
    options = {"tags": ["kserve"], **options}

    @app.get("/v2/health/live", **probe)
    async def v2_liveness() -> v2.Message:
        service.check_live()
        return {"live": True}

    @app.get("/v2/health/ready", **probe)
    async def v2_readiness() -> v2.Message:
        service.check_ready()
        return {"ready": True}

    @app.get("/v2", **options)
    async def server_metadata() -> v2.Message:
        return v2.server_metadata()

    def model_ready(service: Service, model: Model) -> v2.Message:
        service.check_ready()
        return {"name": model.name, "ready": True}

    def add_model_route(suffix: str, describe: Callable[[Service, Model], v2.Message]) -> None:
        about = {"name": describe.__name__, "responses": errors(404, 503), **options}

        @app.get(f"/v2/models/{{name}}{suffix}", **about)
        async def of_highest(name: str) -> v2.Message:
            return describe(service, service.store.get(name))

        @app.get(f"/v2/models/{{name}}/versions/{{version}}{suffix}", **about)
        async def of_version(name: str, version: str) -> v2.Message:
            return describe(service, service.store.get(name, version))

    add_model_route("", v2.model_metadata)
    add_model_route("/ready", model_ready)
    add_model_route("/config", v2.model_config)

    @app.post("/v2/repository/index", responses=errors(400, 413, 503), **options)
    async def repository_index(request: Request) -> list[v2.Message]:
        """Every model and version. With the body `{"ready": true}`, only those that are being served."""
        with Lease(service.uploads) as lease:
            body = await read_body(request.receive, service.settings, lease)
        try:
            only_ready = bool(orjson.loads(body[:SMALL_BODY] or b"{}").get("ready"))
        except (orjson.JSONDecodeError, AttributeError):
            raise v2.bad('the body must be empty, or JSON such as {"ready": true}') from None
        return v2.repository_index(service, only_ready)

    @app.post("/v2/repository/models/{name}/{action}", include_in_schema=False)
    async def model_control() -> None:
        raise v2.no_model_control()

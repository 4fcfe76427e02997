"""The v2 REST routes beside inference: health, metadata, configuration and the repository index."""

from collections.abc import Callable
from typing import Any

import orjson
from fastapi import FastAPI, Request

from convserve_service.api.schemas import errors
from convserve_service.api.uploads import SMALL_BODY, read_body
from convserve_service.models.served_model import ServedModel
from convserve_service.protocols.v2 import messages
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.service import Service


def add_v2_probes(app: FastAPI, service: Service, _: dict[str, Any]) -> None:
    probe: dict[str, Any] = {"tags": ["kserve"], "responses": errors(503)}

    @app.get("/v2/health/live", **probe)
    async def v2_liveness() -> messages.Message:
        service.check_live()
        return {"live": True}

    @app.get("/v2/health/ready", **probe)
    async def v2_readiness() -> messages.Message:
        service.check_ready()
        return {"ready": True}


def add_v2_routes(app: FastAPI, service: Service, options: dict[str, Any]) -> None:
    options = {"tags": ["kserve"], **options}

    @app.get("/v2", **options)
    async def server_metadata() -> messages.Message:
        return messages.server_metadata()

    def model_ready(service: Service, model: ServedModel) -> messages.Message:
        service.check_ready()
        return {"name": model.name, "ready": True}

    def add_model_route(suffix: str, describe: Callable[[Service, ServedModel], messages.Message]) -> None:
        about = {"name": describe.__name__, "responses": errors(404, 503), **options}

        @app.get(f"/v2/models/{{name}}{suffix}", **about)
        async def of_live(name: str) -> messages.Message:
            return describe(service, service.store.get(name))

        @app.get(f"/v2/models/{{name}}/versions/{{version}}{suffix}", **about)
        async def of_version(name: str, version: str) -> messages.Message:
            return describe(service, service.store.get(name, version))

    add_model_route("", messages.model_metadata)
    add_model_route("/ready", model_ready)
    add_model_route("/config", messages.model_config)

    @app.post("/v2/repository/index", responses=errors(400, 413, 503), **options)
    async def repository_index(request: Request) -> list[messages.Message]:
        """Every model and version. With the body `{"ready": true}`, only those that are being served."""
        with Lease(service.uploads) as lease:
            body = await read_body(request.receive, service.settings, lease)
        try:
            only_ready = bool(orjson.loads(body[:SMALL_BODY] or b"{}").get("ready"))
        except (orjson.JSONDecodeError, AttributeError):
            raise messages.bad('the body must be empty, or JSON such as {"ready": true}') from None
        return messages.repository_index(service, only_ready)

    @app.post("/v2/repository/models/{name}/{action}", include_in_schema=False)
    async def model_control() -> None:
        raise messages.no_model_control()

"""What every HTTP request passes through, as plain ASGI."""

from collections.abc import Awaitable, Collection
from time import perf_counter
from typing import TYPE_CHECKING

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from convserve_service.api.auth import PROBES, check_key
from convserve_service.api.responses import error_response
from convserve_service.api.web_page import page_response
from convserve_service.errors import CLIENT_GONE, HEADERS, InternalError, RequestError
from convserve_service.protocols.router import ROUTE_KEY, route_path
from convserve_service.service import Service
from convserve_service.telemetry.access_log import record, request_id
from convserve_service.telemetry.metrics import OTHER

if TYPE_CHECKING:
    from convserve_service.telemetry.tracing import Tracing


class TraceRequests:
    """Opens each request's span. Probes and scrapes get none, as they would drown the rest."""

    def __init__(self, app: ASGIApp, tracing: "Tracing") -> None:
        self._app, self._tracing = app, tracing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in (*PROBES, "/metrics"):
            return await self._app(scope, receive, send)
        with self._tracing.request(Headers(scope=scope)):
            await self._app(scope, receive, send)


class Observe:
    """Gives each request an id, records it, and turns a crash into a JSON 500."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, crash = perf_counter(), CLIENT_GONE, None
        identifier = request_id(dict(scope["headers"]).get(b"x-request-id"))

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", identifier)]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            crash = error
            if status == CLIENT_GONE:  # nothing has been sent yet
                await error_response(InternalError())(scope, receive, send_with_id)
        finally:
            route = scope.get(ROUTE_KEY) or getattr(scope.get("route"), "path", OTHER)
            record(self._service, identifier, scope["method"], route, status, perf_counter() - started, crash)


class RequireKey:
    def __init__(self, app: ASGIApp, key: SecretStr, open_paths: Collection[str]) -> None:
        self._app, self._key, self._open_paths = app, key, open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and route_path(scope) not in self._open_paths:
            try:
                check_key(dict(scope["headers"]).get(b"authorization", b""), self._key)
            except RequestError as error:
                # A browser cannot send the key when it opens the page, so the refusal is the page, which asks for it.
                response = page_response(401, HEADERS[401]) if route_path(scope) == "/" else error_response(error)
                return await response(scope, receive, send)
        await self._app(scope, receive, send)

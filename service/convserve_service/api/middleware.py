"""What every HTTP request passes through, as plain ASGI."""

from collections.abc import Awaitable, Collection

from pydantic import SecretStr
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from convserve.errors import ConvserveError
from convserve_service.api.auth import check_key
from convserve_service.api.responses import error_response
from convserve_service.api.web_page import PAGES, page_response
from convserve_service.errors import HEADERS, RequestError
from convserve_service.telemetry.access_log import AccessLog, Observation
from convserve_service.telemetry.metrics import OTHER

ROUTE_KEY = "convserve.route"  # where a route that FastAPI does not answer leaves its template in the scope


def route_path(scope: Scope) -> str:
    """The request's path within this application, which may be mounted inside another."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


class Observe:
    """Gives each request an id, records it, and turns a crash into a JSON 500."""

    def __init__(self, app: ASGIApp, log: AccessLog) -> None:
        self._app, self._log = app, log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Observation(self._log, scope["method"], route_path(scope), dict(scope["headers"]))
        answered = False

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal answered
            if "status" in message:
                request.status, answered = message["status"], True
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request.id)]
            return send(message)

        try:
            with request:
                try:
                    await self._app(scope, receive, send_with_id)
                finally:
                    request.route = scope.get(ROUTE_KEY) or getattr(scope.get("route"), "path", OTHER)
        except ConvserveError as error:
            if not answered:
                await error_response(error)(scope, receive, send_with_id)


class RequireKey:
    def __init__(self, app: ASGIApp, key: SecretStr, open_paths: Collection[str]) -> None:
        self._app, self._key, self._open_paths = app, key, open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and route_path(scope) not in self._open_paths:
            try:
                check_key(dict(scope["headers"]).get(b"authorization", b""), self._key)
            except RequestError as error:
                # A browser cannot send the key when it opens a page, so the refusal is the page, which asks for it.
                path = route_path(scope)
                response = page_response(path, 401, HEADERS[401]) if path in PAGES else error_response(error)
                return await response(scope, receive, send)
        await self._app(scope, receive, send)

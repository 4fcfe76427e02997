"""What every request passes through, as plain ASGI: its id, metrics and log line, and the bearer key."""

import hmac
import logging
import random
import re
from collections.abc import Awaitable
from time import perf_counter

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from convserve_service.errors import CLIENT_GONE, HEADERS, InternalError, RequestError
from convserve_service.metrics import OTHER
from convserve_service.page import page_response
from convserve_service.predictions import ROUTE_KEY, route_path
from convserve_service.responses import error_response
from convserve_service.service import Service

_REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")

logger = logging.getLogger("convserve")


class Observe:
    """Gives each request an id, counts and times it, logs it, and turns a crash into a JSON 500."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._routes = app, service.metrics.routes
        self._log_all = service.settings.access_log

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status, crash = perf_counter(), CLIENT_GONE, None
        request_id = dict(scope["headers"]).get(b"x-request-id")
        if request_id is None or not _REQUEST_ID.fullmatch(request_id):
            request_id = b"%016x" % random.getrandbits(64)

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal status
            if "status" in message:
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id)]
            return send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            crash = error
            if status == CLIENT_GONE:  # nothing has been sent yet
                await error_response(InternalError())(scope, receive, send_with_id)
        finally:
            seconds = perf_counter() - started
            route = scope.get(ROUTE_KEY) or getattr(scope.get("route"), "path", OTHER)
            (self._routes.get(route) or self._routes[OTHER]).observe(status, seconds)
            if crash or status == 500 or self._log_all:
                fields = {
                    "request_id": request_id.decode(),
                    "method": scope["method"],
                    "route": route,
                    "status": status,
                    "seconds": round(seconds, 6),
                }
                level = logging.ERROR if crash or status == 500 else logging.INFO
                logger.log(level, "request", extra={"fields": fields}, exc_info=crash)


class RequireKey:
    def __init__(self, app: ASGIApp, key: str, open_paths: set[str]) -> None:
        self._app, self._key, self._open_paths = app, key.encode(), open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and route_path(scope) not in self._open_paths:
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if not (hmac.compare_digest(key.strip(), self._key) and scheme.lower() == b"bearer"):
                error = RequestError("unauthorized", "this server needs its key: send 'Authorization: Bearer KEY'")
                # A browser cannot send the key when it opens the page, so the refusal is the page, which asks for it.
                response = page_response(401, HEADERS[401]) if route_path(scope) == "/" else error_response(error)
                return await response(scope, receive, send)
        await self._app(scope, receive, send)

"""The record of a request, by any protocol: its id, its metrics, its log line and its span."""

import logging
import random
import re
from contextvars import ContextVar
from time import perf_counter
from typing import TYPE_CHECKING, Self

from convserve.errors import ConvserveError
from convserve_service.errors import CLIENT_GONE, InternalError, OutOfMemoryError, status_of
from convserve_service.telemetry.metrics import OTHER, Metrics

if TYPE_CHECKING:
    from convserve_service.telemetry.tracing import Tracing

_REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")

logger = logging.getLogger("convserve")
current_request: ContextVar["Observation"] = ContextVar("request")  # set only where the log `keeps_records`


def request_id(headers: dict[bytes, bytes]) -> bytes:
    """The client's own, if it is safe to repeat."""
    sent = headers.get(b"x-request-id")
    return sent if sent and _REQUEST_ID.fullmatch(sent) else b"%016x" % random.getrandbits(64)


class AccessLog:
    """Where requests are recorded. Without `log_all`, only those that fail on our side get a log line."""

    def __init__(self, metrics: Metrics, tracing: "Tracing | None", log_all: bool, keeps_records: bool) -> None:
        self.routes, self.tracing, self.log_all, self.keeps_records = metrics.routes, tracing, log_all, keeps_records


class Observation:
    """Records the request that its `with` block answers. The block sets `status`, and `route` once that is known.

    A block that raises is recorded under its error's HTTP status, and only a ConvserveError comes out of it.
    """

    __slots__ = ("_log", "_method", "_span", "_started", "fields", "id", "route", "status")

    def __init__(self, log: AccessLog, method: str, path: str, headers: dict[bytes, bytes]) -> None:
        self._log, self._method, self.route, self.status = log, method, path, CLIENT_GONE
        self.id, self._span = request_id(headers), None
        if log.tracing and log.routes.get(path, log.routes[OTHER]).kind not in ("probe", "scrape"):
            self._span = log.tracing.request(headers)  # probes and scrapes would drown the rest
        if log.keeps_records:
            self.fields: dict[str, object] = {}  # more for its log line
            current_request.set(self)

    def __enter__(self) -> Self:
        if self._span:
            self._span.__enter__()
        self._started = perf_counter()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        log, seconds, crash = self._log, perf_counter() - self._started, None
        if isinstance(error, ConvserveError):
            self.status = status_of(error.with_traceback(None))  # the traceback would keep the upload alive
        elif isinstance(error, MemoryError):
            self.status = 503
        elif isinstance(error, Exception):
            self.status, crash = 500, error
        route, status = self.route, self.status
        (log.routes.get(route) or log.routes[OTHER]).observe(status, seconds)
        if self._span and log.tracing:
            log.tracing.describe_request(self._method, route, status)
            self._span.__exit__(None, None, None)
        if status == 500 or log.log_all:
            fields = {
                "request_id": self.id.decode(),
                "method": self._method,
                "route": route,
                "status": status,
                "seconds": round(seconds, 6),
            }
            fields |= self.fields if log.keeps_records else {}
            level = logging.ERROR if status == 500 else logging.INFO
            logger.log(level, "request", extra={"fields": fields}, exc_info=crash)
        if crash:
            raise InternalError from None
        if error and isinstance(error, MemoryError):
            raise OutOfMemoryError from None

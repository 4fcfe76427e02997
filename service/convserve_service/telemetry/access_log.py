"""The record of a request, by any protocol: its id, its metrics, its log line and its span."""

import logging
import random
import re

from convserve_service.service import Service
from convserve_service.telemetry.metrics import OTHER

_REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")

logger = logging.getLogger("convserve")


def request_id(sent: bytes | None) -> bytes:
    """The client's own, if it is safe to repeat."""
    return sent if sent and _REQUEST_ID.fullmatch(sent) else b"%016x" % random.getrandbits(64)


def record(
    service: Service, identifier: bytes, method: str, route: str, status: int, seconds: float, crash: Exception | None
) -> None:
    routes = service.metrics.routes
    (routes.get(route) or routes[OTHER]).observe(status, seconds)
    if service.tracing:
        service.tracing.describe_request(method, route, status)
    if crash or status == 500 or service.settings.access_log:
        fields = {
            "request_id": identifier.decode(),
            "method": method,
            "route": route,
            "status": status,
            "seconds": round(seconds, 6),
        }
        level = logging.ERROR if crash or status == 500 else logging.INFO
        logger.log(level, "request", extra={"fields": fields}, exc_info=crash)

"""The HTTP service. `create_app` gives it as a FastAPI application; `convserve serve` runs it."""

from typing import TYPE_CHECKING, Any

import convserve  # noqa: F401 - turns onnxruntime's telemetry off before anything can import it

if TYPE_CHECKING:
    from convserve_service.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> Any:  # on first use, so that `convserve serve --help` does not wait for FastAPI
    if name != "create_app":
        raise AttributeError(f"module 'convserve_service' has no attribute {name!r}")
    from convserve_service.app import create_app

    return create_app

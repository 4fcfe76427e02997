"""Start-up and shutdown of `convserve serve`."""

import contextlib
import gc
import shlex
import signal
import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from convserve.runtime.classifier import BUNDLED_MODEL
from convserve.runtime.memory import keep_freed_memory
from convserve_service.app import build_served_app
from convserve_service.server.uvicorn_protocol import Connection
from convserve_service.service import Service
from convserve_service.settings import Settings, SettingsError
from convserve_service.telemetry.json_logs import log_as_json

if TYPE_CHECKING:
    from convserve_service.protocols.v2.grpc_server import GrpcServer

SAMPLE_IMAGE = BUNDLED_MODEL.with_name("sample.jpg")
BACKLOG = 4096
KEEP_ALIVE_S = 75  # longer than proxies keep an idle connection, so they never reuse one that we are closing


class HttpServer(uvicorn.Server):
    """uvicorn, warm before it answers, and not ready from the moment that it is told to stop."""

    def __init__(self, config: uvicorn.Config, service: Service, on_ready: Callable[[], object]) -> None:
        super().__init__(config)
        self.service, self._on_ready = service, on_ready
        self.grpc: GrpcServer | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self.service.settings.grpc_port is not None:
            from convserve_service.protocols.v2 import grpc_server

            self.grpc = grpc_server.GrpcServer(self.service)
            await self.grpc.start()
        await super().startup(sockets)
        # The collector need not walk the libraries' objects, nor those of requests that are about to end.
        gc.freeze()
        gc.set_threshold(20_000)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if self.grpc:
            await self.grpc.stop(self.service.settings.run_timeout_s)
        self.service.stop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.service.stopping = True
        if sig == signal.SIGINT:  # a person at a terminal has no load balancer to wait for
            self.config.timeout_lame_duck = 0
        self.should_exit = True


def serve(paths: Sequence[Path], settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C. Whatever would stop it from starting raises a ConvserveError."""
    log_as_json()
    keep_freed_memory()
    with _bound_socket(settings) as listener:  # first, so that a taken port is reported at once
        service = Service(paths, settings)
        config = _uvicorn_config(service)
        if service.workers > 1:
            from convserve_service.server.supervisor import Supervisor

            Supervisor(config, service, listener).run(lambda: _announce(service, listener, None))
        else:
            service.start()
            server: HttpServer = HttpServer(config, service, lambda: _announce(service, listener, server.grpc))
            server.run([listener])


@contextlib.contextmanager
def _bound_socket(settings: Settings) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:  # TypeError: a host that cannot be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingsError(
            f"cannot listen on {settings.host}:{settings.port}: {cause}; choose another --port or --host"
        ) from None
    with listener:
        yield listener


def _uvicorn_config(service: Service) -> uvicorn.Config:
    settings = service.settings

    class LimitedConnection(Connection):
        settings = service.settings

    config = uvicorn.Config(
        build_served_app(service),
        http=LimitedConnection,
        ws="none",
        lifespan="off",
        backlog=BACKLOG,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_lame_duck=settings.drain_delay_s,
        timeout_graceful_shutdown=round(settings.body_timeout_s + settings.run_timeout_s),
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except (ssl.SSLError, OSError) as error:
        raise SettingsError(f"--tls-cert and --tls-key must be a readable PEM certificate and key: {error}") from None
    return config


def _announce(service: Service, listener: socket.socket, grpc: "GrpcServer | None") -> None:
    settings = service.settings
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    host = f"[{host}]" if ":" in host else host
    url = f"{'https' if settings.tls_cert else 'http'}://{host}:{port}"
    models = ", ".join(f"{model.name} {model.version} ({model.classifier.device})" for model in service.store.every())
    key = ' -H "Authorization: Bearer $CONVSERVE_API_KEY"' if settings.api_key else ""
    print(
        f"Ready at {url}{f', and for gRPC at {host}:{grpc.port}' if grpc else ''}\n"
        f"  Models: {models}. Processes: {service.workers}. Lanes in each: {service.lanes}.\n"
        f"  Try: curl{key} --data-binary {shlex.quote(f'@{SAMPLE_IMAGE}')} {url}/predict",
        flush=True,
    )

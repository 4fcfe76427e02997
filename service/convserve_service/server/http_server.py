"""uvicorn's server, with our own connections. Only this folder knows its internals."""

import asyncio
import contextlib
import functools
import gc
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import uvicorn

from convserve.runtime.memory import release_freed_memory
from convserve_service.app import build_served_app
from convserve_service.server.clients import SWEEP_S, Clients
from convserve_service.server.connection import Acceptor
from convserve_service.server.http_connection import HttpConnection
from convserve_service.service import Service
from convserve_service.settings import Settings, SettingsError

if TYPE_CHECKING:
    from convserve_service.server.grpc_relay import GrpcRelay

HTTP, GRPC = range(2)  # the order of the listening sockets
SPARE_FILES = 192  # for models, libraries, and connections that are being closed
FORCED_EXIT_STATUS = 128 + signal.SIGINT


class HttpServer(uvicorn.Server):
    """uvicorn with gRPC on its loop, and not ready from the moment that it is told to stop."""

    def __init__(self, service: Service, on_ready: Callable[[], object]) -> None:
        settings = service.settings
        self._app = build_served_app(service)
        super().__init__(_config(self._app, settings))
        self._service, self._on_ready = service, on_ready
        self._tls = [_tls_context(settings, protocol) for protocol in ("http/1.1", "h2")]
        self.clients = Clients(settings, service.uploads, _places(settings.max_connections))
        self._grpc: GrpcRelay | None = None
        self._refusals = 0.0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._service.settings.grpc_port is not None:
            from convserve_service.server import grpc_relay

            self._grpc = grpc_relay.GrpcRelay(self._service, self.clients)
            await self._grpc.server.start()
        await super().startup([])
        acceptors: list[Any] = [
            Acceptor(listener, functools.partial(self.adopt, port)) for port, listener in enumerate(sockets or ())
        ]
        self.servers += acceptors
        self._sweep()
        # The collector need not walk the libraries' objects, nor those of requests that are about to end.
        gc.freeze()
        gc.set_threshold(20_000)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown()
        if self._grpc:
            await self._grpc.stop(self._service.settings.run_timeout_s)
        self._service.flush()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT and self.should_exit:
            os._exit(FORCED_EXIT_STATUS)  # any other way would wait for the lanes
        self.stop(drain=sig != signal.SIGINT)  # a person at a terminal has no load balancer to wait for

    def stop(self, drain: bool) -> None:
        self._service.stopping = self.should_exit = True
        if not drain:
            self.config.timeout_lame_duck = 0

    def adopt(self, port: int, client: socket.socket, on_closed: Callable[[], object] | None = None) -> None:
        """Serve a connection to the HTTP or the GRPC port."""
        if port == GRPC and self._grpc:
            self._grpc.new_connection().adopt(client, self._tls[GRPC], on_closed)
        else:
            HttpConnection(self.clients, self._app, self.server_state).adopt(client, self._tls[HTTP], on_closed)

    def _sweep(self) -> None:
        asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)
        self.clients.sweep()
        self._service.count_connections(self.clients.taken)
        refusals, self._refusals = self._refusals, self._service.uploads.refusals
        if self._refusals > refusals:  # the heap that one process has freed must not add to what another takes next
            release_freed_memory()


def _tls_context(settings: Settings, protocol: str) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols([protocol])
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key)
    except OSError as error:
        raise SettingsError(f"--tls-cert and --tls-key must be a readable PEM certificate and key: {error}") from None
    return context


def _config(app: Any, settings: Settings) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        server_header=False,
        timeout_lame_duck=settings.drain_delay_s,
        timeout_graceful_shutdown=round(settings.body_timeout_s + settings.run_timeout_s),
    )


def _places(wanted: int) -> int:
    """Connections that this process has files for, once its soft limit on them is as high as is needed or allowed."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + SPARE_FILES if hard == resource.RLIM_INFINITY else min(hard, wanted + SPARE_FILES)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        soft = needed
    else:
        with contextlib.suppress(ValueError, OSError):  # macOS allows less than its hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
            soft = needed
    return min(wanted, max(soft - SPARE_FILES, soft // 4))

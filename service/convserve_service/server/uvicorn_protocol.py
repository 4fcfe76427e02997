"""uvicorn's server and HTTP connection, extended. This is the only module that knows their internals."""

import asyncio
import functools
import gc
import signal
import socket
import ssl
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import httptools
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from convserve_service.api.responses import error_response
from convserve_service.app import build_served_app
from convserve_service.errors import RequestError
from convserve_service.service import Service
from convserve_service.settings import Settings, SettingsError, flag

if TYPE_CHECKING:
    from convserve_service.protocols.v2.grpc_server import GrpcServer

BACKLOG = 4096
KEEP_ALIVE_S = 75  # longer than proxies keep an idle connection, so they never reuse one that we are closing
MAX_HEADER_BYTES = 65_536
_TOO_LARGE = ("headers_too_large", f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")


class HttpServer(uvicorn.Server):
    """uvicorn with gRPC on its loop, and not ready from the moment that it is told to stop."""

    def __init__(self, service: Service, on_ready: Callable[[], object]) -> None:
        super().__init__(_config(service))
        self._service, self._on_ready = service, on_ready
        self.grpc: GrpcServer | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        if self._service.settings.grpc_port is not None:
            from convserve_service.protocols.v2 import grpc_server

            self.grpc = grpc_server.GrpcServer(self._service)
            await self.grpc.start()
        await super().startup(sockets)
        # The collector need not walk the libraries' objects, nor those of requests that are about to end.
        gc.freeze()
        gc.set_threshold(20_000)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if self.grpc:
            await self.grpc.stop(self._service.settings.run_timeout_s)
        self._service.flush()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.stopping = True
        if sig == signal.SIGINT:  # a person at a terminal has no load balancer to wait for
            self.config.timeout_lame_duck = 0
        self.should_exit = True

    async def adopt(self, client: socket.socket) -> None:
        """Serve a connection that another process accepted, until it closes."""
        connection_class: Any = self.config.http_protocol_class
        connection = connection_class(config=self.config, server_state=self.server_state, app_state={})
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client, ssl=self.config.ssl)
            await connection.closed.wait()
        except OSError:  # a failed TLS handshake, or a client that has already gone
            client.close()


def _config(service: Service) -> uvicorn.Config:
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


class Connection(HttpToolsProtocol):
    """Adds limits on the size of a request's headers and on the time to send a request, which uvicorn lacks.

    A timer runs only while a request is incomplete, so one that arrives in a single piece pays for none.
    """

    settings: Settings  # set on a subclass, because uvicorn makes the instances

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.closed = asyncio.Event()
        self._active = True
        self._in_body = False
        self._header_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_timer()
        self._close_if_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_check.cancel()
        self._stop_timer()
        self.closed.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._active = True
        if not self._in_body:
            self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse("bad_request", "this is not a valid HTTP/1.1 request")
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse(*_TOO_LARGE)
        elif (self._in_body or self._header_bytes) and not self._timer:
            self._start_timer()

    def on_headers_complete(self) -> None:
        received, self._header_bytes = self._header_bytes, 0  # may include the start of the body
        self._in_body = True
        if self._timer:
            self._stop_timer()
        if received > MAX_HEADER_BYTES and len(self._head(self.headers)) > MAX_HEADER_BYTES:
            self._refuse(*_TOO_LARGE)
        elif not self.parser.should_upgrade():
            super().on_headers_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        joined = cycle.scope["method"] == "POST"
        super()._start_asgi_task(cycle, functools.partial(_in_one_write, cycle, app) if joined else app)

    def on_message_complete(self) -> None:
        self._in_body = False
        if self._timer:
            self._stop_timer()
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._active = True
        if self.pipeline:
            super().on_response_complete()
        else:  # all that uvicorn would do, but for a timer after every request, which costs a light model 4%
            self.flow.resume_reading()

    def _close_if_idle(self) -> None:
        """Close the connection once it has gone a whole keep-alive period without a request."""
        self._idle_check: asyncio.TimerHandle = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)
        if not (self._active or self._timer) and (self.cycle is None or self.cycle.response_complete):
            self.transport.close()
        self._active = False

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's HTTP client and `curl --http2` offer an upgrade with each request, and the parser then skips the
        body. So parse the request again without the offer.
        """
        kept = [header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):  # CONNECT
            self._refuse("method_not_allowed", "this server is not a proxy")
        else:
            head = self._head(kept)
            self.parser = httptools.HttpRequestParser(self)
            self.data_received(head + rest)

    def _head(self, headers: list[tuple[bytes, bytes]]) -> bytes:
        return b"%s %s HTTP/1.1\r\n%s\r\n" % (self.parser.get_method(), self.url, _header_lines(headers))

    def _start_timer(self) -> None:
        part, setting = ("body", "body_timeout_s") if self._in_body else ("headers", "header_timeout_s")
        self._timer = self.loop.call_later(getattr(self.settings, setting), self._time_out, part, setting)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _time_out(self, part: str, setting: str) -> None:
        if self._in_body or self._header_bytes:  # a client that has sent nothing expects nothing
            seconds = getattr(self.settings, setting)
            self._refuse("request_timeout", f"the {part} did not arrive within {seconds:g} s ({flag(setting)})")
        self.transport.close()

    def _refuse(self, code: str, message: str) -> None:
        if self.transport.is_closing():
            return
        this_request = self.cycle if self.cycle and self.cycle.scope is self.scope else None
        if not (this_request and this_request.response_started):
            response = error_response(RequestError(code, message))
            headers = _header_lines([*response.raw_headers, (b"connection", b"close")])
            self.transport.write(STATUS_LINE[response.status_code] + headers + b"\r\n" + response.body)
        self.transport.close()


def _in_one_write(cycle: RequestResponseCycle, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> Any:
    """Runs `app`, and sends a 200's or 503's headers with its body. uvicorn writes them apart, which costs a system
    call here and a wake-up in the client: a tenth of all the time that a light model's request takes.

    Our answers to a POST all state their length and come in one piece.
    """
    head = b""

    async def send_joined(message: Message) -> None:
        nonlocal head
        if message.get("status") in (200, 503) and cycle.keep_alive:
            cycle.response_started = True
            head = STATUS_LINE[message["status"]] + _header_lines(cycle.default_headers + message["headers"])
            return
        if head:
            message["body"] = b"%s\r\n%s" % (head, message["body"])
            cycle.expected_content_length = len(message["body"])
        await send(message)

    return app(scope, receive, send_joined)


def _header_lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([*map(b": ".join, headers), b""])

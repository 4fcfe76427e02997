"""uvicorn's HTTP connection, with limits on the size of a request's headers and on the time to send a request."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from convserve_service.api.responses import error_response
from convserve_service.errors import RequestError
from convserve_service.settings import Settings, flag

MAX_HEADER_BYTES = 65_536
_TOO_LARGE = ("headers_too_large", f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")
_JOINED = (STATUS_LINE[200], STATUS_LINE[503])


class Connection(HttpToolsProtocol):
    """A timer runs only while a request is incomplete, so one that arrives in a single piece pays for none."""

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
        self._joining = _JoiningTransport(transport)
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
            if self.scope["method"] == "POST":
                self.cycle.transport = self._joining  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        """uvicorn copies each piece twice, and stops reading after a large one. Most bodies are a single piece."""
        cycle = self.cycle
        if cycle.response_complete:
            return
        if not cycle.body:
            cycle.body = body  # type: ignore[assignment]
            cycle.message_event.set()
            return
        if isinstance(cycle.body, bytes):
            cycle.body = bytearray(cycle.body)
        super().on_body(body)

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
        else:  # all that uvicorn would do, but for setting a keep-alive timer after every request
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


class _JoiningTransport:
    """Sends a 200's or 503's headers with its body. uvicorn writes them apart, which costs a system call here and
    a wake-up in the client: a tenth of all the time that a light model's request takes.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._write, self.close, self.is_closing = transport.write, transport.close, transport.is_closing
        self._held = b""

    def write(self, data: bytes) -> None:
        if not self._held and data.startswith(_JOINED):
            self._held = data
        else:
            self._write(self._held + data)
            self._held = b""


def _header_lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers)

"""uvicorn's HTTP connection, with limits on the size of headers and on the time to send them."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from convserve_service.errors import RequestError
from convserve_service.responses import error_response

MAX_HEADER_BYTES = 65_536
_TOO_LARGE = ("headers_too_large", f"the headers are over the limit of {MAX_HEADER_BYTES} bytes")


class Connection(HttpToolsProtocol):
    header_timeout_s: float  # set on a subclass, because uvicorn makes the instances

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.closed = asyncio.Event()
        self._header_bytes: int | None = 0  # None while a body is being read
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_header_timer()
        self.closed.set()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse("bad_request", "this is not a valid HTTP/1.1 request")
        else:
            if not self._header_bytes:  # the headers ended in this piece
                return
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(*_TOO_LARGE)
            elif self._header_timer is None:
                self._start_header_timer()

    def on_headers_complete(self) -> None:
        received, self._header_bytes = self._header_bytes or 0, None  # may include the start of the body
        self._stop_header_timer()
        if received > MAX_HEADER_BYTES and len(self._head(self.headers)) > MAX_HEADER_BYTES:
            self._refuse(*_TOO_LARGE)
        elif not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's HTTP client and `curl --http2` offer an upgrade with each request, and the parser then skips the
        body. So parse the request again without the offer.
        """
        kept = [header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers):  # CONNECT
            return self._refuse("method_not_allowed", "this server is not a proxy")
        head = self._head(kept)
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(head + rest)

    def _head(self, headers: list[tuple[bytes, bytes]]) -> bytes:
        start = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        return start + _header_lines(headers) + b"\r\n"

    def _start_header_timer(self) -> None:
        self._header_timer = self.loop.call_later(self.header_timeout_s, self._time_out)

    def _stop_header_timer(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None

    def _time_out(self) -> None:
        if self._header_bytes:  # a client that has sent nothing expects nothing
            seconds = self.header_timeout_s
            self._refuse("request_timeout", f"the headers did not arrive within {seconds:g} s (--header-timeout-s)")
        self.transport.close()

    def _refuse(self, code: str, message: str) -> None:
        if not self.transport.is_closing():
            response = error_response(RequestError(code, message))
            headers = _header_lines([*response.raw_headers, (b"connection", b"close")])
            self.transport.write(STATUS_LINE[response.status_code] + headers + b"\r\n" + response.body)
            self.transport.close()


def _header_lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers)

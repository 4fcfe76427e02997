"""HTTP/1.1 between httptools' parser and the ASGI application, in place of uvicorn's own protocol.

That one parses ahead without bound, keeps unread answers for ever, and resets a client that is still sending when it
closes. Here a connection has one request at a time, and all that it holds is known to `Clients`.
"""

import asyncio
import contextlib
from typing import Any
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from convserve.errors import ConvserveError
from convserve_service.api.responses import error_response
from convserve_service.errors import OverloadedError, RequestError
from convserve_service.server.clients import Clients, Wait
from convserve_service.server.connection import SMALL_BUFFER, Connection
from convserve_service.server.exchange import STATUS_LINES, WRITE_STEP, Exchange, message_head
from convserve_service.telemetry.access_log import request_id

MAX_HEADER_BYTES, MAX_HEADERS = 65_536, 256
READ_AHEAD = 262_144  # of a body, beyond what the application has taken
_BLANK_LINE = b"\r\n\r\n"
_ASGI = {"version": "3.0", "spec_version": "2.3"}
_TOO_LARGE = "headers_too_large", f"the headers are over the limit of {MAX_HEADER_BYTES} bytes or {MAX_HEADERS} lines"


class HttpConnection(Connection):
    def __init__(self, clients: Clients, app: ASGIApp, state: ServerState) -> None:
        super().__init__(clients)
        self._app, self.state = app, state
        self.loop: asyncio.AbstractEventLoop = asyncio.get_running_loop()
        self._parser: Any = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._head_bytes = 0  # of headers, or of what lies between or after chunks, so far
        self._in_body, self._body_bytes, self._length, self._head_length = False, 0, 0, 0
        self._expects_continue = False
        self._unparsed = b""  # pipelined behind the request under way
        self._exchange: Exchange | None = None  # until it has been answered
        self._writable: asyncio.Future[None] | None = None  # while the client is behind with reading
        self._unwritten = 0
        self._closing = False
        self.retiring = state.lame_duck  # the next answer is the last

    # What `Clients` asks.

    def wait(self) -> Wait | None:
        if self._writable:
            return Wait.READ
        if self._closing:
            return Wait.CLOSE
        if self._in_body:
            return Wait.BODY
        if self._exchange:
            return None
        return Wait.HEADERS if self._head_bytes or not self.turns else Wait.REQUEST

    def held(self) -> int:
        body = self._body_bytes if self._exchange else 0
        return self.buffers.held + (body if body > SMALL_BUFFER else 0)

    def end(self, reason: ConvserveError | None) -> None:
        if reason and not (self._writable or self._closing) and (self._in_body or self._head_bytes):
            self._refuse(reason)
        else:  # a client that has sent nothing expects nothing
            self.abort()

    # What uvicorn's server asks, when it is told to stop and then when it does.

    def retire(self, within: float) -> None:
        self.retiring = True

    def shutdown(self) -> None:
        self.retiring = True
        if not self._exchange:
            self._close(linger=False)

    # From the transport.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.state.connections.add(self)  # type: ignore[arg-type]
        self._scope = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if transport.get_extra_info("sslcontext") else "http",
            "server": (transport.get_extra_info("sockname") or ())[:2] or None,
            "root_path": "",
        }

    def connection_lost(self, exc: Exception | None) -> None:
        self.state.connections.discard(self)
        self._closing, self._parser = True, None
        self._drop_exchange()
        super().connection_lost(exc)
        self.resume_writing()

    def pause_writing(self) -> None:
        self._writable = self.loop.create_future()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable and not writable.done():
            writable.set_result(None)
        self._parse_pipelined_soon()

    def data_received(self, data: bytes) -> None:
        self.moved += len(data)
        if self._unparsed:
            data, self._unparsed = self._unparsed + data, b""
        self._parse(data)

    def _parse(self, data: bytes) -> None:
        """The parser cannot be paused, so it is fed no further than to where headers or a body may end."""
        start, size = 0, len(data)
        while start < size and not self._closing:
            if not self._in_body and (self._exchange or self._writable):
                self._unparsed = data[start:]
                break
            if self._in_body and self._length:
                end = start + self._length - self._body_bytes
            elif start == 0 and data[0] in b"\r\n" and (self._in_body or self._head_bytes):
                end = len(data[:4]) - len(data[:4].lstrip(b"\r\n"))  # the rest of a blank line
            else:
                end = data.find(_BLANK_LINE, start) + 4
                end = end if end > 3 else size
            self._head_bytes += end - start
            self._feed(memoryview(data)[start:end] if size > SMALL_BUFFER else data[start:end])
            if self._head_bytes > MAX_HEADER_BYTES:
                self._refuse(RequestError(*_TOO_LARGE))
            start = end
        if size > SMALL_BUFFER or self._unparsed or self._in_body or self._head_bytes or self.buffers.held:
            self.regulate()

    def _feed(self, piece: bytes | memoryview) -> None:
        try:
            self._parser.feed_data(piece)
        except httptools.HttpParserUpgrade:
            self._decline_upgrade()
        except httptools.HttpParserError as error:
            ours = error.__context__
            invalid = RequestError("bad_request", "this is not a valid HTTP/1.1 request")
            self._refuse(ours if isinstance(ours, ConvserveError) else invalid)

    def _decline_upgrade(self) -> None:
        """Java's HTTP client and `curl --http2` offer an upgrade with each request, and the parser then skips the
        body. So parse the request again without the offer.
        """
        kept = [header for header in self._headers if header[0] != b"upgrade"]
        if len(kept) == len(self._headers):  # CONNECT
            return self._refuse(RequestError("method_not_allowed", "this server is not a proxy"))
        head = message_head(b"%s %s HTTP/1.1" % (self._parser.get_method(), self._url), kept)
        self._parser = httptools.HttpRequestParser(self)
        self._feed(head)

    def regulate(self) -> None:
        """Count what is buffered, and read on only if there is a use for more."""
        head, untaken = (self._head_length, self._exchange.untaken) if self._exchange else (0, 0)
        self.set_reading(not self._unparsed and untaken < READ_AHEAD)
        if not self.count_buffers(self._head_bytes + head + untaken + len(self._unparsed) + self._unwritten):
            self.end(self.clients.budget.refusal())

    # From the parser.

    def on_message_begin(self) -> None:
        self._url, self._headers, self._length, self._body_bytes, self._expects_continue = b"", [], 0, 0, False

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._in_body:  # a trailer
            return
        name, value = name.lower(), value.rstrip(b" \t")
        if name == b"content-length":
            self._length = int(value)
        elif name == b"expect":
            self._expects_continue = value.lower() == b"100-continue"
        elif len(self._headers) >= MAX_HEADERS:
            raise RequestError(*_TOO_LARGE)
        self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        parser = self._parser
        if self._head_bytes > MAX_HEADER_BYTES:
            raise RequestError(*_TOO_LARGE)
        if parser.should_upgrade():
            return
        method, version, url = parser.get_method().decode(), parser.get_http_version(), httptools.parse_url(self._url)
        if self.clients.saturated and method != "GET":
            raise OverloadedError("too many connections are waiting for answers; try again shortly")
        path = url.path.decode("ascii")
        scope = self._scope.copy()
        scope["method"], scope["http_version"], scope["headers"] = method, version, self._headers
        scope["path"], scope["raw_path"] = unquote(path) if "%" in path else path, url.path
        scope["query_string"] = url.query or b""
        self._in_body, self._head_length, self._head_bytes = True, self._head_bytes, 0
        self.turns += 1
        keep_alive = version == "1.1" and parser.should_keep_alive()
        self._exchange = Exchange(self, self._app, scope, keep_alive, self._expects_continue)

    def on_body(self, piece: bytes) -> None:
        self._body_bytes += len(piece)
        self._head_bytes = 0
        if self._exchange:  # or it has been refused, and the rest of its body is passed over
            self._exchange.add(piece)

    def on_message_complete(self) -> None:
        if not self._in_body:  # an upgrade
            return
        self._in_body, self._headers, self._head_bytes = False, [], 0
        if self._exchange:
            self._exchange.complete()

    # From the exchange.

    def write(self, data: bytes) -> None:
        if self.is_open and not self._closing:
            self.moved += len(data)
            self.transport.write(data)

    async def write_in_steps(self, data: bytes) -> None:
        """No faster than the client reads, so that what it has not read is here, where it is counted."""
        for start in range(0, len(data), WRITE_STEP):
            if writable := self._writable:
                self._unwritten = len(data)
                self.regulate()
                await writable
            self.write(data[start : start + WRITE_STEP])
        self._unwritten = 0
        self.regulate()

    def answered(self, keep_alive: bool) -> None:
        self._exchange = None
        if not keep_alive:
            self._close(linger=self._in_body or bool(self._unparsed))
        elif self._unparsed:
            self._parse_pipelined_soon()
        elif self._in_body or self.buffers.held:
            self.regulate()

    def _parse_pipelined_soon(self) -> None:
        if self._unparsed:
            self.loop.call_soon(self._parse_pipelined)

    def _parse_pipelined(self) -> None:
        self.data_received(b"")
        self.regulate()

    def _refuse(self, error: ConvserveError) -> None:
        """Answer in the application's place, unless it has begun to, and close."""
        if self._exchange.unanswered if self._exchange else not self._in_body:
            response = error_response(error)
            more = [(b"x-request-id", request_id(dict(self._headers))), (b"connection", b"close")]
            headers = self.state.default_headers + response.raw_headers + more
            self.write(message_head(STATUS_LINES[response.status_code], headers) + response.body)
        self._close(linger=True)

    def _close(self, linger: bool) -> None:
        """Closing with data unread sends a reset, which can cost the client its answer. So `linger` reads on, and
        drops what comes, until the client closes.
        """
        was_closing, self._closing = self._closing, True
        self._drop_exchange()
        if not self.is_open or self.transport.is_closing():
            return
        self.regulate()
        if not linger or (self.retiring and not self._in_body):
            self.transport.close()
        elif not was_closing and self.transport.can_write_eof():
            with contextlib.suppress(OSError):
                self.transport.write_eof()

    def _drop_exchange(self) -> None:
        if self._exchange:
            self._exchange.end()
        self._exchange, self._unparsed, self._headers, self._head_bytes, self._unwritten = None, b"", [], 0, 0

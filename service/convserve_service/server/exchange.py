"""One HTTP request and its answer, as ASGI's `receive` and `send`."""

import asyncio
import time
from http import HTTPStatus
from typing import Protocol

from starlette.types import ASGIApp, Message, Scope
from uvicorn.server import ServerState

from convserve_service.errors import RequestError
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.server.clients import Clients

WRITE_STEP = 65_536
STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}


class Carrier(Protocol):
    """What an exchange needs of its HttpConnection."""

    loop: asyncio.AbstractEventLoop
    state: ServerState
    clients: Clients
    buffers: Lease
    retiring: bool

    def write(self, data: bytes) -> None: ...
    async def write_in_steps(self, data: bytes) -> None: ...
    def regulate(self) -> None: ...
    def answered(self, keep_alive: bool) -> None: ...
    def abort(self) -> None: ...


class Exchange:
    """Making one starts the application."""

    def __init__(
        self, connection: Carrier, app: ASGIApp, scope: Scope, keep_alive: bool, expects_continue: bool
    ) -> None:
        self._connection, self._scope = connection, scope
        self._keep_alive, self._expects_continue = keep_alive, expects_continue
        self._pieces: list[bytes] = []
        self.untaken = 0  # bytes of the body that have come, and that the application has not had
        self.unanswered = self._more_body = True
        self._has_news = self._ended = self._chunked = self._bodiless = False
        self._changed: asyncio.Event | None = None
        self._piece_begun = 0.0
        self._task = connection.loop.create_task(self._run(app))

    def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self.untaken += len(piece)
        self._has_news = True
        if self._changed:
            self._changed.set()

    def complete(self) -> None:
        self._more_body, self._has_news, self._expects_continue = False, True, False
        if self._changed:
            self._changed.set()

    def end(self) -> None:
        self._ended = True
        self._pieces.clear()
        if self._changed:
            self._changed.set()

    async def _run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive, self._send)
        finally:
            if not self._ended:
                self._connection.abort()

    async def _receive(self) -> Message:
        if self._expects_continue and not self._ended:
            self._expects_continue = False
            self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (self._has_news or self._ended):
            self._changed = self._changed or asyncio.Event()
            self._changed.clear()
            await self._changed.wait()
        if self._ended:
            return {"type": "http.disconnect"}
        body, self._pieces, self.untaken, self._has_news = b"".join(self._pieces), [], 0, False
        if self._connection.buffers.held:
            self._connection.regulate()
        return {"type": "http.request", "body": body, "more_body": self._more_body}

    async def _send(self, message: Message) -> None:
        if "status" in message:
            self._start = message  # it goes out with the body, which saves a system call here and one in the client
            return None
        data, more = message.get("body", b""), message.get("more_body", False)
        if more:
            return await self._send_piece(data)
        if self._ended:
            return None
        if self.unanswered and len(data) <= WRITE_STEP:
            self._connection.write(self._framed(data, last=True))
        else:
            await self._connection.write_in_steps(self._framed(data, last=True))
        if not self._ended:
            self.end()
            self._connection.answered(self._keep_alive and not self._connection.retiring)

    async def _send_piece(self, data: bytes) -> None:
        if self._ended:  # or the rest would be made for nobody
            raise RequestError("client_gone", "the client left")
        piece_s = 0 if self.unanswered else time.perf_counter() - self._piece_begun
        await self._connection.write_in_steps(self._framed(data, last=False))
        await self._connection.clients.pace(piece_s)
        self._piece_begun = time.perf_counter()

    def _framed(self, data: bytes, last: bool) -> bytes:
        head = self._answer_head() if self.unanswered else b""
        if self._bodiless:
            data = b""
        elif self._chunked:
            data = (b"%x\r\n%s\r\n" % (len(data), data) if data else b"") + (b"0\r\n\r\n" if last else b"")
        return head + data

    def _answer_head(self) -> bytes:
        connection, status = self._connection, self._start["status"]
        self.unanswered = False
        headers = connection.state.default_headers + self._start["headers"]
        # A client that is refused before "100 Continue" may send its body or not, so what comes next is unknown.
        if not self._keep_alive or self._expects_continue or connection.retiring:
            self._keep_alive = False
            headers.append((b"connection", b"close"))
        head = message_head(STATUS_LINES[status], headers)
        if self._scope["method"] == "HEAD" or status in (204, 304):
            self._bodiless = True
        elif head.find(b"\r\ncontent-length: ") < 0 and self._scope["http_version"] == "1.1":
            self._chunked = True
            return message_head(STATUS_LINES[status], [*headers, (b"transfer-encoding", b"chunked")])
        return head


def message_head(first_line: bytes, headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])

"""Puts gRPC within the same limits as HTTP. Needs the `grpc` extra.

grpcio reads a whole message into memory before it tells Python of it, from any number of calls at once, and offers
Python no limit on that. So it listens on loopback only, and clients reach it through this relay. The relay passes
HTTP/2 frames on unchanged, counts each call's message as it goes by, and can end a call at both ends.
"""

import asyncio
from typing import Any

from convserve.errors import ConvserveError
from convserve_service.api.uploads import check_length
from convserve_service.errors import OverloadedError, status_of
from convserve_service.protocols.v2.grpc_server import INFER_ROUTE, MAX_FRAME_BYTES, GrpcServer, code_of
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.server import http2
from convserve_service.server.clients import Client, Clients, Wait
from convserve_service.server.connection import SMALL_BUFFER, Connection
from convserve_service.service import Service


class GrpcRelay:
    """Make it on the running loop."""

    def __init__(self, service: Service, clients: Clients) -> None:
        self.service, self.clients = service, clients
        self.server = GrpcServer(service)
        self.connections: set[GrpcConnection] = set()

    def new_connection(self) -> "GrpcConnection":
        return GrpcConnection(self)

    async def stop(self, grace_s: float) -> None:
        await self.server.stop(grace_s)
        for _ in range(int(grace_s / 0.02)):  # the last answers are still on their way through
            if self.connections:
                await asyncio.sleep(0.02)


class _Call(Client):
    """Once a message is whole, its handler counts it."""

    def __init__(self, connection: "GrpcConnection", stream: int) -> None:
        self._connection, self.stream = connection, stream
        self._asked, self._answered = http2.Messages(), http2.Messages()
        self.lease = Lease(connection.clients.budget)
        self.has_headers = False  # from the server
        self._inflating, self._inflated = 0, 0  # which message, and its bytes so far
        self._unanswered_inflated = 0  # grpcio inflates messages on threads that may get ahead of their handlers

    def wait(self) -> Wait | None:
        if self._answered.left:
            return Wait.READ
        if self._asked.count > self._answered.count:
            return None
        return Wait.BODY if self._asked.left else Wait.CALL

    def held(self) -> int:
        return self.lease.held

    def end(self, reason: ConvserveError | None) -> None:
        self._connection.refuse(self, reason or OverloadedError("the server needed this idle call's place"))

    def from_client(self, payload: bytearray, service: Service) -> None:
        """Raises if the message is too large, or there is no room for it."""

        def count_inflated(size: int) -> None:
            self._inflated = size + (self._inflated if self._inflating == self._asked.count else 0)
            self._inflating = self._asked.count
            self._unanswered_inflated += size
            check_length(self._inflated, service.settings)
            self.lease.grow_to(self._size())

        before = self._asked.count, self._asked.length
        self._asked.read(payload, count_inflated)
        self._count_progress(payload)
        if self._asked.length > SMALL_BUFFER and before != (self._asked.count, self._asked.length):
            check_length(self._asked.length, service.settings)
            self.lease.budget.check_room(self._asked.length)
        if (size := self._size()) < self.lease.held:
            self.lease.set_to(size)
        self.lease.grow_to(size)

    def from_server(self, payload: bytearray) -> None:
        self._answered.read(payload)
        self._count_progress(payload)
        self._unanswered_inflated = 0
        self.lease.set_to(self._size())

    def _count_progress(self, payload: bytearray) -> None:
        self.moved += len(payload)
        self.turns = self._asked.count + self._answered.count

    def _size(self) -> int:
        size = self._asked.length - self._asked.left + self._unanswered_inflated + self._answered.length
        return size if size > SMALL_BUFFER else 0


class GrpcConnection(Connection):
    places = 3  # the client's socket, and both ends of the one to grpcio

    def __init__(self, relay: GrpcRelay) -> None:
        super().__init__(relay.clients)
        self._relay = relay
        self._inward, self._outward = http2.Frames(http2.PREFACE_BYTES), http2.Frames()
        self._calls: dict[int, _Call] = {}
        self._last_stream = 0
        self._backend: asyncio.Transport | None = None
        self._client_is_behind = self._backend_is_behind = False

    def wait(self) -> Wait | None:
        if self._client_is_behind:
            return Wait.READ
        if self._inward.preface_bytes:
            return Wait.HEADERS
        if self.transport.is_closing():
            return Wait.CLOSE
        return Wait.CALL if all(call.wait() for call in self._calls.values()) else None

    def held(self) -> int:
        return self.buffers.held

    def end(self, reason: ConvserveError | None) -> None:
        self.abort()

    def connection_made(self, transport: Any) -> None:
        def connected(connecting: asyncio.Task[Any]) -> None:
            if connecting.cancelled() or connecting.exception():
                self.abort()

        super().connection_made(transport)
        self._relay.connections.add(self)
        connecting = asyncio.get_running_loop().create_connection(lambda: _Backend(self), *self._relay.server.address)
        self._connecting = asyncio.create_task(connecting)
        self._connecting.add_done_callback(connected)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._relay.connections.discard(self)
        for call in list(self._calls.values()):
            self._forget(call)
        if self._backend:
            self._backend.abort()

    def pause_writing(self) -> None:
        self._client_is_behind = True
        self._regulate()

    def resume_writing(self) -> None:
        self._client_is_behind = False
        self.turns += 1
        self._regulate()

    def data_received(self, data: bytes) -> None:
        self.moved += len(data)
        for kind, _, stream, payload in self._inward.read(data):
            if kind == http2.HEADERS and stream > self._last_stream:
                self._begin(stream)
            elif (call := self._calls.get(stream)) and kind == http2.RST_STREAM:
                self._forget(call)
            elif call and kind == http2.DATA:
                try:
                    call.from_client(payload, self._relay.service)
                except ConvserveError as error:
                    self.refuse(call, error)
        self._pass_on()
        if self._backend and len(self._inward.buffer) + len(self._inward.inserted) > 2 * MAX_FRAME_BYTES:
            self.abort()  # a frame that is larger than we allow, or headers without end

    def backend_made(self, backend: asyncio.Transport) -> None:
        self._backend = backend
        if self.is_open:
            self._pass_on()
        else:
            backend.abort()

    def backend_received(self, data: bytes) -> None:
        for kind, flags, stream, payload in self._outward.read(data):
            if not (call := self._calls.get(stream)):
                continue
            if kind == http2.RST_STREAM or (kind == http2.HEADERS and flags & http2.END_STREAM):
                self._forget(call)
            elif kind == http2.HEADERS:
                call.has_headers = True
            elif kind == http2.DATA:
                call.from_server(payload)
        self._pass_on()

    def backend_is_behind(self, behind: bool) -> None:
        self._backend_is_behind = behind
        self._regulate()

    def backend_lost(self) -> None:
        if self.is_open:
            self.transport.close()

    def refuse(self, call: _Call, error: ConvserveError) -> None:
        """End the call: with this error for the client, and as cancelled for the server."""
        if call.stream not in self._calls:
            return
        self._forget(call)
        self._relay.service.metrics.routes[INFER_ROUTE].observe(status_of(error), 0)
        fields = {} if call.has_headers else {":status": "200", "content-type": "application/grpc"}
        fields |= {"grpc-status": str(code_of(error).value[0]), "grpc-message": str(error)}
        self._outward.insert(
            http2.HEADERS, http2.END_HEADERS | http2.END_STREAM, call.stream, http2.literal_headers(fields)
        )
        self._outward.insert(http2.RST_STREAM, 0, call.stream, http2.NO_ERROR.to_bytes(4, "big"))
        self._inward.insert(http2.RST_STREAM, 0, call.stream, http2.CANCEL.to_bytes(4, "big"))
        asyncio.get_running_loop().call_soon(self._pass_on)

    def _begin(self, stream: int) -> None:
        self._last_stream = stream
        self.turns += 1
        call = _Call(self, stream)
        self.clients.add(call)
        self._calls[stream] = call
        if self.clients.saturated:
            self.refuse(call, OverloadedError("too many calls are waiting for answers; try again shortly"))

    def _forget(self, call: _Call) -> None:
        del self._calls[call.stream]
        self.clients.remove(call)
        call.lease.set_to(0)

    def _pass_on(self) -> None:
        if self._backend and self.is_open:
            for frames, transport in ((self._inward, self._backend), (self._outward, self.transport)):
                if (data := frames.take()) and not transport.is_closing():
                    transport.write(data)
        self._regulate()

    def _regulate(self) -> None:
        """Neither side is read faster than the other takes it, and a client that reads nothing sends nothing."""
        if not self.is_open:
            return
        self.set_reading(bool(self._backend) and not (self._client_is_behind or self._backend_is_behind))
        if (backend := self._backend) and not backend.is_closing() and backend.is_reading() == self._client_is_behind:
            (backend.pause_reading if self._client_is_behind else backend.resume_reading)()
        unsent = self.transport.get_write_buffer_size() if self._client_is_behind else 0
        if not self.count_buffers(unsent + len(self._inward.buffer) + len(self._outward.buffer)):
            self.abort()


class _Backend(asyncio.Protocol):
    """The connection to grpcio, on behalf of one client."""

    def __init__(self, front: GrpcConnection) -> None:
        self._front = front

    def connection_made(self, transport: Any) -> None:
        self._front.backend_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._front.backend_lost()

    def data_received(self, data: bytes) -> None:
        self._front.backend_received(data)

    def pause_writing(self) -> None:
        self._front.backend_is_behind(True)

    def resume_writing(self) -> None:
        self._front.backend_is_behind(False)

"""What HTTP and gRPC connections have in common, from the accepted socket to its end."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable
from typing import Any

from convserve_service.scheduling.memory_budget import Lease
from convserve_service.scheduling.memory_plan import BUFFERS_MB
from convserve_service.server.clients import Client, Clients

SMALL_BUFFER = 16_384  # is part of what any connection may cost, and is not counted against the budget
ACCEPTS_AT_ONCE = 32


class Connection(Client, asyncio.Protocol):
    """It counts as a client from before its TLS handshake, which a client can also leave unfinished."""

    transport: asyncio.Transport

    def __init__(self, clients: Clients) -> None:
        self.clients, self.buffers = clients, Lease(clients.budget)
        self.is_open = False
        self._reading = True
        self._on_closed: Callable[[], object] | None = None

    def adopt(self, client: socket.socket, tls: ssl.SSLContext | None, on_closed: Callable[[], object] | None) -> None:
        def opened(opening: asyncio.Task[Any]) -> None:
            if opening.cancelled() or opening.exception():  # a failed handshake, or a client that has already gone
                client.close()
                self.connection_lost(None)

        self._on_closed = on_closed
        self.clients.add(self)
        with contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._opening = asyncio.create_task(self._open(client, tls))
        self._opening.add_done_callback(opened)

    async def _open(self, client: socket.socket, tls: ssl.SSLContext | None) -> None:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: self, client, ssl=tls)

    def connection_made(self, transport: Any) -> None:
        self.transport, self.is_open = transport, True
        transport.set_write_buffer_limits(SMALL_BUFFER)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        self.clients.remove(self)
        self.buffers.set_to(0)
        on_closed, self._on_closed = self._on_closed, None
        if on_closed:
            on_closed()

    def abort(self) -> None:
        if self.is_open:
            self.is_open = False
            self.transport.abort()
        else:
            self._opening.cancel()

    def set_reading(self, reading: bool) -> None:
        if reading != self._reading and self.is_open and not self.transport.is_closing():
            self._reading = reading
            (self.transport.resume_reading if reading else self.transport.pause_reading)()

    def count_buffers(self, size: int) -> bool:
        """Count `size` bytes that are in memory already. False if so many others are that these cannot stay."""
        grew, budget = size > max(SMALL_BUFFER, self.buffers.held), self.buffers.budget
        self.buffers.set_to(size if size > SMALL_BUFFER else 0)
        return not grew or budget.used - size <= budget.limit + BUFFERS_MB * 1e6


class Acceptor:
    """Hands each connection of a listening socket to `adopt`, until it is closed."""

    def __init__(self, listener: socket.socket, adopt: Callable[[socket.socket], object]) -> None:
        listener.setblocking(False)
        self._task = asyncio.create_task(self._accept(listener, adopt))
        self._task.add_done_callback(lambda _: listener.close())

    def close(self) -> None:
        self._task.cancel()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._task])

    @staticmethod
    async def _accept(listener: socket.socket, adopt: Callable[[socket.socket], object]) -> None:
        while True:
            try:
                adopt((await asyncio.get_running_loop().sock_accept(listener))[0])
                for _ in range(ACCEPTS_AT_ONCE):  # one in each turn of a busy loop would not keep up
                    adopt(listener.accept()[0])
                await asyncio.sleep(0)
            except BlockingIOError:
                pass
            except OSError:  # the client gave up first, or files are short until those being closed are gone
                await asyncio.sleep(0.01)

"""One process under the supervisor. It loads what it is told to, and serves the connections that it is handed."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from multiprocessing.connection import Connection
from types import FrameType
from typing import NamedTuple, NoReturn

from convserve_service.models.store import Catalog, ModelStore
from convserve_service.server.connection import ACCEPTS_AT_ONCE
from convserve_service.server.http_server import HttpServer
from convserve_service.service import Service
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
HEARTBEAT_S = 0.25


class Serve(NamedTuple):
    """The order to start serving. The reply is the number of lanes."""

    catalog: Catalog
    settings: Settings  # as planned
    cores: int


class _SupervisedServer(HttpServer):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """One Ctrl-C comes twice, from the terminal and from the supervisor, so only the supervisor forces an end."""
        self.stop(drain=sig != signal.SIGINT)


class Worker:
    """Any other order on `control` is a method of the store with its arguments. The reply is its result or error."""

    def __init__(self, counters: SharedCounters, store: ModelStore) -> None:
        self._counters, self._store = counters, store
        self.closed_slot = counters.new_gauge()  # connections that a worker has finished with
        self.heartbeat_slot = counters.new_gauge()

    def run(self, number: int, control: Connection, handed: socket.socket) -> NoReturn:
        """In the forked process, with the stop signals blocked."""
        self._counters.take_row(number)
        self._control, self._handed = control, handed
        if order := self._obey():
            try:
                self._store.warm_up(order.cores)
                self._store.publish(order.catalog)
                self._service = Service(order.settings, self._counters, self._store)
                self._server = _SupervisedServer(self._service, self._on_ready)
                self._server.run([])
            except Exception as error:
                control.send(error)
        os._exit(0)  # a stuck lane must not hold up the end

    def _obey(self) -> Serve | None:
        """Until the order to serve, or until the supervisor has gone."""
        with contextlib.suppress(EOFError, ConnectionError):
            while not isinstance(order := self._control.recv(), Serve):
                method, *arguments = order
                try:
                    self._control.send(method(self._store, *arguments))
                except Exception as error:
                    self._control.send(error)
            return order
        return None

    def _on_ready(self) -> None:
        self._control.send(self._service.lanes)
        threading.Thread(target=self._obey, name="orders", daemon=True).start()
        self._handed.setblocking(False)
        asyncio.get_running_loop().add_reader(self._handed, self._receive)
        self._beat()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _beat(self) -> None:
        self._counters.own[self.heartbeat_slot] += 1
        asyncio.get_running_loop().call_later(HEARTBEAT_S, self._beat)

    def _receive(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for _ in range(ACCEPTS_AT_ONCE):
                port, descriptors, _, _ = socket.recv_fds(self._handed, 1, 1)
                if not port:  # the supervisor is gone
                    asyncio.get_running_loop().remove_reader(self._handed)
                    return self._server.stop(drain=False)
                if descriptors:
                    self._server.adopt(port[0], socket.socket(fileno=descriptors[0]), self._count_closed)
                else:  # this process is at its limit of open files
                    self._count_closed()

    def _count_closed(self) -> None:
        self._counters.own[self.closed_slot] += 1

"""One process under the supervisor. It loads what it is told to, and serves the connections that it is handed."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from convserve_service.models.store import Catalog, ModelStore
from convserve_service.server.uvicorn_protocol import HttpServer
from convserve_service.service import Service
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Serve(NamedTuple):
    """The order to start serving. The reply is the number of lanes."""

    catalog: Catalog
    cores: int
    workers: int


class Worker:
    """Any other order on `control` is a method of the store with its arguments. The reply is its result or error."""

    def __init__(self, settings: Settings, counters: SharedCounters, store: ModelStore) -> None:
        self._settings, self._counters, self._store = settings, counters, store
        self.closed_slot = counters.new_gauge()  # connections that a worker has finished with
        self._adoptions: set[asyncio.Task[None]] = set()

    def run(self, number: int, control: Connection, handed: socket.socket) -> NoReturn:
        """In the forked process, with the stop signals blocked."""
        self._counters.take_row(number)
        self._control, self._handed = control, handed
        if order := self._obey():
            try:
                self._store.warm_up(order.cores)
                self._store.publish(order.catalog)
                self._service = Service(self._settings, self._counters, self._store, order.workers)
                self._server = HttpServer(self._service, self._on_ready)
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
        asyncio.get_running_loop().add_reader(self._handed, self._receive)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _receive(self) -> None:
        message, descriptors, _, _ = socket.recv_fds(self._handed, 1, 1)
        if not message:  # the supervisor is gone
            asyncio.get_running_loop().remove_reader(self._handed)
            self._server.handle_exit(signal.SIGINT, None)
        elif not descriptors:  # this process is at its limit of open files
            self._count_closed()
        else:
            adoption = asyncio.create_task(self._server.adopt(socket.socket(fileno=descriptors[0])))
            self._adoptions.add(adoption)
            adoption.add_done_callback(self._adoptions.discard)
            adoption.add_done_callback(self._count_closed)

    def _count_closed(self, _: object = None) -> None:
        self._counters.own[self.closed_slot] += 1

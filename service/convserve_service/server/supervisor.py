"""Several processes, for models so light that one Python process cannot keep the cores busy. Linux only.

The supervisor accepts each connection and hands it to the worker that has fewest. Left to share a socket, the
workers would split kept-alive connections by luck. They are forked, so they share the weights and the counters.
"""

import asyncio
import contextlib
import gc
import logging
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import uvicorn

from convserve_service.errors import InternalError
from convserve_service.server.startup import HttpServer
from convserve_service.service import Service

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

logger = logging.getLogger("convserve")


@dataclass
class _Worker:
    number: int
    pid: int
    channel: socket.socket  # connections go down it; one byte comes back when ready; it closes when either side dies
    ready: bool = False
    handed: int = 0


class Supervisor:
    def __init__(self, config: uvicorn.Config, service: Service, listener: socket.socket) -> None:
        self._config, self._service, self._listener = config, service, listener
        self._closed_slot = service.counters.new_gauge()  # connections that a worker has finished with
        self._workers: dict[int, _Worker] = {}
        self._events = selectors.DefaultSelector()
        self._stop_accepting_at: float | None = None

    def run(self, on_ready: Callable[[], None]) -> None:
        """Supervise until told to stop and every worker has ended. A worker that dies is replaced."""
        for stop_signal in STOP_SIGNALS:
            signal.signal(stop_signal, self._stop)
        gc.freeze()  # or each worker's collector would write to, and so copy, the pages that they share
        for number in range(self._service.workers):
            self._start(number)
        while self._workers and not all(worker.ready for worker in self._workers.values()):
            self._wait()
        self._listener.setblocking(False)
        self._events.register(self._listener, selectors.EVENT_READ)
        if self._stop_accepting_at is None:
            on_ready()
        while self._workers:
            self._wait()

    def _stop(self, stop_signal: int, _: FrameType | None) -> None:
        # A little before the workers stop, so that each connection handed over is still served.
        delay_s = self._config.timeout_lame_duck - 0.2 if stop_signal == signal.SIGTERM else 0
        self._stop_accepting_at = self._stop_accepting_at or time.monotonic() + delay_s
        for worker in list(self._workers.values()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, stop_signal)

    def _wait(self) -> None:
        for key, _ in self._events.select():
            if key.data is not None:
                self._hear_from(key.data)
            elif self._stop_accepting_at is None or time.monotonic() < self._stop_accepting_at:
                self._hand_over()
            else:
                self._events.unregister(self._listener)
                self._listener.close()

    def _hand_over(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # the client gave up first
            return
        rows = self._service.counters.rows

        def load(worker: _Worker) -> tuple[float, int]:
            return worker.handed - rows[worker.number][self._closed_slot], worker.handed

        with connection:
            for worker in sorted(self._workers.values(), key=load):
                with contextlib.suppress(OSError):  # that worker is dead or hopelessly behind
                    socket.send_fds(worker.channel, [b"."], [connection.fileno()])
                    worker.handed += 1
                    return

    def _hear_from(self, worker: _Worker) -> None:
        with contextlib.suppress(ConnectionResetError):
            if worker.channel.recv(1):
                worker.ready = True
                return
        self._events.unregister(worker.channel)
        worker.channel.close()
        del self._workers[worker.number]
        status = os.waitstatus_to_exitcode(os.waitpid(worker.pid, 0)[1])
        self._service.counters.clear_gauges(worker.number)
        if self._stop_accepting_at is None:
            if not worker.ready:  # a replacement would fail in the same way; the other workers follow us out
                raise InternalError(f"a worker process ended with status {status} while starting")
            logger.error("a worker process ended with status %d, and is being replaced", status)
            self._start(worker.number)

    def _start(self, number: int) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the worker is on the list, and has its own
        if self._stop_accepting_at is None:
            if (pid := os.fork()) == 0:
                ours.close()
                self._become_worker(number, theirs)
            ours.setblocking(False)
            self._workers[number] = _Worker(number, pid, ours)
            self._events.register(ours, selectors.EVENT_READ, self._workers[number])
        theirs.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _become_worker(self, number: int, channel: socket.socket) -> NoReturn:
        try:
            self._events.close()
            for inherited in (self._listener, *(worker.channel for worker in self._workers.values())):
                inherited.close()
            self._service.counters.take_row(number)
            self._service.start()
            _WorkerServer(self._config, self._service, channel, self._closed_slot).run([])
        except BaseException:
            logger.exception("a worker process failed")
            os._exit(1)
        os._exit(0)  # never return into the supervisor's code


class _WorkerServer(HttpServer):
    """A server with no socket of its own: its connections come from the supervisor."""

    def __init__(self, config: uvicorn.Config, service: Service, channel: socket.socket, closed_slot: int) -> None:
        super().__init__(config, service, self._open_channel)
        self._channel, self._closed_slot = channel, closed_slot
        self._adoptions: set[asyncio.Task[None]] = set()

    def _open_channel(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        asyncio.get_running_loop().add_reader(self._channel, self._receive)
        self._channel.send(b".")

    def _receive(self) -> None:
        try:
            message, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        except ConnectionResetError:
            message = b""
        if not message:  # the supervisor is gone
            asyncio.get_running_loop().remove_reader(self._channel)
            self.handle_exit(signal.SIGINT, None)
        elif not descriptors:  # this process is at its limit of open files
            self._count_closed()
        else:
            adoption = asyncio.create_task(self._adopt(socket.socket(fileno=descriptors[0])))
            self._adoptions.add(adoption)
            adoption.add_done_callback(self._adoptions.discard)

    async def _adopt(self, client: socket.socket) -> None:
        connection_class: Any = self.config.http_protocol_class
        connection = connection_class(config=self.config, server_state=self.server_state, app_state={})
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, client, ssl=self.config.ssl)
            await connection.closed.wait()
        except OSError:  # a failed TLS handshake, or a client that has already gone
            client.close()
        finally:
            self._count_closed()

    def _count_closed(self) -> None:
        self.service.counters.own[self._closed_slot] += 1

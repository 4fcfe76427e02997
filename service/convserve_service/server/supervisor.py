"""The parent of the worker processes. Linux only.

It never loads a model, as engines start threads, and a process that has them cannot safely fork. The first worker
loads and times the models, which decides how many more there are. The supervisor watches the folders for all of them,
and hands each connection to the worker that has fewest: left to share a socket, they would split kept-alive
connections by luck.
"""

import contextlib
import gc
import logging
import math
import multiprocessing
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.context import ForkProcess
from pathlib import Path
from types import FrameType
from typing import Any

from convserve.errors import ConvserveError
from convserve_service.errors import InternalError
from convserve_service.models.discovery import ModelFile
from convserve_service.models.store import Catalog, Entry, ModelStore
from convserve_service.models.watcher import ModelWatcher, WorkerEndedError
from convserve_service.server.process_count import cores_of, process_count
from convserve_service.server.worker import STOP_SIGNALS, Serve, Worker
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters

RETRY_S = 2.0  # between attempts to replace a worker

logger = logging.getLogger("convserve")


@dataclass
class _Child:
    number: int
    process: ForkProcess
    control: Connection
    channel: socket.socket  # connections go down it
    ready: bool = False
    handed: int = 0


class Supervisor:
    """To the watcher, it is one store that stands for those of all workers."""

    def __init__(self, paths: Sequence[Path], settings: Settings, cores: int, listener: socket.socket) -> None:
        self._settings, self._cores, self._listener = settings, cores, listener
        self._counters = SharedCounters(settings.workers or cores)
        self._store = ModelStore(settings, self._counters)  # stays empty here
        self._worker = Worker(settings, self._counters, self._store)
        self._watcher = ModelWatcher(paths, self, settings.poll_s)
        self._children: list[_Child] = []
        self._children_lock = threading.Lock()  # a fork during a hand-over would hold that connection open for ever
        self._stop_signal, self._stop_accepting_at = 0, math.inf

    def run(self, on_ready: Callable[[Catalog, list[int]], None]) -> None:
        """Until told to stop and every worker has ended. `on_ready` gets the models, and each worker's lanes."""
        gc.freeze()  # or each worker's collector would write to, and so copy, the pages that they share
        try:
            first = self._fork(0)
            self._watcher.load_all()
            self._count = process_count(self._watcher.catalog.entries, self._cores, self._settings.workers)
            lanes = self._start_serving([first, *map(self._fork, range(1, self._count))])
            for stop_signal in STOP_SIGNALS:
                signal.signal(stop_signal, self._stop)
            threading.Thread(target=self._accept, name="accept", daemon=True).start()
            on_ready(self._watcher.catalog, lanes)
            self._supervise()
        finally:
            self._stop_accepting_at = 0
            for child in list(self._children):
                self._end(child)

    def load(self, file: ModelFile, block: int) -> Entry:
        entry: Entry = _ask(self._children[:1], lambda _: (ModelStore.load, file, block))[0]
        return entry

    def publish(self, catalog: Catalog) -> None:
        self._tell_all(ModelStore.stage, catalog)
        self._store.switch_to(catalog)
        self._tell_all(ModelStore.drop_unlisted)

    def free_memory(self) -> None:
        self._tell_all(ModelStore.free_memory)

    def _tell_all(self, *order: object) -> None:
        with contextlib.suppress(WorkerEndedError):  # its replacement will catch up
            _ask(self._children, lambda _: order)

    def _start_serving(self, children: list[_Child]) -> list[int]:
        catalog, count = self._watcher.catalog, self._count
        lanes = _ask(children, lambda child: Serve(catalog, cores_of(child.number, count, self._cores), count))
        for child in children:
            child.ready = True
        return lanes

    def _supervise(self) -> None:
        next_attempt = 0.0
        while self._children:
            polls = self._watcher.has_folders and not self._stop_signal
            ended = wait(
                [child.process.sentinel for child in self._children], self._settings.poll_s if polls else RETRY_S
            )
            for child in [child for child in self._children if child.process.sentinel in ended]:
                status, next_attempt = self._end(child), 0
                if not self._stop_signal:
                    logger.error("a worker process ended with status %s, and is being replaced", status)
            if len(self._children) < self._count and time.monotonic() >= next_attempt:
                self._replace_missing()
                next_attempt = time.monotonic() + RETRY_S
            if polls and not ended and not self._stop_signal:
                self._watcher.poll()
        if not self._stop_signal:
            raise InternalError("no worker process is left; the log has the cause")

    def _replace_missing(self) -> None:
        for number in set(range(self._count)) - {child.number for child in self._children}:
            if self._stop_signal:
                return
            child = self._fork(number)
            try:
                self._start_serving([child])
            except ConvserveError as error:  # such as a model's file that is gone; the others still have the model
                logger.error("a worker process could not start: %s", error)
                self._end(child)

    def _stop(self, stop_signal: int, _: FrameType | None) -> None:
        # A little before the workers stop, so that each connection handed over is still served.
        delay_s = self._settings.drain_delay_s - 0.2 if stop_signal == signal.SIGTERM else 0
        self._stop_signal, self._stop_accepting_at = (
            stop_signal,
            min(self._stop_accepting_at, time.monotonic() + delay_s),
        )
        for child in list(self._children):
            self._pass_on_stop(child)

    def _pass_on_stop(self, child: _Child) -> None:
        if self._stop_signal and child.process.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.process.pid, self._stop_signal)

    def _accept(self) -> None:
        self._listener.setblocking(False)
        while select.select([self._listener], [], []) and time.monotonic() < self._stop_accepting_at:
            with self._children_lock, contextlib.suppress(OSError):  # the client gave up first
                self._hand_over(self._listener.accept()[0])
        self._listener.close()

    def _hand_over(self, connection: socket.socket) -> None:
        def load(child: _Child) -> tuple[bool, float, int]:
            closed = self._counters.rows[child.number][self._worker.closed_slot]
            return not child.ready, child.handed - closed, child.handed

        with connection:
            for child in sorted(self._children, key=load):
                with contextlib.suppress(OSError):  # that worker is dead or hopelessly behind
                    socket.send_fds(child.channel, [b"."], [connection.fileno()])
                    child.handed += 1
                    return

    def _fork(self, number: int) -> _Child:
        control, their_control = multiprocessing.Pipe()
        channel, their_channel = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        channel.setblocking(False)

        def become_worker() -> None:
            self._listener.close()
            for each in (child, *self._children):
                each.control.close()
                each.channel.close()
            self._worker.run(number, their_control, their_channel)

        child = _Child(number, ForkProcess(target=become_worker), control, channel)
        with their_control, their_channel, self._children_lock:
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # for the worker, until it has its own handlers
            child.process.start()
            self._children.append(child)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._pass_on_stop(child)
        return child

    def _end(self, child: _Child) -> int | None:
        """Its exit status."""
        with self._children_lock:
            self._children.remove(child)
        child.process.kill()
        child.process.join()
        child.control.close()
        child.channel.close()
        self._counters.clear_gauges(child.number)
        return child.process.exitcode


def _ask(children: list[_Child], order_for: Callable[[_Child], object]) -> list[Any]:
    """The replies, which the workers make at the same time. An error that one sends is raised before one's end is."""
    for child in children:
        with contextlib.suppress(ConnectionError):
            child.control.send(order_for(child))
    replies, ended = [], None
    for child in children:
        try:
            replies.append(child.control.recv())
        except (EOFError, ConnectionError):
            child.process.join()
            ended = WorkerEndedError(f"a worker process ended with status {child.process.exitcode} while loading")
    if error := next((reply for reply in replies if isinstance(reply, Exception)), ended):
        raise error
    return replies

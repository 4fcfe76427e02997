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
from convserve_service.models.store import Catalog, Entry, ModelStore, NotNowError
from convserve_service.models.watcher import ModelWatcher, WorkerEndedError
from convserve_service.scheduling.memory_plan import plan_memory
from convserve_service.server.http_server import FORCED_EXIT_STATUS
from convserve_service.server.process_count import cores_of, process_count
from convserve_service.server.worker import HEARTBEAT_S, STOP_SIGNALS, Serve, Worker
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters

RETRY_S = 2.0  # between attempts to replace a worker
MOST_DEATHS = 5  # of replacements, in a row, while no other worker serves
# How long a worker's event loop may stand still before it gets no more connections, and before it is killed.
LATE_S, LEAST_FROZEN_S = 1.0, 10.0
STARTING_S = 600.0  # the same for a replacement that is loading its models

logger = logging.getLogger("convserve")


@dataclass
class _Child:
    number: int
    process: ForkProcess
    control: Connection
    channel: socket.socket  # connections go down it
    ready: bool = False
    handed: int = 0
    heartbeat: float = 0
    silent_s: float = 0


class Supervisor:
    """To the watcher, it is one store that stands for those of all workers."""

    def __init__(self, paths: Sequence[Path], settings: Settings, cores: int, listeners: list[socket.socket]) -> None:
        self._settings, self._cores, self._listeners = settings, cores, listeners
        self._counters = SharedCounters(settings.workers or cores)
        self._store = ModelStore(settings, self._counters)  # stays empty here
        self._worker = Worker(self._counters, self._store)
        self._watcher = ModelWatcher(paths, self, settings.poll_s)
        self._children: list[_Child] = []
        self._children_lock = threading.Lock()  # a fork during a hand-over would hold that connection open for ever
        self._stop_signal, self._stop_accepting_at = 0, math.inf
        self._deaths = 0

    def run(self, on_ready: Callable[[Catalog, list[int], Sequence[str]], None]) -> None:
        """Until told to stop and every worker has ended. `on_ready` gets the models, each worker's lanes, and notes."""
        gc.freeze()  # or each worker's collector would write to, and so copy, the pages that they share
        try:
            first = self._fork(0)
            self._watcher.load_all()
            entries, asked = self._watcher.catalog.entries, self._settings.workers
            plan = plan_memory(self._settings, entries, self._cores, lambda cores: process_count(entries, cores, asked))
            self._settings, self._count = plan.settings, plan.settings.workers or 1
            lanes = self._start_serving([first, *map(self._fork, range(1, self._count))])
            for stop_signal in STOP_SIGNALS:
                signal.signal(stop_signal, self._stop)
            threading.Thread(target=self._accept, name="accept", daemon=True).start()
            threading.Thread(target=self._watch_heartbeats, name="heartbeats", daemon=True).start()
            on_ready(self._watcher.catalog, lanes, plan.notes)
            self._supervise()
        finally:
            self._stop_accepting_at = 0
            for child in list(self._children):
                self._end(child)

    def load(self, file: ModelFile, block: int) -> Entry:
        entry: Entry = _ask(self._children[:1], lambda _: (ModelStore.load, file, block))[0]
        return entry

    def publish(self, catalog: Catalog) -> None:
        self._tell_all(ModelStore.prepare, catalog)
        self._store.switch_to(catalog)
        self._tell_all(ModelStore.drop_unlisted)

    def free_memory(self) -> None:
        self._tell_all(ModelStore.free_memory)

    def _tell_all(self, *order: object) -> None:
        with contextlib.suppress(WorkerEndedError):  # its replacement will catch up
            _ask(self._children, lambda _: order)

    def _start_serving(self, children: list[_Child]) -> list[int]:
        catalog, settings, cores = self._watcher.catalog, self._settings, self._settings.cores or 1
        lanes = _ask(children, lambda child: Serve(catalog, settings, cores_of(child.number, self._count, cores)))
        for child in children:
            child.silent_s, child.ready = 0, True
        return lanes

    def _supervise(self) -> None:
        next_attempt = 0.0
        while self._children or (0 < self._deaths < MOST_DEATHS and not self._stop_signal):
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
            if polls and not ended and self._children and not self._stop_signal:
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
                self._deaths = 0
            except ConvserveError as error:  # such as a model's file that is gone; the others still have the model
                logger.error("a worker process could not start: %s", error)
                self._end(child)
                may_pass = isinstance(error, WorkerEndedError | NotNowError)
                self._deaths = 0 if not may_pass else 1 if self._children else self._deaths + 1

    def _watch_heartbeats(self) -> None:
        """On a thread, as the main one may be waiting for the very worker that is frozen.

        It counts its own turns, not the time, so that a pause of the whole container is no worker's fault.
        """
        while True:
            time.sleep(HEARTBEAT_S)
            with self._children_lock:
                for child in self._children:
                    heartbeat, child.heartbeat = child.heartbeat, self._read(child, self._worker.heartbeat_slot)
                    child.silent_s = child.silent_s + HEARTBEAT_S if child.heartbeat == heartbeat else 0
                    limit_s = max(LEAST_FROZEN_S, self._settings.run_timeout_s) if child.ready else STARTING_S
                    if limit_s <= child.silent_s < limit_s + HEARTBEAT_S:
                        logger.error("a worker process has been frozen for %g s, and is being killed", limit_s)
                        child.process.kill()

    def _read(self, child: _Child, slot: int) -> float:
        return self._counters.rows[child.number][slot]

    def _stop(self, stop_signal: int, _: FrameType | None) -> None:
        if self._stop_signal and stop_signal == signal.SIGINT:
            raise SystemExit(FORCED_EXIT_STATUS)  # `run` kills the workers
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
        for listener in self._listeners:
            listener.setblocking(False)
        while (waiting := select.select(self._listeners, [], [])[0]) and time.monotonic() < self._stop_accepting_at:
            with contextlib.suppress(OSError):  # the client gave up first
                for listener in waiting:
                    self._hand_over(listener)
        for listener in self._listeners:
            listener.close()

    def _hand_over(self, listener: socket.socket) -> None:
        """While no worker can take a connection, it waits in the backlog."""

        def load(child: _Child) -> tuple[bool, float, int]:
            closed = self._read(child, self._worker.closed_slot)
            return child.silent_s >= LATE_S, child.handed - closed, child.handed

        with self._children_lock:
            channels = select.select([], [child.channel for child in self._children if child.ready], [], 0)[1]
            if takers := sorted((child for child in self._children if child.channel in channels), key=load):
                with listener.accept()[0] as connection:
                    for child in takers:
                        with contextlib.suppress(OSError):  # that worker has just died
                            socket.send_fds(
                                child.channel, [bytes([self._listeners.index(listener)])], [connection.fileno()]
                            )
                            child.handed += 1
                            return
        time.sleep(0.005)

    def _fork(self, number: int) -> _Child:
        control, their_control = multiprocessing.Pipe()
        channel, their_channel = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        channel.setblocking(False)

        def become_worker() -> None:
            for listener in self._listeners:
                listener.close()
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

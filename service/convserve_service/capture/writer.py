"""Chooses the images to keep, and writes them on a thread. A request never waits for it, and never hears of it."""

import contextlib
import io
import logging
import math
import queue
import random
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from prometheus_client.core import CounterMetricFamily, Metric

from convserve.datasets.captures import spelled
from convserve.imaging.frames import format_of
from convserve.runtime.answer import Answer, Prediction
from convserve_service.capture.folder import CaptureFolder
from convserve_service.errors import OverloadedError
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.lane import Input
from convserve_service.scheduling.memory_budget import MemoryBudget
from convserve_service.scheduling.memory_plan import CAPTURE_MB
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters

MOST_WAITING = 1024  # images, in each process
MOST_IN_TURN = 64  # so that the other processes get theirs
GATHER_S = 0.05  # before a turn; waking for each image would cost more than writing it
# When the model doubts everything, writing it all would take the cores from the answers. So after a burst the thread
# rests for long enough to keep to its share of one core, and the images that then find no room are dropped.
CPU_SHARE, BURST_CPU_S = 0.02, 0.25
FLUSH_S = 5.0
REPORT_EVERY_S = 60.0
OUTCOMES = ("kept", "duplicate", "dropped", "failed")
_SUFFIXES = {"JPEG": ".jpg", "HEIF": ".heic"}

logger = logging.getLogger("convserve")


class _Waiting(NamedTuple):
    """It refers to neither the model nor the answer, which would keep weights and a whole batch's outputs alive."""

    image: Input
    size: int
    time: float
    request_id: bytes
    model: str
    version: str
    best: Prediction
    labels: list[str] | None
    decision: str | None
    distance: float | None


class CaptureWriter:
    def __init__(self, root: Path, settings: Settings, counters: SharedCounters) -> None:
        self._root, self._limit_bytes = root, settings.capture_mb * 1e6
        self._share, self._counters = settings.capture_share, counters
        self._slots = {outcome: counters.new_counters(1) for outcome in OUTCOMES}
        # Not the uploads' budget, or a disk that hangs would have requests refused.
        self._budget = MemoryBudget(counters, CAPTURE_MB, "capture")
        self._waiting: queue.SimpleQueue[_Waiting | None] = queue.SimpleQueue()  # None only wakes the thread
        self._stopping, self._reported_at = threading.Event(), -math.inf
        self._start()

    def offer(self, model: ServedModel, image: Input, answer: Answer, decision: str | None, request_id: bytes) -> None:
        """On the event loop. `decision` is the one that the client gets."""
        doubted = decision in ("review", "unknown")
        if not doubted and random.random() >= self._share:
            return None
        size = len(image) if isinstance(image, bytes) else image.nbytes
        room = 1 if doubted else 0.5  # at a high rate, the random share alone would fill the queue
        if self._waiting.qsize() >= room * MOST_WAITING or self._budget.used + size > room * self._budget.limit:
            return self._count("dropped")
        try:
            self._budget.take(size)
        except OverloadedError:
            return self._count("dropped")
        try:
            if not self._thread.is_alive():  # after a fork, or a flush
                self._start()
            image = image if isinstance(image, bytes) else image.copy()  # a view would keep its whole tensor alive
        except (MemoryError, RuntimeError):  # there is no memory, or no thread, to be had
            self._budget.count(-size)
            return self._count("dropped")
        given = answer[0], answer.labels, decision, answer.distance
        self._waiting.put(_Waiting(image, size, time.time(), request_id, model.name, model.version, *given))

    def stop(self) -> None:
        """Let the thread write what waits, and end. It waits for nothing, so a finaliser may call it."""
        self._stopping.set()
        self._waiting.put(None)

    def flush(self) -> None:
        self.stop()
        self._thread.join(FLUSH_S)

    def outcomes(self) -> dict[str, float]:
        return {outcome: self._counters.total(slot) for outcome, slot in self._slots.items()}

    def _count(self, outcome: str) -> None:
        """Only the event loop counts `dropped`, and only the thread the others, so no lock is needed."""
        self._counters.own[self._slots[outcome]] += 1

    def _start(self) -> None:
        self._stopping.clear()
        thread = threading.Thread(target=self._run, name="capture", daemon=True)
        thread.start()
        self._thread = thread

    def _run(self) -> None:
        rested_at = -math.inf
        with contextlib.closing(CaptureFolder(self._root, self._limit_bytes)) as folder:
            self._write(folder, [])  # a folder that cannot be written is then reported at start-up
            while not (self._stopping.is_set() and self._waiting.empty()):
                batch = [self._waiting.get()]
                gather_s = GATHER_S if self._waiting.qsize() < MOST_IN_TURN else 0
                self._stopping.wait(max(gather_s, rested_at - time.monotonic()))
                batch += [self._waiting.get() for _ in range(min(self._waiting.qsize(), MOST_IN_TURN - 1))]
                started = time.thread_time()
                self._write(folder, [each for each in batch if each])
                del batch
                rested_at = max(rested_at, time.monotonic() - BURST_CPU_S / CPU_SHARE)
                rested_at += (time.thread_time() - started) / CPU_SHARE

    def _write(self, folder: CaptureFolder, batch: list[_Waiting]) -> None:
        done = 0
        try:
            with folder.turn():
                for waiting in batch:
                    self._count(self._keep(folder, waiting))
                    done += 1
        except Exception as error:  # the thread must outlive any fault
            self._report(error)
            for _ in batch[done:]:
                self._count("failed")
        finally:
            self._budget.count(-sum(waiting.size for waiting in batch))

    def _keep(self, folder: CaptureFolder, waiting: _Waiting) -> str:
        """The outcome."""
        content, best, labels = _as_file(waiting.image), waiting.best, waiting.labels
        kind = format_of(content) or ""
        facts = {
            "time": datetime.fromtimestamp(waiting.time, UTC).isoformat(timespec="milliseconds"),
            "request_id": waiting.request_id.decode(),
            "model": waiting.model,
            "version": waiting.version,
            "label": best.label,
            "probability": best.probability,
            "decision": waiting.decision,
        }
        facts |= {name: value for name in ("labels", "distance") if (value := getattr(waiting, name)) is not None}
        names = spelled([waiting.model]), spelled([best.label] if labels is None else sorted(labels))
        try:
            is_new = folder.keep(content, _SUFFIXES.get(kind, f".{kind.lower()}"), *names, facts)
        except OSError as error:
            self._report(error)
            return "failed"
        return "kept" if is_new else "duplicate"

    def _report(self, error: Exception) -> None:
        """Not once for each outage, as on a disk that is nearly full every large image is one."""
        if time.monotonic() >= self._reported_at + REPORT_EVERY_S:
            self._reported_at = time.monotonic()
            cause = None if isinstance(error, OSError | MemoryError) else error
            logger.error("images cannot be captured in %s, and serving goes on: %s", self._root, error, exc_info=cause)


def capture_family(writer: CaptureWriter | None) -> Metric:
    family = CounterMetricFamily("convserve_captures", "Images chosen for the capture folder.", labels=["outcome"])
    for outcome, count in (writer.outcomes() if writer else dict.fromkeys(OUTCOMES, 0.0)).items():
        family.add_metric([outcome], count)
    return family


def _as_file(image: Input) -> bytes:
    """The client's own bytes, or a PNG of the pixels that a v2 client sent."""
    if isinstance(image, bytes):
        return image
    file = io.BytesIO()
    Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(file, "PNG", compress_level=1)
    return file.getvalue()

"""Dynamic batching. A lane takes whatever is queued when it comes free, so an idle server adds no wait.

All bookkeeping happens on the event loop, without locks; only `Lanes.process` runs on other threads.
"""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TYPE_CHECKING

from convserve.errors import ImageError
from convserve.imaging import jpeg
from convserve.runtime.classifier import BATCH_WORK_S
from convserve.runtime.memory import release_freed_memory
from convserve_service.errors import InternalError
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.lane import BatchResult, Input, Lanes, View
from convserve_service.scheduling.memory_budget import MemoryBudget
from convserve_service.scheduling.queue import UNRANKED, Job
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters

if TYPE_CHECKING:
    from convserve_service.telemetry.tracing import Tracing

# With one core to a process, a thread only adds hand-overs. So small JPEGs for a light model are done on the event
# loop itself, in batches that hold it up for no longer than this.
ON_LOOP_WORK_S = 0.004

SMOOTHING = 0.2  # the newest batch's weight in the running cost of an image
EXPIRY_CHECKS = 20  # in each queue time-out
IDLE_AFTER_S = 2.0

Batch = list[tuple[Job, int]]

logger = logging.getLogger("convserve")


class Batcher:
    """Models that all have work share the lanes' time equally, whatever their cost and however much is sent."""

    def __init__(
        self, settings: Settings, lanes: int, counters: SharedCounters, budget: MemoryBudget, tracing: "Tracing | None"
    ) -> None:
        self._settings, self._tracing = settings, tracing
        self._lane_count, self._busy = lanes, 0
        self._lanes = Lanes(settings, budget)
        self._threads = ThreadPoolExecutor(lanes, "lane")
        self._counters, self._stuck_slot = counters, counters.new_gauge()
        self._waiting: list[ServedModel] = []  # those that have, or have just had, images queued
        self._lane_time_s = 0.0  # of the queue that went last. One that was idle starts from here, with no credit
        self._dispatch_due = False
        self._next_expiry = 0.0
        self._tidy_up: asyncio.TimerHandle | None = None

    def stuck_lanes(self) -> float:
        """Lanes, in all workers, whose batch has outlasted the run time-out."""
        return self._counters.total(self._stuck_slot)

    def submit(self, model: ServedModel, images: Sequence[Input], top_k: int, view: View | None = None) -> Job:
        """Queue images. Raises OverloadedError if they would wait too long."""
        tiny = self._lane_count == 1 and model.classifier.is_light and view is None and len(images) == 1
        if tiny:
            image = images[0]
            tiny = (
                jpeg.is_tiny(image) if isinstance(image, bytes) else image.shape == model.classifier.card.resize.shape
            )
        job = Job(images, top_k, tiny, view)
        if self._tracing:
            job.trace = self._tracing.current()
        model.queue.add(job)
        if model not in self._waiting:
            model.queue.lane_time_s = max(model.queue.lane_time_s, self._lane_time_s)
            self._waiting.append(model)
        if not self._dispatch_due:
            self._dispatch_soon()
        return job

    def _dispatch_soon(self) -> None:
        """Not at once: the requests that arrived with this one can then join its batch."""
        self._dispatch_due = True
        asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self._any_waiting() and self._busy < self._lane_count:
            model = min(self._waiting, key=lambda model: model.queue.lane_time_s)
            queue, tiny = model.queue, model.queue.first().tiny
            batch = queue.take(self._batch_size(model, tiny))
            self._lane_time_s = queue.lane_time_s
            queue.lane_time_s += model.cost_s * len(batch)
            if tiny:
                self._finish(model, batch, perf_counter(), self._process(model, batch))
                if self._any_waiting():
                    self._dispatch_soon()  # after the loop has had its turn
                return
            self._busy += 1
            self._lanes.lone_batch = self._busy == 1 and not self._any_waiting()
            self._start_on_lane(model, batch)
        self._lanes.lone_batch = self._busy == 1 and not self._waiting
        self._expire_later()

    def _any_waiting(self) -> bool:
        self._waiting = [model for model in self._waiting if model.queue.images]
        return bool(self._waiting)

    def _batch_size(self, model: ServedModel, tiny: bool) -> int:
        most = self._settings.max_batch
        if not model.classifier.gpus:
            most = min(most, max(2, int((ON_LOOP_WORK_S if tiny else BATCH_WORK_S) / model.cost_s)))
        return min(most, max(1, model.queue.images // self._lane_count))  # leave the other lanes their share

    def _process(self, model: ServedModel, batch: Batch) -> BatchResult:
        first = batch[0][0]
        images = [job.images[position] for job, position in batch]
        top_k = max([job.top_k for job, _ in batch]) or 1
        try:
            return self._lanes.process(model.classifier, images, top_k, first.tiny, first.view)
        except BaseException:  # the resizer's panics are not Exceptions; no fault may cost us a lane or an answer
            logger.exception("a batch failed unexpectedly")
            return BatchResult([InternalError() for _ in batch])

    def _start_on_lane(self, model: ServedModel, batch: Batch) -> None:
        loop, started, stuck = asyncio.get_running_loop(), perf_counter(), False

        def give_up() -> None:
            nonlocal stuck
            stuck = True
            self._counters.own[self._stuck_slot] += 1
            message = f"a batch took over {self._settings.run_timeout_s:g} s (--run-timeout-s)"
            logger.error(message)
            for job, _ in batch:
                job.fail(InternalError(message))

        def done(work: asyncio.Future[BatchResult]) -> None:
            watchdog.cancel()
            self._counters.own[self._stuck_slot] -= stuck
            self._busy -= 1
            self._finish(model, batch, started, work.result())
            self._dispatch()
            if not self._busy:
                self._tidy_up = loop.call_later(IDLE_AFTER_S, release_freed_memory)

        if self._tidy_up:
            self._tidy_up.cancel()
        watchdog = loop.call_later(self._settings.run_timeout_s, give_up)
        loop.run_in_executor(self._threads, self._process, model, batch).add_done_callback(done)

    def _finish(self, model: ServedModel, batch: Batch, started: float, result: BatchResult) -> None:
        metrics = model.metrics
        for place, ((job, position), outcome) in enumerate(zip(batch, result.outcomes, strict=True)):
            metrics.queue.observe(started - job.arrived)
            if isinstance(outcome, list):
                metrics.count_answer(outcome[0])
                outcome = result.probabilities[place] if job.top_k == UNRANKED else outcome[: job.top_k]
            elif isinstance(outcome, ImageError):
                metrics.count_rejection(outcome)
            job.settle(position, outcome)
        for seconds in result.decode_s:
            metrics.decode.observe(seconds)
        if result.inferred:
            metrics.inference.observe(result.inference_s, result.inferred)
            gpus = model.classifier.gpus
            for size in gpus.take_run_sizes() if gpus else (result.inferred,):  # a GPU joins the lanes' batches
                metrics.batch_size.observe(size)
        if self._tracing:
            self._tracing.record_stages(model, {job for job, _ in batch}, started, result)
        if not batch[0][0].view:  # a view says nothing about what a prediction costs
            # One huge image must not pass for overload, so a single batch can only move the estimate so far.
            cost_s = min((perf_counter() - started) / len(batch), 3 * model.cost_s)
            model.cost_s += SMOOTHING * (cost_s - model.cost_s)
            model.queue.turn_s = model.cost_s * max(1, len(self._waiting)) / self._lane_count

    def _expire_later(self) -> None:
        """Keep a timer going for as long as anything waits, and no longer."""
        if self._any_waiting() and perf_counter() >= self._next_expiry:
            interval_s = self._settings.queue_timeout_s / EXPIRY_CHECKS
            self._next_expiry = perf_counter() + interval_s
            asyncio.get_running_loop().call_later(interval_s, self._expire)

    def _expire(self) -> None:
        self._next_expiry = 0
        for model in self._waiting:
            model.queue.expire()
        self._expire_later()

"""Dynamic batching. A lane takes whatever is queued when it comes free, so an idle server adds no wait.

All bookkeeping happens on the event loop, without locks; only `Lanes.process` runs on other threads.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from convserve.errors import ConvserveError, ImageError
from convserve.imaging import jpeg
from convserve.runtime.answer import Answer
from convserve.runtime.batch import BatchResult
from convserve.runtime.classifier import BATCH_WORK_S
from convserve.runtime.memory import release_freed_memory
from convserve.runtime.outputs import EVERYTHING, Want
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.clock import Clock
from convserve_service.scheduling.lane import Decoder, Input, Lanes, Outcome
from convserve_service.scheduling.queue import Job, Queue
from convserve_service.scheduling.watchdog import Watchdog
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters

if TYPE_CHECKING:
    from convserve_service.telemetry.tracing import Tracing

# With one core to a process, a thread only adds hand-overs. So small JPEGs for a light model are done on the event
# loop itself, in batches that hold it up for no longer than this.
ON_LOOP_WORK_S = 0.004

EXPIRY_CHECKS = 20  # in each queue time-out
IDLE_AFTER_S = 2.0

Batch = list[tuple[Job, int]]


class Batcher:
    """Models that all have work share the lanes' time equally, whatever their cost and however much is sent."""

    def __init__(
        self,
        settings: Settings,
        lanes: int,
        counters: SharedCounters,
        decoder: Decoder,
        watchdog: Watchdog,
        clock: Clock,
        tracing: "Tracing | None" = None,
    ) -> None:
        self._settings, self._watchdog, self._clock, self._tracing = settings, watchdog, clock, tracing
        self._lane_count, self._busy = lanes, 0
        self._lanes = Lanes(decoder, is_alone=lambda: self._busy == 1 and not self._waiting)
        self._threads = ThreadPoolExecutor(lanes, "lane")
        self._counters, self._depth_slot = counters, counters.new_gauge()
        self._queues: WeakKeyDictionary[ServedModel, Queue] = WeakKeyDictionary()  # each goes with its model
        self._waiting: dict[ServedModel, Queue] = {}  # those that have, or have just had, images
        self._lane_time_s = 0.0  # of the queue that went last
        self._dispatch_due = False
        self._next_expiry = 0.0
        self._tidy_up: asyncio.TimerHandle | None = None

    @property
    def depth(self) -> float:
        """Images that wait, in all workers."""
        return self._counters.total(self._depth_slot)

    def check_room(self, model: ServedModel) -> None:
        """Raises OverloadedError if an image that came now would wait too long."""
        if queue := self._waiting.get(model):
            queue.check_room()

    def submit(self, model: ServedModel, images: Sequence[Input], top_k: int, want: Want = Want.ANSWER) -> Job:
        """Queue images. Raises OverloadedError if they would wait too long."""
        light = not model.classifier.gpus and model.classifier.seconds_per_image < ON_LOOP_WORK_S / 2
        tiny = light and self._lane_count == 1 and len(images) == 1
        if tiny:
            image = images[0]
            tiny = (
                jpeg.is_tiny(image) if isinstance(image, bytes) else image.shape == model.classifier.card.resize.shape
            )
        job = Job(images, top_k, tiny, self._clock.now(), self._tracing and self._tracing.current(), want)
        (self._waiting.get(model) or self._wake(model)).add(job)
        if not self._dispatch_due:
            self._dispatch_soon()
        return job

    def withdraw(self, model: ServedModel, job: Job) -> None:
        """Drop what has not started of a job that nobody awaits."""
        self._queues[model].remove(job)

    def end_threads(self) -> None:
        """Wait for the lanes to finish. Any later work gets new ones."""
        threads, self._threads = self._threads, ThreadPoolExecutor(self._lane_count, "lane")
        threads.shutdown(wait=not self._watchdog.stuck)

    def _wake(self, model: ServedModel) -> Queue:
        if model not in self._queues:
            cost_s = model.classifier.seconds_per_image
            self._queues[model] = Queue(self._settings, self._clock, cost_s, self._count_depth)
        queue = self._waiting[model] = self._queues[model]
        queue.catch_up(self._lane_time_s)
        return queue

    def _count_depth(self, change: int) -> None:
        self._counters.own[self._depth_slot] += change

    def _dispatch_soon(self) -> None:
        """Not at once: the requests that arrived with this one can then join its batch."""
        self._dispatch_due = True
        asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self._any_waiting() and self._busy < self._lane_count:
            model, queue = min(self._waiting.items(), key=lambda entry: entry[1].lane_time_s)
            self._lane_time_s, tiny = queue.lane_time_s, queue.first().tiny
            batch = queue.take(self._batch_size(model, queue, tiny))
            if tiny:
                self._finish(model, batch, self._clock.now(), *self._process(model, batch))
                if self._any_waiting():
                    self._dispatch_soon()  # after the loop has had its turn
                return
            self._start_on_lane(model, batch)
        self._expire_later()

    def _any_waiting(self) -> bool:
        self._waiting = {model: queue for model, queue in self._waiting.items() if queue.images}
        return bool(self._waiting)

    def _batch_size(self, model: ServedModel, queue: Queue, tiny: bool) -> int:
        most = self._settings.max_batch
        if not model.classifier.gpus:
            most = min(most, max(2, int((ON_LOOP_WORK_S if tiny else BATCH_WORK_S) / queue.cost_s)))
        return min(most, max(1, queue.images // self._lane_count))  # leave the other lanes their share

    def _process(self, model: ServedModel, batch: Batch) -> tuple[list[Outcome], BatchResult]:
        images = [job.images[position] for job, position in batch]
        first = batch[0][0]
        top_k, want = first.top_k, first.want
        for job, _ in batch:
            if job.top_k > top_k:
                top_k = job.top_k
            if job.want is not want:  # any two that differ add up to this, and a Flag's `|` is slow
                want = EVERYTHING
        return self._lanes.process(model.classifier, images, top_k, want, first.tiny)

    def _start_on_lane(self, model: ServedModel, batch: Batch) -> None:
        def give_up(error: ConvserveError) -> None:
            for job, _ in batch:
                job.fail(error)

        def done(_: object) -> None:
            self._busy -= 1
            self._finish(model, batch, started, *work.result())
            self._dispatch()
            if not self._busy:
                self._tidy_up = self._clock.call_later(IDLE_AFTER_S, release_freed_memory)

        if self._tidy_up:
            self._tidy_up.cancel()
        self._busy += 1
        self._any_waiting()  # the lane will ask whether it is alone
        started = self._clock.now()
        work = asyncio.get_running_loop().run_in_executor(self._threads, self._process, model, batch)
        self._watchdog.watch(work, give_up)
        work.add_done_callback(done)

    def _finish(
        self, model: ServedModel, batch: Batch, started: float, outcomes: list[Outcome], result: BatchResult
    ) -> None:
        metrics, gpus = model.metrics, model.classifier.gpus
        for (job, position), outcome in zip(batch, outcomes, strict=True):
            metrics.queue.observe(started - job.arrived)
            if isinstance(outcome, Answer):
                metrics.count_answer(outcome, job.want)
            elif isinstance(outcome, ImageError):
                metrics.count_rejection(outcome)
            job.settle(position, outcome)
        for seconds in result.decode_s:
            metrics.decode.observe(seconds)
        if result.inferred:
            metrics.inference.observe(result.inference_s, result.inferred)
            for size in gpus.take_run_sizes() if gpus else (result.inferred,):  # a GPU joins the lanes' batches
                metrics.batch_size.observe(size)
        if self._tracing:
            for job in {job for job, _ in batch}:
                self._tracing.record_stages(job.trace, model.span_attributes, job.arrived, started, result)
        share = self._lane_count / max(1, len(self._waiting))
        self._queues[model].learn_cost((self._clock.now() - started) / len(batch), share)

    def _expire_later(self) -> None:
        """Keep a timer going for as long as anything waits, and no longer."""
        if self._any_waiting() and self._clock.now() >= self._next_expiry:
            interval_s = self._settings.queue_timeout_s / EXPIRY_CHECKS
            self._next_expiry = self._clock.now() + interval_s
            self._clock.call_later(interval_s, self._expire)

    def _expire(self) -> None:
        self._next_expiry = 0
        for queue in self._waiting.values():
            queue.expire()
        self._expire_later()

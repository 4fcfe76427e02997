"""Dynamic batching. A lane takes whatever is queued when it comes free, so an idle server adds no wait.

All bookkeeping happens on the event loop, without locks; only `Lanes.process` runs on other threads.
"""

import asyncio
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from typing import TYPE_CHECKING

from convserve.errors import ConvserveError, ImageError
from convserve.imaging import jpeg
from convserve.runtime.answer import Answer
from convserve.runtime.batch import BatchResult
from convserve.runtime.classifier import BATCH_WORK_S
from convserve.runtime.memory import release_freed_memory
from convserve.runtime.outputs import EVERYTHING, Want
from convserve_service.errors import OverloadedError
from convserve_service.models.served_model import ServedModel
from convserve_service.scheduling.clock import Clock
from convserve_service.scheduling.lane import LARGE_S, Decoder, Input, Lanes, Large, Outcome, Postponed
from convserve_service.scheduling.naps import Naps
from convserve_service.scheduling.queue import Job, Queue
from convserve_service.scheduling.watchdog import Watchdog
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters

if TYPE_CHECKING:
    from convserve_service.telemetry.tracing import Tracing

# With one core to a process, a thread only adds hand-overs. So small JPEGs for a light model are done on the event
# loop itself, in batches that hold it up for no longer than this.
ON_LOOP_WORK_S = 0.004

GATHER_TURNS = 3  # of the event loop, each a few microseconds if nothing has come
EXPIRY_CHECKS = 20  # in each queue time-out
IDLE_AFTER_S = 2.0

Batch = list[tuple[Job, int]]


class _Pool:
    """Some lanes, and each model's queue for them."""

    def __init__(self, lanes: int, large: bool) -> None:
        self.large, self.busy = large, 0
        self.threads = ThreadPoolExecutor(lanes, "lane")
        self.queues = weakref.WeakKeyDictionary[ServedModel, Queue]()  # each goes with its model
        self.waiting: dict[ServedModel, Queue] = {}  # those that have, or have just had, images
        self.lane_time_s = 0.0  # of the queue that went last

    def any_waiting(self) -> bool:
        if self.waiting:
            self.waiting = {model: queue for model, queue in self.waiting.items() if queue.images}
        return bool(self.waiting)


class Batcher:
    """Models that all have work share the lanes' time equally, whatever their cost and however much is sent.

    A decode cannot be interrupted. So an image that turns out to be large moves to a second pool of lanes, which take
    one at a time, and the operating system shares the cores between the two pools.
    """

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
        self._lane_count = lanes
        self._pools = self._usual, self._large = _Pool(lanes, large=False), _Pool(lanes, large=True)
        self._lanes = Lanes(decoder, clock, is_alone=lambda: self._busy == 1 and not self._usual.waiting)
        self._counters, self._depth_slot = counters, counters.new_gauge()
        self._dispatch_due, self._arrivals = False, 0
        self._last_queue: Queue | None = None  # to accept a request
        self._naps = Naps(clock, lanes_are_busy=lambda: self._usual.busy == lanes)
        self._next_expiry = 0.0
        self._tidy_up: asyncio.TimerHandle | None = None

    @property
    def depth(self) -> float:
        """Images that wait, in all workers."""
        return self._counters.total(self._depth_slot)

    @property
    def _busy(self) -> int:
        return self._usual.busy + self._large.busy

    def check_room(self, model: ServedModel) -> None:
        """Raises OverloadedError if an image that came now would wait too long."""
        if queue := self._usual.waiting.get(model):
            try:
                queue.check_room()
            except OverloadedError:
                self._nap_soon(queue)
                raise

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
        queue = self._usual.waiting.get(model) or self._wake(self._usual, model)
        try:
            queue.add(job, [*range(len(images) - 1, -1, -1)])
        except OverloadedError:
            self._nap_soon(queue)
            raise
        self._arrivals += 1
        self._last_queue = queue
        if not self._dispatch_due:
            self._dispatch_soon()
        return job

    def withdraw(self, model: ServedModel, job: Job, gave_up: bool = False) -> None:
        """Drop what has not started of a job that nobody awaits. `gave_up` if that is its client's doing."""
        for pool in self._pools if job.large else [self._usual]:
            (queue := pool.queues[model]).remove(job)
        if gave_up:
            queue.note_departure(job)

    def end_threads(self) -> None:
        """Wait for the lanes to finish. Any later work gets new ones."""
        for pool in self._pools:
            threads, pool.threads = pool.threads, ThreadPoolExecutor(self._lane_count, "lane")
            threads.shutdown(wait=not self._watchdog.stuck)

    def _wake(self, pool: _Pool, model: ServedModel) -> Queue:
        if not (queue := pool.queues.get(model)):
            cost_s = model.classifier.seconds_per_image + pool.large * LARGE_S
            queue = pool.queues[model] = Queue(self._settings, self._clock, cost_s, self._count_depth)
        pool.waiting[model] = queue
        queue.catch_up(pool.lane_time_s)
        return queue

    def _count_depth(self, change: int) -> None:
        self._counters.own[self._depth_slot] += change

    def _nap_soon(self, refusing: Queue) -> None:
        if refusing is self._last_queue:  # or another model's clients would pay for it
            self._naps.take_soon()

    def _dispatch_soon(self) -> None:
        """Not at once: the requests that arrived with this one can then join its batch."""
        self._dispatch_due, self._arrivals = True, 1
        asyncio.get_running_loop().call_soon(self._gather, 0)

    def _gather(self, turns: int) -> None:
        """A lone request goes at once. A crowd has more behind it, still unread, and a light model gains 3% by them."""
        if 1 < self._arrivals < self._settings.max_batch and turns < GATHER_TURNS:
            asyncio.get_running_loop().call_soon(self._gather, turns + 1)
        else:
            self._dispatch()

    def _dispatch(self) -> None:
        self._dispatch_due = False
        for pool in self._large, self._usual:
            while pool.any_waiting() and pool.busy < self._lane_count:
                model, queue = min(pool.waiting.items(), key=lambda entry: entry[1].lane_time_s)
                pool.lane_time_s, tiny = queue.lane_time_s, queue.first().tiny
                batch = queue.take(1 if pool.large else self._batch_size(model, queue, tiny))
                if tiny:
                    self._finish(pool, model, batch, self._clock.now(), *self._process(pool, model, batch))
                    if pool.any_waiting():
                        self._dispatch_soon()  # after the loop has had its turn
                    break
                self._start_on_lane(pool, model, batch)
        self._expire_later()

    def _batch_size(self, model: ServedModel, queue: Queue, tiny: bool) -> int:
        most = self._settings.max_batch
        if not model.classifier.gpus:
            most = min(most, max(2, int((ON_LOOP_WORK_S if tiny else BATCH_WORK_S) / queue.cost_s)))
        share = max(1, queue.images // self._lane_count)  # leave the other lanes theirs
        return model.classifier.in_whole_groups(min(most, share))

    def _process(self, pool: _Pool, model: ServedModel, batch: Batch) -> tuple[list[Outcome], BatchResult[Answer]]:
        images = [job.images[position] for job, position in batch]
        first = batch[0][0]
        top_k, want = first.top_k, first.want
        for job, _ in batch:
            if job.top_k > top_k:
                top_k = job.top_k
            if job.want is not want:  # any two that differ add up to this, and a Flag's `|` is slow
                want = EVERYTHING
        return self._lanes.process(model.classifier, images, top_k, want, first.tiny, pool.large)

    def _start_on_lane(self, pool: _Pool, model: ServedModel, batch: Batch) -> None:
        def give_up(error: ConvserveError) -> None:
            for job, _ in batch:
                job.fail(error)

        def done(_: object) -> None:
            pool.busy -= 1
            self._naps.lane_ended.clear()
            self._finish(pool, model, batch, started, *work.result())
            self._dispatch()
            if not self._busy:
                self._tidy_up = self._clock.call_later(IDLE_AFTER_S, release_freed_memory)

        if self._tidy_up:
            self._tidy_up.cancel()
        pool.busy += 1
        pool.any_waiting()  # the lane will ask whether it is alone
        started = self._clock.now()
        running = pool.threads.submit(self._process, pool, model, batch)
        work = asyncio.wrap_future(running)
        running.add_done_callback(lambda _: self._naps.lane_ended.set())
        self._watchdog.watch(work, give_up)
        work.add_done_callback(done)

    def _finish(
        self,
        pool: _Pool,
        model: ServedModel,
        batch: Batch,
        started: float,
        outcomes: list[Outcome],
        result: BatchResult[Answer],
    ) -> None:
        if result.inferred < len(batch):
            batch, outcomes, result = self._requeue(pool, model, batch, outcomes, result)
            if not batch:
                return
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
        share = self._lane_count / max(1, len(pool.waiting))
        pool.queues[model].learn_cost((self._clock.now() - started) / len(batch), share)

    def _requeue(
        self, pool: _Pool, model: ServedModel, batch: Batch, outcomes: list[Outcome], result: BatchResult[Answer]
    ) -> tuple[Batch, list[Outcome], BatchResult[Answer]]:
        """Queue the postponed images again, and give the rest."""
        postponed = [(*image, each) for image, each in zip(batch, outcomes, strict=True) if isinstance(each, Postponed)]
        for job, _, _ in postponed:
            job.taken -= 1
        for job, position, outcome in postponed:
            if isinstance(outcome, Large) and not job.answer.done():
                job.large = True
                try:
                    self._wake(self._large, model).add(job, [position])
                except OverloadedError as error:
                    job.fail(error.with_traceback(None))
        for job, position, outcome in reversed(postponed):
            if not isinstance(outcome, Large) and not job.answer.done():
                self._wake(pool, model).put_back(job, position)
        done = [not isinstance(outcome, Postponed) for outcome in outcomes]
        decode_s = [*compress(result.decode_s, done)]
        return [*compress(batch, done)], [*compress(outcomes, done)], result._replace(decode_s=decode_s)

    def _expire_later(self) -> None:
        """Keep a timer going for as long as anything waits, and no longer."""
        if (self._usual.waiting or self._large.waiting) and self._clock.now() >= self._next_expiry:
            interval_s = self._settings.queue_timeout_s / EXPIRY_CHECKS
            self._next_expiry = self._clock.now() + interval_s
            self._clock.call_later(interval_s, self._expire)

    def _expire(self) -> None:
        self._next_expiry = 0
        for pool in self._pools:
            for queue in pool.waiting.values():
                queue.expire()
            pool.any_waiting()
        self._expire_later()

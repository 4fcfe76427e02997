"""Dynamic batching. A lane takes whatever is queued when it comes free, so an idle server adds no wait.

All bookkeeping happens on the event loop, without locks; only `Lanes.process` runs on other threads.
"""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from convserve import jpeg
from convserve.classifier import BATCH_WORK_S
from convserve_service.budget import Budget
from convserve_service.errors import InternalError
from convserve_service.lane import BatchResult, Lanes, View
from convserve_service.ledger import Ledger
from convserve_service.memory import release_freed_memory
from convserve_service.metrics import Metrics
from convserve_service.settings import Settings
from convserve_service.store import Model
from convserve_service.waiting import Queue, Ticket

# With one core to a process, a thread only adds hand-overs. So small JPEGs for a light model are done on the event
# loop itself, in batches that hold it up for no longer than this.
ON_LOOP_WORK_S = 0.004

SMOOTHING = 0.2  # the newest batch's weight in the running cost of an image
EXPIRY_CHECKS = 20  # in each queue time-out
IDLE_AFTER_S = 2.0

Batch = list[tuple[Ticket, int]]

logger = logging.getLogger("convserve")


class Batcher:
    def __init__(self, settings: Settings, lanes: int, ledger: Ledger, metrics: Metrics, budget: Budget) -> None:
        self.queue = Queue(settings, ledger)
        self._settings, self._metrics = settings, metrics
        self._lane_count, self._busy = lanes, 0
        self._lanes = Lanes(settings, budget)
        self._threads = ThreadPoolExecutor(lanes, "lane")
        self._ledger, self._stuck_cell = ledger, ledger.level()
        # Seconds that a lane spends on an image, decoding included: from warm-up at first, then as measured.
        self._cost_s = {model: model.classifier.seconds_per_image for model in metrics.models}
        self._dispatch_due = False
        self._next_expiry = 0.0
        self._tidy_up: asyncio.TimerHandle | None = None

    def stuck_lanes(self) -> float:
        """Lanes, in all workers, whose batch has outlasted the run time-out."""
        return self._ledger.total(self._stuck_cell)

    def submit(self, model: Model, images: list[bytes], top_k: int, view: View | None = None) -> Ticket:
        """Queue encoded images. Raises OverloadedError if they would wait too long."""
        light = self._lane_count == 1 and model.classifier.is_light and view is None
        ticket = Ticket(model, images, top_k, light and len(images) == 1 and jpeg.is_tiny(images[0]), view)
        self.queue.add(ticket)
        if not self._dispatch_due:
            self._dispatch_soon()
        return ticket

    def _dispatch_soon(self) -> None:
        """Not at once: the requests that arrived with this one can then join its batch."""
        self._dispatch_due = True
        asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._dispatch_due = False
        while self.queue.images and self._busy < self._lane_count:
            first = self.queue.first()
            batch = self.queue.take(self._batch_size(first))
            if first.tiny:
                self._finish(batch, perf_counter(), self._process(batch))
                if self.queue.images:
                    self._dispatch_soon()  # after the loop has had its turn
                return
            self._busy += 1
            self._lanes.lone_batch = self._busy == 1 and not self.queue.images
            self._start_on_lane(batch)
        self._lanes.lone_batch = self._busy == 1 and not self.queue.images
        self._expire_later()

    def _batch_size(self, first: Ticket) -> int:
        classifier = first.model.classifier
        most = self._settings.max_batch
        if classifier.device == "cpu":
            work_s = ON_LOOP_WORK_S if first.tiny else BATCH_WORK_S
            most = min(most, max(2, int(work_s / self._cost_s[first.model])))
        return min(most, max(1, self.queue.images // self._lane_count))  # leave the other lanes their share

    def _process(self, batch: Batch) -> BatchResult:
        first = batch[0][0]
        images = [ticket.images[position] for ticket, position in batch]
        top_k = max([ticket.top_k for ticket, _ in batch])
        try:
            return self._lanes.process(first.model.classifier, images, top_k, first.tiny, first.view)
        except BaseException:  # the resizer's panics are not Exceptions; no fault may cost us a lane or an answer
            logger.exception("a batch failed unexpectedly")
            return BatchResult([InternalError() for _ in batch])

    def _start_on_lane(self, batch: Batch) -> None:
        loop, started, stuck = asyncio.get_running_loop(), perf_counter(), False

        def give_up() -> None:
            nonlocal stuck
            stuck = True
            self._ledger.own[self._stuck_cell] += 1
            message = f"a batch took over {self._settings.run_timeout_s:g} s (--run-timeout-s)"
            logger.error(message)
            for ticket, _ in batch:
                ticket.fail(InternalError(message))

        def done(work: asyncio.Future[BatchResult]) -> None:
            watchdog.cancel()
            self._ledger.own[self._stuck_cell] -= stuck
            self._busy -= 1
            self._finish(batch, started, work.result())
            self._dispatch()
            if not self._busy:
                self._tidy_up = loop.call_later(IDLE_AFTER_S, release_freed_memory)

        if self._tidy_up:
            self._tidy_up.cancel()
        watchdog = loop.call_later(self._settings.run_timeout_s, give_up)
        loop.run_in_executor(self._threads, self._process, batch).add_done_callback(done)

    def _finish(self, batch: Batch, started: float, result: BatchResult) -> None:
        model = batch[0][0].model
        metrics = self._metrics.models[model]
        for (ticket, position), outcome in zip(batch, result.outcomes, strict=True):
            metrics.queue.observe(started - ticket.arrived)
            ticket.settle(position, outcome[: ticket.top_k] if isinstance(outcome, list) else outcome)
        for seconds in result.decode_s:
            metrics.decode.observe(seconds)
        if result.inferred:
            metrics.inference.observe(result.inference_s, result.inferred)
            metrics.batch_size.observe(result.inferred)
        if batch[0][0].view:  # it says nothing about what a prediction costs
            return
        cost_s = (perf_counter() - started) / len(batch)
        # One huge picture must not pass for overload, so a single batch can only move the estimate so far.
        known_s = self._cost_s[model]
        self._cost_s[model] = known_s + SMOOTHING * (min(cost_s, 3 * known_s) - known_s)
        self.queue.turn_s = self._cost_s[model] / self._lane_count

    def _expire_later(self) -> None:
        """Keep a timer going for as long as anything waits, and no longer."""
        if self.queue.images and perf_counter() >= self._next_expiry:
            interval_s = self._settings.queue_timeout_s / EXPIRY_CHECKS
            self._next_expiry = perf_counter() + interval_s
            asyncio.get_running_loop().call_later(interval_s, self._expire)

    def _expire(self) -> None:
        self._next_expiry = 0
        self.queue.expire()
        self._expire_later()

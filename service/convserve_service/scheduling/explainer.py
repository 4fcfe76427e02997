"""The work of looking inside models, which takes turns on a thread beside the lanes."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from convserve.errors import ConvserveError, ImageError
from convserve.imaging.decode import Pixels
from convserve.runtime.batch import BatchResult
from convserve.runtime.memory import release_freed_memory
from convserve_service.errors import OutOfMemoryError, OverloadedError, RequestError
from convserve_service.models.footprint import CODE_MB, resident_mb, viewing_mb
from convserve_service.models.served_model import ServedModel
from convserve_service.models.store import ModelStore
from convserve_service.scheduling.clock import Clock
from convserve_service.scheduling.lane import Decoder, as_answer
from convserve_service.scheduling.memory_budget import Lease
from convserve_service.scheduling.watchdog import Watchdog

if TYPE_CHECKING:
    from convserve_service.telemetry.tracing import Tracing

FORGET_AFTER_S = 60

T = TypeVar("T")


class Explainer:
    """A view costs many times a prediction, so one runs at a time. Its memory goes once none is asked for."""

    def __init__(
        self,
        store: ModelStore,
        wait_s: float,
        decoder: Decoder,
        watchdog: Watchdog,
        clock: Clock,
        tracing: "Tracing | None" = None,
    ) -> None:
        self._store, self._wait_s, self._decoder = store, wait_s, decoder
        self._watchdog, self._clock, self._tracing = watchdog, clock, tracing
        self._turn = asyncio.Lock()
        self._forgetting: asyncio.TimerHandle | None = None

    async def run(self, work: Callable[[], T], left: asyncio.Future[Any] | None = None) -> T:
        """What `work` gives, in its turn. It is not started if `left` is done by then."""
        return await self._in_turn(lambda: self._within_memory(work), left)

    async def _in_turn(self, work: Callable[[], T], left: asyncio.Future[Any] | None) -> T:
        try:
            await asyncio.wait_for(self._turn.acquire(), self._wait_s)
        except TimeoutError:
            raise OverloadedError("other requests are looking inside a model; try again shortly") from None
        if left and left.done():
            self._turn.release()
            raise RequestError("client_gone", "the client left")
        if self._forgetting:
            self._forgetting.cancel()
        loop = asyncio.get_running_loop()
        running, overdue = loop.run_in_executor(None, _attempt, work), loop.create_future()
        running.add_done_callback(self._end_turn)  # not when the request ends, which may be sooner
        self._watchdog.watch(running, overdue.set_result)
        await asyncio.wait((running, overdue), return_when=asyncio.FIRST_COMPLETED)
        answer: T | ConvserveError = (running if running.done() else overdue).result()
        if isinstance(answer, ConvserveError):
            raise answer
        return answer

    async def run_on_image(
        self, model: ServedModel, image: bytes, view: Callable[[Pixels], T], left: asyncio.Future[Any] | None = None
    ) -> T:
        """What `view` makes of the image's pixels. Its wait and its decoding count as a prediction's do."""
        moments = [self._clock.now()]

        def work() -> T:
            started = self._clock.now()
            try:
                pixels = self._decoder.decode(model.classifier.card.resize, image, may_be_large=True)
            finally:
                moments.extend((started, self._clock.now()))
            return self._within_memory(lambda: view(pixels))

        try:
            return await self._in_turn(work, left)
        except ImageError as error:
            model.metrics.count_rejection(error)
            raise
        finally:
            if len(moments) == 3:
                self._record(model, *moments)

    def _within_memory(self, work: Callable[[], T]) -> T:
        """Under a memory limit, a view has the decode budget's memory. One that needs more must find it unused."""
        settings, budget = self._decoder.settings, self._decoder.budget
        if not settings.memory_mb:
            return work()
        needs_mb = [viewing_mb(entry.file.size) for entry in self._store.catalog.entries] or [0]
        free_mb = settings.memory_mb - CODE_MB - (settings.workers or 1) * resident_mb()
        if max(needs_mb) > max(budget.limit / 1e6, free_mb):
            raise OutOfMemoryError(
                f"looking inside a model takes up to {max(needs_mb):.0f} MB of memory, and {max(0, free_mb):.0f} are "
                "free; raise the container's limit or --memory-mb"
            )
        with Lease(budget, self._wait_s) as lease:
            lease.grow_to(int(max(needs_mb) * 1e6))
            try:
                return work()
            finally:
                if (settings.workers or 1) * sum(needs_mb) > budget.limit / 1e6 / 2:  # too much to keep for the next
                    self._forget()

    def _record(self, model: ServedModel, arrived: float, started: float, decoded: float) -> None:
        model.metrics.queue.observe(started - arrived)
        model.metrics.decode.observe(decoded - started)
        if self._tracing:
            result = BatchResult([], [decoded - started], 0, 0)
            self._tracing.record_stages(self._tracing.current(), model.span_attributes, arrived, started, result)

    def _end_turn(self, _: object) -> None:
        self._turn.release()
        self._forgetting = self._clock.call_later(FORGET_AFTER_S, self._forget)

    def _forget(self) -> None:
        for model in self._store.every():
            model.close_inspector()
        release_freed_memory()


def _attempt(work: Callable[[], T]) -> T | ConvserveError:
    try:
        return work()
    except BaseException as error:  # the resizer's panics are not Exceptions
        return as_answer(error)

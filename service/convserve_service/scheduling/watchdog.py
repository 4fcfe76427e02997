"""The run time-out. A thread cannot be stopped, so its requests are failed, and so is liveness until it returns."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from convserve_service.errors import InternalError
from convserve_service.scheduling.clock import Clock
from convserve_service.telemetry.shared_counters import SharedCounters

logger = logging.getLogger("convserve")


class Watchdog:
    def __init__(self, timeout_s: float, counters: SharedCounters, clock: Clock) -> None:
        self._timeout_s, self._clock = timeout_s, clock
        self._counters, self._slot = counters, counters.new_gauge()

    @property
    def stuck(self) -> float:
        """Threads, in all workers, whose work has outlasted the time-out."""
        return self._counters.total(self._slot)

    def watch(self, work: asyncio.Future[Any], give_up: Callable[[InternalError], object]) -> None:
        def overdue() -> None:
            self._count(1)
            work.add_done_callback(lambda _: self._count(-1))
            message = f"a batch took over {self._timeout_s:g} s (--run-timeout-s)"
            logger.error(message)
            give_up(InternalError(message))

        timer = self._clock.call_later(self._timeout_s, overdue)
        work.add_done_callback(lambda _: timer.cancel())

    def _count(self, change: int) -> None:
        self._counters.own[self._slot] += change

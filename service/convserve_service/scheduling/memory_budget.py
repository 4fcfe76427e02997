"""A limit on bytes in flight, shared by all threads and worker processes."""

import threading
import time
from typing import Self

from convserve_service.errors import OverloadedError
from convserve_service.settings import flag
from convserve_service.telemetry.shared_counters import SharedCounters

POLL_S = 0.005  # other processes cannot signal that they have given memory back


class MemoryBudget:
    """The more that a holder takes, the more it must leave free, so large ones never shut out small ones.

    The only holder may take any amount.
    """

    def __init__(self, counters: SharedCounters, megabytes: float, setting: str) -> None:
        self._counters, self._slot, self._refusals_slot = counters, counters.new_gauge(), counters.new_counters(1)
        self.limit = megabytes * 1e6
        self._lock = threading.Lock()
        self._flag = flag(setting)

    @property
    def used(self) -> float:
        return self._counters.total(self._slot)

    @property
    def refusals(self) -> float:
        """Ever, in all processes."""
        return self._counters.total(self._refusals_slot)

    def check_room(self, size: int) -> None:
        if not self._fits(self.used, size):
            raise self.refusal()

    def take(self, size: int, wait_s: float = 0, held: int = 0) -> None:
        """Raise OverloadedError unless there is room within `wait_s`."""
        deadline = time.monotonic() + wait_s
        while True:
            with self._lock:
                # Written before it is checked, so two processes can never both take the last of it.
                self._counters.own[self._slot] += size
                if self._fits(self.used - held - size, held + size):
                    return
                self._counters.own[self._slot] -= size
            if time.monotonic() >= deadline:
                raise self.refusal()
            time.sleep(POLL_S)

    def count(self, change: int) -> None:
        """For memory that is given back, or that is in use whether there is room or not."""
        with self._lock:
            self._counters.own[self._slot] += change

    def refusal(self) -> OverloadedError:
        self._counters.own[self._refusals_slot] += 1
        return OverloadedError(
            f"the server's {self.limit / 1e6:.4g} MB for this work are in use ({self._flag}); try again shortly"
        )

    def _fits(self, others: float, size: int) -> bool:
        return not others or others + size + min(size / 4, self.limit / 16) <= self.limit


class Lease:
    """What one request, connection or decode holds of a budget, until its `with` block ends."""

    __slots__ = ("_wait_s", "budget", "held")

    def __init__(self, budget: MemoryBudget, wait_s: float = 0) -> None:
        self.budget, self._wait_s, self.held = budget, wait_s, 0

    def grow_to(self, size: int) -> None:
        if size > self.held:
            self.budget.take(size - self.held, self._wait_s, self.held)
            self.held = size

    def set_to(self, size: int) -> None:
        """Whether there is room or not."""
        if size != self.held:
            self.budget.count(size - self.held)
            self.held = size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.held:
            self.set_to(0)

"""A limit on bytes in flight, shared by all threads and worker processes."""

import threading
import time
from typing import Self

from convserve_service.errors import OverloadedError
from convserve_service.settings import flag
from convserve_service.telemetry.shared_counters import SharedCounters

POLL_S = 0.005  # other processes cannot signal that they have given memory back


class MemoryBudget:
    def __init__(self, counters: SharedCounters, megabytes: float, setting: str) -> None:
        self._counters, self._slot = counters, counters.new_gauge()
        self._limit = megabytes * 1e6
        self._lock = threading.Lock()
        self._refusal = f"the server's {megabytes:g} MB for this work are in use ({flag(setting)}); try again shortly"

    @property
    def used(self) -> float:
        return self._counters.total(self._slot)

    def check_room(self, size: int) -> None:
        if self.used + size > self._limit:
            raise OverloadedError(self._refusal)

    def take(self, size: int, wait_s: float = 0, held: int = 0) -> None:
        """Raise OverloadedError unless there is room within `wait_s`. The only holder may take any amount."""
        deadline = time.monotonic() + wait_s
        while True:
            with self._lock:
                # Written before it is checked, so two processes can never both take the last of it.
                self._counters.own[self._slot] += size
                if self.used <= max(self._limit, held + size):
                    return
                self._counters.own[self._slot] -= size
            if time.monotonic() >= deadline:
                raise OverloadedError(self._refusal)
            time.sleep(POLL_S)

    def give_back(self, size: int) -> None:
        with self._lock:
            self._counters.own[self._slot] -= size


class Lease:
    """What one request or one decode holds of a budget, until its `with` block ends."""

    __slots__ = ("_held", "_wait_s", "budget")

    def __init__(self, budget: MemoryBudget, wait_s: float = 0) -> None:
        self.budget, self._wait_s, self._held = budget, wait_s, 0

    def grow_to(self, size: int) -> None:
        if size > self._held:
            self.budget.take(size - self._held, self._wait_s, self._held)
            self._held = size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._held:
            self.budget.give_back(self._held)

"""Numbers that all worker processes share: the metrics, the memory budgets and the connection counts.

They live in anonymous shared memory that workers inherit. Each worker writes only its own row, so writes need no
lock between processes, nothing touches the disk, and counts outlive the worker that made them. A row holds the gauges,
the server's counters, and a block of counters for each model. Workers allocate in the same order, so their slots agree.
"""

import copy
import mmap
import os
from typing import Self

GAUGE_SLOTS, SERVER_SLOTS = 16, 8192
BLOCKS, BLOCK_SLOTS = 4096, 256  # untouched pages cost nothing
_ROW_SLOTS = SERVER_SLOTS + BLOCKS * BLOCK_SLOTS


class SharedCounters:
    def __init__(self, workers: int = 1) -> None:
        slots = memoryview(mmap.mmap(-1, 8 * _ROW_SLOTS * workers)).cast("d")
        self.rows = [slots[start : start + _ROW_SLOTS] for start in range(0, len(slots), _ROW_SLOTS)]
        self._free_gauges, self._used = list(range(GAUGE_SLOTS)), GAUGE_SLOTS
        self._pid = self.new_gauge()
        self.take_row(0)

    def new_counters(self, count: int) -> int:
        """The first of `count` new slots that only ever grow."""
        self._used += count
        return self._used - count

    def new_gauge(self) -> int:
        """A new slot for something that a worker holds right now, and that is gone when the worker is."""
        return self._free_gauges.pop()

    def block(self, number: int) -> Self:
        """The counters of one model."""
        block, start = copy.copy(self), SERVER_SLOTS + number * BLOCK_SLOTS
        block.own, *block.rows = (row[start : start + BLOCK_SLOTS] for row in (self.own, *self.rows))
        block._used = 0
        return block

    def total(self, slot: int) -> float:
        return sum([row[slot] for row in self.rows])

    def take_row(self, worker: int) -> None:
        """Make `own` the row of this worker."""
        self.own = self.rows[worker]
        self.own[self._pid] = os.getpid()

    def clear(self) -> None:
        for row in self.rows:
            row.cast("B")[:] = bytes(row.nbytes)

    def clear_gauges(self, worker: int) -> None:
        for slot in range(GAUGE_SLOTS):
            self.rows[worker][slot] = 0

    def pids(self) -> dict[int, int]:
        """By the worker's number."""
        return {worker: int(row[self._pid]) for worker, row in enumerate(self.rows) if row[self._pid]}

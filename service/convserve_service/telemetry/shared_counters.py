"""Numbers that all worker processes share: the metrics, the memory budgets and the connection counts.

They live in anonymous shared memory that workers inherit. Each worker writes only its own row, so writes need no
lock between processes, nothing touches the disk, and counts outlive the worker that made them.
"""

import mmap
import os

ROW_SLOTS = 1 << 16  # room for hundreds of models; untouched pages cost nothing


class SharedCounters:
    def __init__(self, workers: int = 1) -> None:
        slots = memoryview(mmap.mmap(-1, 8 * ROW_SLOTS * workers)).cast("d")
        self.rows = [slots[start : start + ROW_SLOTS] for start in range(0, len(slots), ROW_SLOTS)]
        self._used = 0
        self._gauges: list[int] = []
        self._pid = self.new_gauge()
        self.take_row(0)

    def new_counters(self, count: int) -> int:
        """The first of `count` new slots that only ever grow. With several workers, allocate before forking."""
        self._used += count
        return self._used - count

    def new_gauge(self) -> int:
        """A new slot for something that a worker holds right now, and that is gone when the worker is."""
        self._gauges.append(self.new_counters(1))
        return self._gauges[-1]

    def total(self, slot: int) -> float:
        return sum([row[slot] for row in self.rows])

    def keep_rows(self, workers: int) -> None:
        """Once it is known that there will be fewer workers than were allowed for."""
        del self.rows[workers:]

    def take_row(self, worker: int) -> None:
        """Make `own` the row of this worker."""
        self.own = self.rows[worker]
        self.own[self._pid] = os.getpid()

    def clear_gauges(self, worker: int) -> None:
        for slot in self._gauges:
            self.rows[worker][slot] = 0

    def pids(self) -> list[int]:
        return [int(row[self._pid]) for row in self.rows if row[self._pid]]

"""Numbers that all worker processes share: the metrics, the memory budgets and the connection counts.

They live in anonymous shared memory that workers inherit. Each worker writes only its own row, so writes need no
lock between processes, nothing touches the disk, and counts outlive the worker that made them.
"""

import mmap
import os

ROW_CELLS = 1 << 16  # room for hundreds of models; untouched pages cost nothing


class Ledger:
    def __init__(self, workers: int = 1) -> None:
        cells = memoryview(mmap.mmap(-1, 8 * ROW_CELLS * workers)).cast("d")
        self.rows = [cells[start : start + ROW_CELLS] for start in range(0, len(cells), ROW_CELLS)]
        self._used = 0
        self._levels: list[int] = []
        self._pid = self.level()
        self.take_row(0)

    def counters(self, count: int) -> int:
        """The first of `count` new cells that only ever grow. With several workers, allocate before forking."""
        self._used += count
        return self._used - count

    def level(self) -> int:
        """A new cell for something that a worker holds right now, and that is gone when the worker is."""
        self._levels.append(self.counters(1))
        return self._levels[-1]

    def total(self, cell: int) -> float:
        return sum([row[cell] for row in self.rows])

    def keep_rows(self, workers: int) -> None:
        """Once it is known that there will be fewer workers than were allowed for."""
        del self.rows[workers:]

    def take_row(self, worker: int) -> None:
        """Make `own` the row of this worker."""
        self.own = self.rows[worker]
        self.own[self._pid] = os.getpid()

    def clear_levels(self, worker: int) -> None:
        for cell in self._levels:
            self.rows[worker][cell] = 0

    def pids(self) -> list[int]:
        return [int(row[self._pid]) for row in self.rows if row[self._pid]]

"""The record of every request in a run. Times are seconds from the run's start."""

import math
from array import array
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class RequestOutcome(IntEnum):
    PENDING = 0
    GOOD = 1
    REFUSED = 2
    TIMEOUT = 3
    ERROR = 4
    UNSENT = 5  # the generator could not send it


@dataclass(frozen=True)
class Requests:
    """One entry for each request, in the order of `planned`. Lag and latency both count from the planned time."""

    planned: Floats
    lag: Floats
    latency: Floats
    outcome: NDArray[np.int8]

    def __len__(self) -> int:
        return len(self.planned)

    def between(self, start: float, end: float) -> Self:
        """Those planned from `start` up to `end`."""
        part = slice(*np.searchsorted(self.planned, [start, end]))
        return type(self)(self.planned[part], self.lag[part], self.latency[part], self.outcome[part])

    def count(self, outcome: RequestOutcome) -> int:
        return int(np.count_nonzero(self.outcome == outcome))

    def failed(self) -> int:
        """How many have ended without a good answer."""
        return len(self) - self.count(RequestOutcome.GOOD) - self.count(RequestOutcome.PENDING)

    def misses(self, seconds: float) -> int:
        """How many have no good answer within `seconds`."""
        return len(self) - int(np.count_nonzero(self.latency[self.outcome == RequestOutcome.GOOD] <= seconds))

    def waits(self) -> Floats:
        """The latencies behind percentiles. Time-outs stay in, and quick refusals out, so that neither flatters."""
        return self.latency[np.isin(self.outcome, (RequestOutcome.GOOD, RequestOutcome.TIMEOUT))]

    def good_arrivals(self) -> Floats:
        """When each good answer came in."""
        return np.extract(self.outcome == RequestOutcome.GOOD, self.planned + self.latency)


@dataclass(frozen=True)
class TimeSlice:
    """A slice of a run. Good answers count where they arrived; everything else where its request was planned."""

    start_s: float
    end_s: float
    offered_per_s: float
    good_per_s: float
    failed_per_s: float
    latency_ms: dict[str, float] | None


class RequestLog:
    """Grows while a run goes on. Plain arrays take 25 bytes a request, and give the garbage collector no work."""

    def __init__(self) -> None:
        self.planned, self.lag, self.latency, self.outcome = array("d"), array("d"), array("d"), array("b")
        self.counts = [0] * len(RequestOutcome)

    def open(self, planned: float) -> int:
        """Add a pending request, and return its number."""
        self.planned.append(planned)
        self.lag.append(math.nan)
        self.latency.append(math.nan)
        self.outcome.append(RequestOutcome.PENDING)
        self.counts[RequestOutcome.PENDING] += 1
        return len(self.planned) - 1

    def close(self, number: int, sent: float, ended: float, outcome: RequestOutcome) -> None:
        self.lag[number] = sent - self.planned[number]
        self.latency[number] = ended - self.planned[number]
        self.outcome[number] = outcome
        self.counts[RequestOutcome.PENDING] -= 1
        self.counts[outcome] += 1

    def requests(self, first: int = 0) -> Requests:
        """A copy, from request number `first` on."""
        planned, lag, latency = (np.frombuffer(times[first:]) for times in (self.planned, self.lag, self.latency))
        return Requests(planned, lag, latency, np.frombuffer(self.outcome[first:], np.int8))

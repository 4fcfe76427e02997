"""A Prometheus histogram whose counts live in the counters."""

import itertools
from bisect import bisect_left
from collections.abc import Sequence

from prometheus_client.core import HistogramMetricFamily

from convserve_service.telemetry.shared_counters import SharedCounters

SECONDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)


class Histogram:
    """A count for each bucket and for +Inf, then the sum. Observed on the event loop only."""

    def __init__(self, counters: SharedCounters, bounds: Sequence[float]) -> None:
        self._counters, self._bounds = counters, bounds
        self._first = counters.new_counters(len(bounds) + 2)
        self._sum = self._first + len(bounds) + 1

    def observe(self, value: float, times: int = 1) -> None:
        slots = self._counters.own
        slots[self._first + bisect_left(self._bounds, value)] += times
        slots[self._sum] += value * times

    def has_counts(self) -> bool:
        return self._counters.total(self._sum) > 0

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> None:
        counts = itertools.accumulate(self._counters.total(slot) for slot in range(self._first, self._sum))
        buckets = list(zip([*map(str, self._bounds), "+Inf"], counts, strict=True))
        family.add_metric(labels, buckets, self._counters.total(self._sum))

"""Whether a server kept up with an open loop, and up to what rate. A mean over the whole run tells neither."""

from collections.abc import Sequence
from dataclasses import dataclass

from convserve_loadtests.driver import Load
from convserve_loadtests.request_log import RequestOutcome, Requests, TimeSlice
from convserve_loadtests.shapes import LEVELS

MOST_FAILED = 0.01  # of a slice's requests
# A server can fall behind for a long time before anything fails, and only its queue shows it. Random arrivals make
# short queues at any rate, so the median must pass both of these.
QUEUED_MS, QUEUED_TIMES_QUICKEST = 500, 5


@dataclass(frozen=True)
class KeepingUp:
    kept_up: bool  # in every slice
    up_to_per_s: float | None  # None if it fell behind, and no lower rate was held before that
    behind_s: float  # the length of the slices in which it was behind
    first_behind_s: float | None
    median_limit_ms: float  # a slice with a higher median latency is behind


def keeping_up(load: Load, requests: Requests, timeline: Sequence[TimeSlice]) -> KeepingUp | None:
    """None for a closed loop, which slows down with the server, and for a run that sent nothing."""
    if not load.rate or not len(requests):
        return None
    good = requests.latency[requests.outcome == RequestOutcome.GOOD]
    limit_ms = max(QUEUED_MS, QUEUED_TIMES_QUICKEST * 1000 * float(good.min()) if len(good) else 0)
    behind = [
        part
        for part in timeline
        if part.failed_per_s > MOST_FAILED * part.offered_per_s
        or (part.latency_ms and part.latency_ms["p50"] > limit_ms)
    ]
    rates = [load.rate * _top_level(load, part) for part in timeline]
    if not behind:
        return KeepingUp(True, max(rates), 0, None, limit_ms)
    first, up_to = timeline.index(behind[0]), None
    lower = [
        rate for rate, part in zip(rates[:first], timeline, strict=False) if rate < rates[first] and part.good_per_s
    ]
    if lower and load.shape in ("ramp", "spike"):
        # A queue takes time to grow, so a ramp passes the server's limit some slices before that shows.
        up_to = min(max(lower), max(part.good_per_s for part in timeline))
    return KeepingUp(False, up_to, sum(part.end_s - part.start_s for part in behind), behind[0].start_s, limit_ms)


def _top_level(load: Load, part: TimeSlice) -> float:
    """Taken just inside the slice's ends, as a spike may begin or end exactly at one."""
    inside = (part.start_s / load.duration_s + 1e-9, part.end_s / load.duration_s - 1e-9)
    return round(max(map(LEVELS[load.shape], inside)), 6)

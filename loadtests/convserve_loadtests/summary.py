"""The figures of one finished run. Field names are the keys of the JSON."""

import itertools
from dataclasses import dataclass

import numpy as np

from convserve_loadtests.driver import NOTICEABLE_S, Driver, Load
from convserve_loadtests.keeping_up import KeepingUp, keeping_up
from convserve_loadtests.request_log import Floats, RequestOutcome, Requests, TimeSlice
from convserve_loadtests.server_time import ServerTime
from convserve_loadtests.shapes import PEAKS, SOAK_CLIMB

PERCENTILES = {"p50": 50, "p90": 90, "p95": 95, "p99": 99, "p99.9": 99.9, "max": 100}


@dataclass(frozen=True)
class Generator:
    cpu_share: float
    send_lag_ms: dict[str, float] | None
    bottleneck: str | None  # why the figures may show the generator's limit, not the server's


@dataclass(frozen=True)
class Summary:
    load: Load
    duration_s: float
    offered_per_s: float
    good_per_s: float
    peak_good_per_s: float | None  # of a closed loop that reached its shape's peak, while it was there
    keeping_up: KeepingUp | None
    last_good_s: float | None  # when the last request that got a good answer was planned
    requests: int
    good: int
    failed: int  # the next four together
    refused: int
    timeouts: int
    errors: int
    unsent: int
    faults: dict[str, int]
    latency_ms: dict[str, float] | None
    top1: float | None
    scored: int
    generator: Generator
    server: ServerTime | None
    drift: dict[str, TimeSlice] | None  # a soak's first and last fifth at full load
    timeline: list[TimeSlice]


def summarise(driver: Driver, requests: Requests, server: ServerTime | None) -> Summary:
    seconds, answers = driver.sending_s, np.sort(requests.good_arrivals())

    def window(start: float, end: float) -> TimeSlice:
        part, width = requests.between(start, end), end - start
        first, last = np.searchsorted(answers, [start, end]).tolist()
        rates = len(part) / width, (last - first) / width, part.failed() / width
        return TimeSlice(start, end, *rates, _spread(part.waits()))

    whole, drift = window(0, seconds), None
    if driver.load.shape == "soak" and (climb := SOAK_CLIMB * driver.load.duration_s) < seconds:
        fifth = (seconds - climb) / 5
        drift = {"early": window(climb, climb + fifth), "late": window(seconds - fifth, seconds)}
    edges = np.linspace(0, seconds, np.clip(len(requests) // 25, 5, 50) + 1).tolist()
    lag_ms = _spread(requests.lag) if driver.load.rate else None
    timeline = [window(start, end) for start, end in itertools.pairwise(edges)]
    peak_start, peak_end = (share * driver.load.duration_s for share in PEAKS[driver.load.shape])
    peak = window(peak_start, min(peak_end, seconds)) if driver.load.concurrency and peak_start < seconds else None
    good = requests.planned[requests.outcome == RequestOutcome.GOOD]
    return Summary(
        load=driver.load,
        duration_s=seconds,
        offered_per_s=whole.offered_per_s,
        good_per_s=whole.good_per_s,
        peak_good_per_s=peak.good_per_s if peak else None,
        keeping_up=keeping_up(driver.load, requests, timeline),
        last_good_s=float(good[-1]) if len(good) else None,
        requests=len(requests),
        good=len(good),
        failed=requests.failed(),
        refused=requests.count(RequestOutcome.REFUSED),
        timeouts=requests.count(RequestOutcome.TIMEOUT),
        errors=requests.count(RequestOutcome.ERROR),
        unsent=requests.count(RequestOutcome.UNSENT),
        faults=dict(driver.faults.most_common()),
        latency_ms=whole.latency_ms,
        top1=driver.correct / driver.scored if driver.scored else None,
        scored=driver.scored,
        generator=Generator(driver.cpu_share, lag_ms, _bottleneck(driver, lag_ms, whole.latency_ms)),
        server=server,
        drift=drift,
        timeline=timeline,
    )


def _spread(seconds: Floats) -> dict[str, float] | None:
    """Milliseconds. Each percentile is a value that was seen, never one between two."""
    if not len(seconds):
        return None
    values = np.percentile(seconds, list(PERCENTILES.values()), method="inverted_cdf") * 1000
    return {"mean": float(seconds.mean()) * 1000, **dict(zip(PERCENTILES, values.tolist(), strict=True))}


def _bottleneck(driver: Driver, lag_ms: dict[str, float] | None, latency_ms: dict[str, float] | None) -> str | None:
    # An open loop that keeps to its plan is sound however busy it is. A closed loop slows down in silence.
    late = lag_ms and latency_ms and lag_ms["p99"] > max(NOTICEABLE_S * 1000, latency_ms["p99"] / 5)
    if driver.cpu_share > 0.9 and (late or driver.held or driver.load.concurrency):
        return f"it used {driver.cpu_share:.0%} of its one core; spread the load over several machines"
    if driver.held:
        return "requests had to wait for a free connection; raise --max-connections"
    if unsent := driver.log.counts[RequestOutcome.UNSENT]:
        return f"it could not send {unsent:,} requests; check `ulimit -n` and the machine's load"
    if late and lag_ms:
        return f"1% of requests left {lag_ms['p99']:,.0f} ms late or more; give it a core of its own"
    if not driver.load.concurrency:
        return None
    if (own := driver.cpu_share / driver.load.concurrency) > 0.1:
        return f"its own work took {own:.0%} of each round trip; raise --concurrency to find the server's limit"
    if driver.stalled_s > driver.sending_s / 10:
        return f"it ran behind for {driver.stalled_s:.1f} s in all; give it a core of its own"
    return None

"""The search for the highest Poisson rate that meets a latency bound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from convserve_loadtests.driver import Driver
from convserve_loadtests.summary import Summary
from convserve_loadtests.thresholds import LatencyBound
from convserve_loadtests.verdicts import Verdict

RESOLUTION = 0.05
FEWEST_REQUESTS = 5  # in a trial; this sets the lowest rate that is tried
_STEPS = (1.25, 1.5, 2, 4)  # small at first, since a first guess is often near


@dataclass(frozen=True)
class Trial:
    rate: float
    passed: bool
    verdicts: list[Verdict]
    summary: Summary


@dataclass(frozen=True)
class Search:
    bounds: list[str]
    rate: float | None  # the highest that passed
    failed_rate: float | None  # the lowest that failed
    resolution: float
    converged: bool  # those two are within the resolution
    generator_limited: bool  # the generator may be why `failed_rate` failed
    trials: list[Trial]


def conclude(bounds: Sequence[LatencyBound], trials: list[Trial]) -> Search:
    rate = max((trial.rate for trial in trials if trial.passed), default=None)
    failed = min((trial for trial in trials if not trial.passed), key=lambda trial: trial.rate, default=None)
    return Search(
        bounds=[bound.text for bound in bounds],
        rate=rate,
        failed_rate=failed.rate if failed else None,
        resolution=RESOLUTION,
        converged=bool(rate and failed and failed.rate <= rate * (1 + RESOLUTION)),
        generator_limited=bool(failed and failed.summary.generator.bottleneck),
        trials=trials,
    )


def next_rate(search: Search, lowest: float, highest: float) -> float | None:
    """Widen until one rate has passed and one has failed, then bisect. None when there is nothing left to try."""
    if search.rate and search.failed_rate:
        return None if search.converged else math.sqrt(search.rate * search.failed_rate)
    step, last = _STEPS[min(len(search.trials), len(_STEPS)) - 1], search.trials[-1].rate
    if search.rate:
        return min(last * step, highest) if last < highest else None
    return max(last / step, lowest) if last > lowest else None


class MissCounter:
    """Tells when a running trial has missed a bound more often than its whole plan allows."""

    def __init__(self, bound: LatencyBound, driver: Driver) -> None:
        self._bound, self._driver = bound, driver
        self._judged = self._misses = 0

    def lost(self) -> bool:
        # A request older than the bound has met it or never will, so there is no need to wait for its answer.
        recent, edge = self._driver.log.requests(self._judged), self._driver.now() - self._bound.seconds
        due, young = recent.between(0, edge), recent.between(edge, math.inf)
        self._judged += len(due)
        self._misses += due.misses(self._bound.seconds)
        return self._misses + young.failed() > self._bound.allowed_misses(len(self._driver.plan))

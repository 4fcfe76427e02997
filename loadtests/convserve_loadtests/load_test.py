"""A whole load test: prepare, run once or search, and judge."""

import dataclasses
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from convserve.terminal import note, printable
from convserve_loadtests.driver import SYSTEM_CLOCK, Clock, Driver, Load
from convserve_loadtests.payloads import Payload, load_payloads
from convserve_loadtests.progress import live_progress
from convserve_loadtests.request_log import Requests
from convserve_loadtests.search import FEWEST_REQUESTS, MissCounter, Search, Trial, conclude, next_rate
from convserve_loadtests.server_time import Reading, read_metrics, server_time
from convserve_loadtests.settings import DEFAULT_RATE, LoadSettings
from convserve_loadtests.summary import Summary, summarise
from convserve_loadtests.target import Target, connect
from convserve_loadtests.thresholds import LatencyBound
from convserve_loadtests.verdicts import Verdict, judge


@dataclass(frozen=True)
class Report:
    url: str
    protocol: str
    model: str | None
    images: str
    image_count: int  # how many were sent in turn
    passed: bool
    interrupted: bool
    thresholds: list[Verdict]
    slo: Search | None
    summary: Summary  # of a search: the trial at the highest passing rate, or else the last one

    def json(self) -> str:
        """The summary's keys are at the top level."""
        fields = dataclasses.asdict(self)
        return orjson.dumps(fields.pop("summary") | fields).decode()


async def load_test(settings: LoadSettings, interrupt: threading.Event, clock: Clock = SYSTEM_CLOCK) -> Report:
    """Setting `interrupt` ends the test early, with a report of what has been measured."""
    async with connect(settings) as target:
        payloads = load_payloads(settings, target.model)
        await target.try_out(payloads)
        runner = _Runner(settings, target, payloads, interrupt, clock)
        search = None
        if settings.slo:
            search, requests, summary = await runner.search()
        else:
            rate = None if settings.concurrency else settings.rate or DEFAULT_RATE
            requests, summary = await runner.run(Load(settings.duration_s, rate, settings.concurrency, settings.shape))
    verdicts = [judge(bound, requests, summary) for bound in settings.thresholds]
    found = search is None or search.rate is not None
    return Report(
        url=target.name,
        protocol=settings.protocol,
        model=target.model.name if target.model else None,
        images=printable(settings.images),
        image_count=len(payloads),
        passed=found and all(verdict.passed for verdict in verdicts) and not interrupt.is_set(),
        interrupted=interrupt.is_set(),
        thresholds=verdicts,
        slo=search,
        summary=summary,
    )


@dataclass
class _Runner:
    settings: LoadSettings
    target: Target
    payloads: Sequence[Payload]
    interrupt: threading.Event
    clock: Clock

    async def run(self, load: Load, bounds: Sequence[LatencyBound] = ()) -> tuple[Requests, Summary]:
        """One run, which ends early once it can no longer meet one of `bounds`."""
        driver = Driver(self.target, self.payloads, load, self.settings, self.clock)
        counters = [MissCounter(bound, driver) for bound in bounds]
        before = await self._metrics()
        with live_progress(driver) as show:

            def should_stop() -> bool:
                show()
                return self.interrupt.is_set() or any(counter.lost() for counter in counters)

            await driver.run(should_stop)
        requests = driver.log.requests()
        return requests, summarise(driver, requests, server_time(before, await self._metrics()))

    async def search(self) -> tuple[Search, Requests, Summary]:
        settings, bounds = self.settings, self.settings.slo_bounds
        lowest = FEWEST_REQUESTS / settings.duration_s
        rate: float | None = settings.rate or min(max(await self._first_guess(), lowest), settings.max_rate)
        trials: list[Trial] = []
        search = conclude(bounds, trials)
        while rate and len(trials) < settings.trials:
            # This waits behind whatever an overloaded trial has left in the server's queue.
            await self.target.post(self.payloads[0], settings.timeout_s)
            requests, summary = await self.run(Load(settings.duration_s, rate), bounds)
            verdicts = [judge(bound, requests, summary) for bound in bounds]
            passed = all(verdict.passed for verdict in verdicts) and not self.interrupt.is_set()
            if passed or search.rate is None:
                shown = requests, summary
            if self.interrupt.is_set():  # an unfinished trial shows nothing about its rate
                break
            trials.append(Trial(rate, passed, verdicts, summary))
            measured = "; ".join(verdict.measured for verdict in verdicts)
            note(f"Trial {len(trials)}: {rate:,.1f} a second {'passed' if passed else 'failed'} ({measured})")
            search = conclude(bounds, trials)
            rate = next_rate(search, lowest, settings.max_rate)
        return search, *shown

    async def _first_guess(self) -> float:
        """Somewhat under what a short closed loop gets, since queues grow long before a server is full."""
        _, summary = await self.run(Load(min(2, self.settings.duration_s), concurrency=16))
        return 0.75 * summary.good_per_s

    async def _metrics(self) -> Reading:
        return read_metrics(await self.target.get("metrics"), self.target.model.name if self.target.model else None)

"""One run of load against a target, in an open or a closed loop."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convserve_loadtests.payloads import Payload
from convserve_loadtests.request_log import Floats, RequestLog, RequestOutcome
from convserve_loadtests.settings import MAX_REQUESTS, LoadSettings
from convserve_loadtests.shapes import LEVELS, Shape
from convserve_loadtests.target import Target

TICK_S = 0.02
TIMER_STEP_S = 0.001  # uvloop rounds a shorter sleep down to none, and the wait would spin
# Requests begun in one turn of the loop. A backlog sent all at once would need a new connection for each, and the
# cost of those would grow the next backlog. In bursts it reuses connections, and the generator catches up.
BURST = 16
NOTICEABLE_S = 0.005  # a delay of the generator's own that timers and one turn of the loop do not explain


class Clock(NamedTuple):
    """In seconds. The event loop's own clock will not do, as uvloop's counts whole milliseconds."""

    wall: Callable[[], float]
    cpu: Callable[[], float]  # of this thread


SYSTEM_CLOCK = Clock(time.perf_counter, time.thread_time)


@dataclass(frozen=True)
class Load:
    """`rate` (requests a second) or `concurrency` is the load at the shape's peak."""

    duration_s: float
    rate: float | None = None
    concurrency: int | None = None
    shape: Shape = "steady"


def arrivals(rate: float, duration_s: float, shape: Shape, seed: int) -> Floats:
    """Planned send times: a Poisson process, given that its count is the expected one.

    Such times are independent draws from the shape. With a free count, 400 requests would miss the rate by some 5%.
    """
    edges = np.linspace(0, 1, 1001)
    levels = [LEVELS[shape](middle) for middle in (edges[:-1] + edges[1:]) / 2]
    expected = np.cumsum([0, *levels]) * rate * duration_s / len(levels)
    draws = np.random.default_rng(seed).uniform(0, expected[-1], max(1, round(expected[-1])))
    return np.interp(np.sort(draws), expected, edges * duration_s)


class Driver:
    """Call `run` once. The public attributes can be read while it runs, and hold the results afterwards."""

    def __init__(
        self, target: Target, payloads: Sequence[Payload], load: Load, settings: LoadSettings, clock: Clock
    ) -> None:
        self._target, self._payloads, self._settings, self._clock = target, payloads, settings, clock
        self.load = load
        self.plan = arrivals(load.rate, load.duration_s, load.shape, settings.seed) if load.rate else np.empty(0)
        self.log = RequestLog()
        self.faults: Counter[str] = Counter()
        self.scored = self.correct = 0
        self.sending_s = load.duration_s  # less, if the run is stopped
        self.held = 0  # requests that had to wait for a connection
        self.cpu_share = 0.0  # of one core, while sending
        self.stalled_s = 0.0  # how long the event loop was noticeably behind
        self._start = 0.0
        self._slots = asyncio.Semaphore(settings.max_connections)

    def now(self) -> float:
        return self._clock.wall() - self._start

    async def run(self, should_stop: Callable[[], bool]) -> None:
        """Send the load, asking `should_stop` at every tick. Returns once each request that was begun has ended."""
        self._start, cpu_start = self._clock.wall(), self._clock.cpu()
        async with asyncio.TaskGroup() as tasks:
            planner = tasks.create_task(self._open_loop(tasks))
            for user in range(self.load.concurrency or 0):
                tasks.create_task(self._closed_loop(user))
            while (before := self.now()) < self.sending_s or not planner.done():
                await asyncio.sleep(TICK_S)
                if (late := self.now() - before - TICK_S) > NOTICEABLE_S:
                    self.stalled_s += late
                if should_stop() or len(self.log.planned) > MAX_REQUESTS:
                    self.sending_s = min(self.sending_s, self.now())
                    planner.cancel()
                    break
            self.cpu_share = (self._clock.cpu() - cpu_start) / self.now()

    async def _open_loop(self, tasks: asyncio.TaskGroup) -> None:
        for number, planned in enumerate(map(float, self.plan)):
            if number % BURST == 0:
                await asyncio.sleep(0)
            while (wait := planned - self.now()) > 0:
                await asyncio.sleep(max(wait, TIMER_STEP_S))
            self.held += self._slots.locked()
            await self._slots.acquire()
            tasks.create_task(self._send_in_slot(self.log.open(planned)))

    async def _send_in_slot(self, number: int) -> None:
        await self._send(number)
        self._slots.release()

    async def _closed_loop(self, user: int) -> None:
        level, users = LEVELS[self.load.shape], self.load.concurrency or 0
        while (now := self.now()) < self.sending_s:
            if user >= math.ceil(level(now / self.load.duration_s) * users):
                await asyncio.sleep(TICK_S)
            elif await self._send(self.log.open(now)) in (RequestOutcome.ERROR, RequestOutcome.UNSENT):
                await asyncio.sleep(0)  # a failure to connect can come without a wait, and would starve the loop

    async def _send(self, number: int) -> RequestOutcome:
        """The time-out, like the latency, counts from the planned time."""
        sent = self.now()
        if (seconds := self.log.planned[number] + self._settings.timeout_s - sent) <= 0:
            self.faults["still unsent at --timeout"] += 1
            self.log.close(number, sent, sent, RequestOutcome.UNSENT)
            return RequestOutcome.UNSENT
        payload = self._payloads[number % len(self._payloads)]
        reply = await self._target.post(payload, seconds)
        self.log.close(number, sent, self.now(), reply.outcome)
        if reply.fault:
            self.faults[reply.fault] += 1
        elif reply.answer is not None and payload.truth is not None:
            self.scored += 1
            self.correct += reply.answer == payload.truth
        return reply.outcome

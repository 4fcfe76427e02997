"""One model's queue: who may wait, for how long, and who goes next."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from convserve.errors import ConvserveError
from convserve.runtime.outputs import Want
from convserve_service.errors import OverloadedError
from convserve_service.scheduling.clock import Clock
from convserve_service.scheduling.lane import Input, Outcome
from convserve_service.settings import Settings

OVERLOAD_WAIT_SHARE = 0.1  # of the queue time-out
OVERLOAD_ENDS_AFTER_S = 1.0  # without a refusal
SMOOTHING = 0.2  # the newest batch's weight in the running cost of an image


class Job:
    """One request's images. `answer` gives an outcome for each, in order."""

    __slots__ = ("_left", "_outcomes", "answer", "arrived", "images", "taken", "tiny", "top_k", "trace", "want")

    def __init__(
        self,
        images: Sequence[Input],
        top_k: int,
        tiny: bool,
        arrived: float,
        trace: Any = None,
        want: Want = Want.ANSWER,
    ) -> None:
        self.images, self.top_k, self.want, self.arrived = images, top_k, want, arrived
        self.tiny = tiny  # so little work that handing it to a thread would cost more than doing it
        self.trace = trace  # the request's OpenTelemetry context
        self.answer: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
        self._outcomes: list[Any] = [None] * len(images)
        self.taken, self._left = 0, len(images)

    def settle(self, position: int, outcome: Outcome) -> None:
        self._outcomes[position] = outcome
        self._left -= 1
        if not self._left and not self.answer.done():
            self.answer.set_result(self._outcomes)

    def fail(self, error: ConvserveError) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


class Queue:
    """Requests take turns, one image at a time, so a large one cannot starve the rest. Event loop only.

    A burst may wait for up to the queue time-out. More than that is lasting overload, where a long queue only
    adds delay: the queue is cut to a tenth and stays so, and the excess is refused at once, until the load eases.
    """

    def __init__(self, settings: Settings, clock: Clock, cost_s: float, count_depth: Callable[[int], None]) -> None:
        self._max_images, self._timeout_s = settings.max_queue, settings.queue_timeout_s
        self._clock, self._count_depth = clock, count_depth
        self._jobs: deque[Job] = deque()
        self._overloaded_until = 0.0
        self._turn_s = 0.0  # how often an image leaves the queue when every lane is busy
        self.images = 0
        self.cost_s = cost_s  # what a lane spends on an image, decoding included: a guess at first, then as measured
        self.lane_time_s = 0.0  # what this queue has had of the lanes; the one that has had least goes next

    def catch_up(self, lane_time_s: float) -> None:
        """After a time without work, which earns no credit."""
        self.lane_time_s = max(self.lane_time_s, lane_time_s)

    def learn_cost(self, cost_s: float, lanes: float) -> None:
        """From what an image of the last batch took, and the share of the lanes that this queue gets."""
        # One huge image must not pass for overload, so a single batch can only move the estimate so far.
        self.cost_s += SMOOTHING * (min(cost_s, 3 * self.cost_s) - self.cost_s)
        self._turn_s = self.cost_s / lanes

    def check_room(self, images: int = 1) -> None:
        """Raise OverloadedError if a request that came now would wait too long, or not fit."""
        if not self._jobs:
            return
        now = self._clock.now()
        short_s = self._timeout_s * OVERLOAD_WAIT_SHARE
        allowed_s = short_s if now < self._overloaded_until else self._timeout_s
        if len(self._jobs) * self._turn_s > allowed_s:
            if now >= self._overloaded_until:
                self._shed_newest(keep=int(short_s / self._turn_s))
            self._overloaded_until = now + OVERLOAD_ENDS_AFTER_S
            raise self._too_slow()
        if self.images + images > self._max_images:
            raise OverloadedError(f"the queue is full at {self._max_images} images (--max-queue); try again shortly")

    def add(self, job: Job) -> None:
        self.check_room(len(job.images))
        self._jobs.append(job)
        self._count(len(job.images))

    def first(self) -> Job:
        return self._jobs[0]

    def take(self, most: int) -> list[tuple[Job, int]]:
        """Up to `most` images that can share a batch with the first: each one's job, and its place there."""
        jobs = self._jobs
        taken: list[tuple[Job, int]] = []
        first = jobs[0]
        while jobs and len(taken) < most:
            job = jobs[0]
            if job.tiny != first.tiny:
                break
            jobs.popleft()
            taken.append((job, job.taken))
            job.taken += 1
            if job.taken < len(job.images):
                jobs.append(job)
        self._count(-len(taken))
        self.lane_time_s += self.cost_s * len(taken)
        return taken

    def remove(self, job: Job) -> None:
        """Forget the images of `job` that have not started."""
        if waiting := len(job.images) - job.taken:
            self._jobs.remove(job)
            job.taken += waiting
            self._count(-waiting)

    def expire(self) -> None:
        """Refuse requests that have not started in time. Admission is an estimate; this is the guarantee."""
        oldest = self._clock.now() - self._timeout_s
        self._refuse([job for job in self._jobs if not job.taken and job.arrived < oldest])

    def _shed_newest(self, keep: int) -> None:
        self._refuse([job for job in self._jobs if not job.taken][keep:])

    def _refuse(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.remove(job)
            job.fail(self._too_slow())

    def _too_slow(self) -> OverloadedError:
        return OverloadedError("the server has more work than it can do in time (--queue-timeout-s); try again shortly")

    def _count(self, change: int) -> None:
        self.images += change
        self._count_depth(change)

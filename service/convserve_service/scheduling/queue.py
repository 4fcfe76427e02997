"""One model's queue: who may wait, for how long, and who goes next."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from convserve.errors import ConvserveError
from convserve.runtime.outputs import Want
from convserve_service.errors import OverloadedError
from convserve_service.scheduling.clock import Clock
from convserve_service.scheduling.lane import Input, Outcome
from convserve_service.scheduling.wait_limit import WaitLimit
from convserve_service.settings import Settings

SMOOTHING = 0.2  # the newest batch's weight in the running cost of an image


class Job:
    """One request's images. `answer` gives an outcome for each, in order."""

    __slots__ = (
        "_left",
        "_outcomes",
        "answer",
        "arrived",
        "images",
        "large",
        "taken",
        "tiny",
        "top_k",
        "trace",
        "want",
    )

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
        self.large = False  # whether any of its images has gone to the lanes for large ones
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

    A request is refused at once if it would wait longer than `WaitLimit` allows.
    """

    def __init__(self, settings: Settings, clock: Clock, cost_s: float, count_depth: Callable[[int], None]) -> None:
        self._max_images, self._timeout_s = settings.max_queue, settings.queue_timeout_s
        self._clock, self._count_depth = clock, count_depth
        self._jobs: OrderedDict[Job, list[int]] = OrderedDict()  # the places of each one's waiting images, last first
        self._limit = WaitLimit(settings.queue_timeout_s)
        self._emptied_at = 0.0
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
        if len(self._jobs) * self._turn_s > self._limit.seconds:
            if self._limit.note_refusal(self._clock.now()):
                self._shed()
            raise _too_slow()
        if self.images + images > self._max_images:
            raise OverloadedError(f"the queue is full at {self._max_images} images (--max-queue); try again shortly")

    def add(self, job: Job, positions: list[int]) -> None:
        """`positions` are last first. A job that has begun is never refused."""
        if self._limit.is_lowered:
            now = self._clock.now()
            self._limit.note_arrival(now, idle_s=0 if self._jobs else now - self._emptied_at)
        if waiting := self._jobs.get(job):
            waiting[:0] = positions
        else:
            if not job.taken:
                self.check_room(len(positions))
            self._jobs[job] = positions
        self._count(len(positions))

    def put_back(self, job: Job, position: int) -> None:
        """An image that was taken, and that its batch had no time for. It goes next."""
        self._jobs.setdefault(job, []).append(position)
        self._jobs.move_to_end(job, last=False)
        self._count(1)

    def first(self) -> Job:
        return next(iter(self._jobs))

    def take(self, most: int) -> list[tuple[Job, int]]:
        """Up to `most` images that can share a batch with the first: each one's job, and its place there."""
        jobs, tiny = self._jobs, self.first().tiny
        taken: list[tuple[Job, int]] = []
        while jobs and len(taken) < most:
            job, positions = jobs.popitem(last=False)
            if job.tiny != tiny:
                jobs[job] = positions
                jobs.move_to_end(job, last=False)
                break
            taken.append((job, positions.pop()))
            job.taken += 1
            if positions:
                jobs[job] = positions
        self._count(-len(taken))
        self.lane_time_s += self.cost_s * len(taken)
        return taken

    def remove(self, job: Job) -> None:
        """Forget the images of `job` that have not started."""
        if waiting := self._jobs.pop(job, None):
            self._count(-len(waiting))

    def note_departure(self, job: Job) -> None:
        """Its client has given up."""
        now = self._clock.now()
        if self._limit.note_departure(now, now - job.arrived, len(job.images) * self._turn_s):
            self._shed()

    def expire(self) -> None:
        """Refuse requests that have not started in time. Admission is an estimate; this is the guarantee."""
        now = self._clock.now()
        if late := [job for job in self._jobs if not job.taken and job.arrived < now - self._timeout_s]:
            self._refuse(late)
            if self._limit.note_refusal(now):
                self._shed()

    def _shed(self) -> None:
        """Down to the limit. The oldest go, as their clients are the nearest to giving up."""
        if self._turn_s:
            unstarted = [job for job in self._jobs if not job.taken]
            self._refuse(unstarted[: -max(1, int(self._limit.seconds / self._turn_s))])

    def _refuse(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.remove(job)
            job.fail(_too_slow())

    def _count(self, change: int) -> None:
        self.images += change
        self._count_depth(change)
        if not self.images:
            self._emptied_at = self._clock.now()


def _too_slow() -> OverloadedError:
    return OverloadedError("the server has more work than it can do in time (--queue-timeout-s); try again shortly")

"""One model's queue: who may wait, for how long, and who goes next."""

import asyncio
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from convserve.errors import ConvserveError
from convserve_service.errors import OverloadedError
from convserve_service.scheduling.lane import Input, Outcome, View
from convserve_service.settings import Settings
from convserve_service.telemetry.shared_counters import SharedCounters

OVERLOAD_WAIT_SHARE = 0.1  # of the queue time-out
OVERLOAD_ENDS_AFTER_S = 1.0  # without a refusal
UNRANKED = 0  # the top_k that asks for all probabilities, in the labels' order


class Job:
    """One request's images. `answer` gives an outcome for each, in order."""

    __slots__ = ("answer", "arrived", "images", "left", "outcomes", "taken", "tiny", "top_k", "trace", "view")

    def __init__(self, images: Sequence[Input], top_k: int, tiny: bool, view: View | None = None) -> None:
        self.images, self.top_k, self.view = images, top_k, view
        self.tiny = tiny  # so little work that handing it to a thread would cost more than doing it
        self.answer: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
        self.outcomes: list[Outcome] = [[]] * len(images)
        self.taken, self.left = 0, len(images)
        self.arrived = perf_counter()
        self.trace: Any = None  # the request's OpenTelemetry context

    def settle(self, position: int, outcome: Outcome) -> None:
        self.outcomes[position] = outcome
        self.left -= 1
        if not self.left and not self.answer.done():
            self.answer.set_result(self.outcomes)

    def fail(self, error: ConvserveError) -> None:
        if not self.answer.done():
            self.answer.set_exception(error)


class Queue:
    """Requests take turns, one image at a time, so a large one cannot starve the rest. Event loop only.

    A burst may wait for up to the queue time-out. More than that is lasting overload, where a long queue only
    adds delay: the queue is cut to a tenth and stays so, and the excess is refused at once, until the load eases.
    """

    def __init__(self, settings: Settings, counters: SharedCounters, depth_slot: int) -> None:
        self._max_images, self._timeout_s = settings.max_queue, settings.queue_timeout_s
        self._jobs: deque[Job] = deque()
        self._overloaded_until = 0.0
        self._counters, self._depth_slot = counters, depth_slot
        self.images = 0
        self.turn_s = 0.0  # how often an image leaves the queue when every lane is busy; the batcher measures it
        self.lane_time_s = 0.0  # what the batcher has given this queue; the one that has had least goes next

    def check_room(self, images: int = 1) -> None:
        """Raise OverloadedError if a request that came now would wait too long, or not fit."""
        if not self._jobs:
            return
        now = perf_counter()
        short_s = self._timeout_s * OVERLOAD_WAIT_SHARE
        allowed_s = short_s if now < self._overloaded_until else self._timeout_s
        if len(self._jobs) * self.turn_s > allowed_s:
            if now >= self._overloaded_until:
                self._shed_newest(keep=int(short_s / self.turn_s))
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
            if job.tiny != first.tiny or job.view is not first.view:
                break
            jobs.popleft()
            taken.append((job, job.taken))
            job.taken += 1
            if job.taken < len(job.images):
                jobs.append(job)
        self._count(-len(taken))
        return taken

    def remove(self, job: Job) -> None:
        """Forget the images of `job` that have not started."""
        if waiting := len(job.images) - job.taken:
            self._jobs.remove(job)
            job.taken += waiting
            self._count(-waiting)

    def expire(self) -> None:
        """Refuse requests that have not started in time. Admission is an estimate; this is the guarantee."""
        oldest = perf_counter() - self._timeout_s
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
        self._counters.own[self._depth_slot] += change

"""In a flood, the event loop stops for moments, so that it refuses requests in bunches.

One at a time, each refusal would interrupt a lane and find the caches cold, which costs half as much again.
"""

import asyncio
import threading
from collections.abc import Callable

from convserve_service.scheduling.clock import Clock

NAP_S = 0.008  # less the time that the loop has been awake, so a loop that is busy never naps


class Naps:
    def __init__(self, clock: Clock, lanes_are_busy: Callable[[], bool]) -> None:
        self._clock, self._lanes_are_busy = clock, lanes_are_busy
        self._due, self._awake_since = False, 0.0
        self.lane_ended = threading.Event()  # a lane must never wait for its next batch

    def take_soon(self) -> None:
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._take)

    def _take(self) -> None:
        if self._lanes_are_busy():
            self.lane_ended.wait(self._awake_since + NAP_S - self._clock.now())
        self._due, self._awake_since = False, self._clock.now()

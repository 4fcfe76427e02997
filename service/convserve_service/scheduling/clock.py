"""The scheduler's one source of time, so that a test can put its own in its place."""

import asyncio
from collections.abc import Callable
from time import perf_counter


class Clock:
    now = staticmethod(perf_counter)  # uvloop's own clock counts whole milliseconds

    def call_later(self, seconds: float, callback: Callable[[], object]) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, callback)

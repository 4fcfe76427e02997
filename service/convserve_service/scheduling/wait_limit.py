"""How long a request may wait in a queue: long in a burst, short in overload, where a long queue only adds delay."""

import math

OVERLOAD_SHARE, LEAST_SHARE = 0.1, 0.02  # of the queue time-out
CALM_S = (
    1.5  # without a refusal. Longer than `Retry-After`, or clients that come back together would each time refill it
)
# Departures are a sign of overload when they go on for this long, and are for this share of the work. One client
# that ends, with however many requests under way, is not.
DEPARTURES, DEPARTURES_S, DEPARTURES_SHARE = 3, 0.25, 0.1


class WaitLimit:
    """It starts at the queue time-out. It falls when that is reached, or when clients give up, and rises as lanes idle.

    The methods that return something tell whether it fell, so that the queue must be cut.
    """

    def __init__(self, timeout_s: float) -> None:
        self.seconds = self._timeout_s = timeout_s
        self.is_lowered = False
        self._refused_at = self._departing_since = -math.inf
        self._departures, self._departed_work_s = 0, 0.0

    def note_refusal(self, now: float) -> bool:
        self._refused_at = now
        if self.is_lowered:
            return False
        self._set(self._timeout_s * OVERLOAD_SHARE)
        return True

    def note_departure(self, now: float, waited_s: float, work_s: float) -> bool:
        """A client gave up after `waited_s`. Its request was to have all the lanes for `work_s`."""
        if waited_s < self._timeout_s * LEAST_SHARE:  # no queue could have been short enough
            return False
        if now - self._departing_since > self._timeout_s:
            self._departing_since, self._departures, self._departed_work_s = now, 0, 0
        self._departures += 1
        self._departed_work_s += work_s
        span_s = now - self._departing_since
        if self._departures < DEPARTURES or span_s < DEPARTURES_S or self._departed_work_s < DEPARTURES_SHARE * span_s:
            return False
        self._refused_at, self._departing_since = now, -math.inf
        self._set(min(self.seconds, waited_s) / 2)
        return True

    def note_arrival(self, now: float, idle_s: float) -> None:
        """`idle_s` is how long the queue has been empty. That much more could have been accepted."""
        is_over = now - self._refused_at >= (CALM_S if idle_s else max(CALM_S, self._timeout_s))
        self._set(self._timeout_s if is_over else self.seconds + idle_s)

    def _set(self, seconds: float) -> None:
        self.seconds = min(max(seconds, self._timeout_s * LEAST_SHARE), self._timeout_s)
        self.is_lowered = self.seconds < self._timeout_s

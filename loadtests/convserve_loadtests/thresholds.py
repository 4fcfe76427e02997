"""Bounds on a run, such as `p99=200ms`, and how they are written."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from convserve.errors import ConvserveError

_NUMBER = r"(\d+(?:\.\d+)?)"


@dataclass(frozen=True)
class LatencyBound:
    """At least `share` of all requests get a good answer within `seconds`. A quick refusal is a miss too."""

    text: str
    share: Fraction
    seconds: float

    def allowed_misses(self, requests: int) -> int:
        return math.floor(requests * (1 - self.share))


@dataclass(frozen=True)
class FigureBound:
    """A floor for `good_per_s` and `top1`, or a ceiling for the share of requests that ended in some other way."""

    text: str
    name: str
    limit: float


def latency_bound(text: str) -> LatencyBound:
    found = re.fullmatch(rf"p{_NUMBER}={_NUMBER}(ms|s)", text)
    if not found or not 0 < float(found[1]) <= 100 or not float(found[2]):
        raise ConvserveError(f"{text!r} is not a latency bound; write it as p99=200ms or p99.9=1.5s")
    return LatencyBound(text, Fraction(found[1]) / 100, float(found[2]) / (1000 if found[3] == "ms" else 1))


def threshold(text: str) -> LatencyBound | FigureBound:
    if re.match(r"p\d", text):
        return latency_bound(text)
    if found := re.fullmatch(rf"good_per_s={_NUMBER}", text):
        return FigureBound(text, "good_per_s", float(found[1]))
    found = re.fullmatch(rf"(top1|failed|refused|timeouts|errors)={_NUMBER}%", text)
    if not found or float(found[2]) > 100:
        raise ConvserveError(
            f"{text!r} is not a threshold; write p99=200ms, good_per_s=50, "
            "or a percentage such as top1=75% for top1, failed, refused, timeouts or errors"
        )
    return FigureBound(text, found[1], float(Fraction(found[2]) / 100))

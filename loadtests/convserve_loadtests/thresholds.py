"""Bounds on a run, such as `p99=200ms`: reading them, and judging a run by them."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from convserve.errors import ConvserveError

if TYPE_CHECKING:
    from convserve_loadtests.request_log import Requests
    from convserve_loadtests.summary import Summary

_NUMBER = r"(\d+(?:\.\d+)?)"


@dataclass(frozen=True)
class Verdict:
    threshold: str
    passed: bool
    measured: str


@dataclass(frozen=True)
class LatencyBound:
    """At least `share` of all requests get a good answer within `seconds`. A quick refusal is a miss too."""

    text: str
    share: Fraction
    seconds: float

    def allowed_misses(self, requests: int) -> int:
        return math.floor(requests * (1 - self.share))

    def judge(self, requests: "Requests", summary: "Summary") -> Verdict:
        misses, allowed = requests.misses(self.seconds), self.allowed_misses(len(requests))
        measured = f"{misses:,} of {len(requests):,} requests late or failed; {allowed:,} allowed"
        return Verdict(self.text, summary.good > 0 and misses <= allowed, measured)


@dataclass(frozen=True)
class FigureBound:
    """A floor for `good_per_s` and `top1`, or a ceiling for the share of requests that ended in some other way."""

    text: str
    name: str
    limit: float

    def judge(self, requests: "Requests", summary: "Summary") -> Verdict:
        if self.name == "good_per_s":
            return Verdict(self.text, summary.good_per_s >= self.limit, f"{summary.good_per_s:,.1f} a second")
        if self.name == "top1":
            if summary.top1 is None:
                return Verdict(self.text, False, "no answer to score")
            return Verdict(self.text, summary.top1 >= self.limit, f"{summary.top1:.2%}")
        count = requests.failed() if self.name == "failed" else getattr(summary, self.name)
        passed = summary.requests > 0 and count / summary.requests <= self.limit
        return Verdict(self.text, passed, f"{count:,} of {summary.requests:,} requests")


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

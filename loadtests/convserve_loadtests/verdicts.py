"""Judging a finished run by its thresholds."""

from dataclasses import dataclass

from convserve_loadtests.request_log import Requests
from convserve_loadtests.summary import Summary
from convserve_loadtests.thresholds import FigureBound, LatencyBound


@dataclass(frozen=True)
class Verdict:
    threshold: str
    passed: bool
    measured: str


def judge(bound: LatencyBound | FigureBound, requests: Requests, summary: Summary) -> Verdict:
    if isinstance(bound, LatencyBound):
        misses, allowed = requests.misses(bound.seconds), bound.allowed_misses(len(requests))
        measured = f"{misses:,} of {len(requests):,} requests late or failed; {allowed:,} allowed"
        return Verdict(bound.text, summary.good > 0 and misses <= allowed, measured)
    if bound.name == "good_per_s":
        return Verdict(bound.text, summary.good_per_s >= bound.limit, f"{summary.good_per_s:,.1f} a second")
    if bound.name == "top1":
        if summary.top1 is None:
            return Verdict(bound.text, False, "no answer to score")
        return Verdict(bound.text, summary.top1 >= bound.limit, f"{summary.top1:.2%}")
    count = requests.failed() if bound.name == "failed" else getattr(summary, bound.name)
    passed = summary.requests > 0 and count / summary.requests <= bound.limit
    return Verdict(bound.text, passed, f"{count:,} of {summary.requests:,} requests")

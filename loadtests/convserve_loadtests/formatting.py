"""A report in words and tables, which the terminal and the HTML page both show."""

from convserve.html import Table
from convserve_loadtests.driver import Load
from convserve_loadtests.keeping_up import MOST_FAILED, KeepingUp
from convserve_loadtests.load_test import Report
from convserve_loadtests.search import Search
from convserve_loadtests.server_time import ServerTime
from convserve_loadtests.summary import PERCENTILES, Summary
from convserve_loadtests.thresholds import latency_bound


def headline(report: Report) -> str:
    if search := report.slo:
        bounds = " and ".join(search.bounds)
        return f"{search.rate:,.1f} requests a second meet {bounds}" if search.rate else f"No rate tried meets {bounds}"
    summary = report.summary
    verdict = _verdict(summary, summary.keeping_up) if summary.keeping_up else _closed_loop_rate(summary)
    if summary.failed:
        return f"{_failed(summary)}. {verdict}"
    return verdict + (f", p99 {_ms(summary.latency_ms, 'p99')} ms" if summary.latency_ms else "")


def went_wrong(report: Report) -> bool:
    """Whether the headline is bad news."""
    if report.slo:
        return not report.slo.rate
    pace = report.summary.keeping_up
    return bool(report.summary.failed or (pace and not pace.kept_up))


def findings(report: Report) -> list[str]:
    """What lies behind the headline."""
    summary, found = report.summary, []
    if summary.failed:
        kind, count = next(iter(summary.faults.items()))
        found += [f"In the trial shown below, {_failed(summary)}."] if report.slo else []
        found.append(f"The most common failure was {kind} ({count:,}).")
        last = next(part for part in reversed(summary.timeline) if part.offered_per_s)
        if summary.last_good_s is not None and last.failed_per_s == last.offered_per_s:
            found.append(f"No request after {summary.last_good_s:,.1f} s got a good answer.")
    if (pace := summary.keeping_up) and not pace.kept_up and not report.slo:
        found.append(
            f"For {pace.behind_s:,.1f} of the {summary.duration_s:,.1f} s, first at {pace.first_behind_s:,.1f} s, over "
            f"{MOST_FAILED:.0%} of requests failed or the median latency was over {pace.median_limit_ms:,.0f} ms."
        )
        found.append(f"The whole run averaged {summary.good_per_s:,.1f} good answers a second.")
    return found


def conditions(report: Report) -> str:
    model = f" (model {report.model})" if report.model else ""
    return (
        f"{report.url}{model}. {_load(report.summary.load)} for {report.summary.duration_s:,.1f} s, "
        f"with {report.image_count:,} images from {report.images}, sent as {report.protocol}."
    )


def cautions(report: Report) -> list[str]:
    """What a reader must know before trusting the figures."""
    found = ["The test was interrupted; the figures cover what ran."] if report.interrupted else []
    if reason := report.summary.generator.bottleneck:
        found.append(f"The generator was the bottleneck: {reason}.")
    if report.summary.server and not latency_parts(report.summary):
        found.append(
            "The server's times are not parts of the latency here, as they cover other requests: it works on after a "
            "time-out, and counts unreadable images and other clients too."
        )
    if (search := report.slo) and search.rate:
        if errors := sum(trial.summary.errors for trial in search.trials if not trial.passed):
            found.append(f"The failed trials had {errors:,} errors, so the limit may be a fault, and not the load.")
        if search.generator_limited:
            found.append(f"The generator was the bottleneck at {search.failed_rate:,.1f}/s; the server may hold more.")
        if not search.converged:
            found.append(f"The search ended before it came within {search.resolution:.0%}; the server may hold more.")
        found += [
            f"{report.summary.requests:,} requests are too few to place {bound.text}; raise --duration."
            for bound in map(latency_bound, search.bounds)
            if bound.share < 1 and not bound.allowed_misses(report.summary.requests)
        ]
    return found


def tables(report: Report) -> dict[str, Table]:
    """By title."""
    summary = report.summary
    found = {"Trials": _trials(report.slo)} if report.slo else {}
    if report.thresholds:
        rows = [[each.threshold, "passed" if each.passed else "FAILED", each.measured] for each in report.thresholds]
        found["Thresholds"] = Table(["", "Result", "Measured"], rows)
    found["Outcomes"] = _outcomes(summary)
    if summary.faults:
        found["Failures"] = Table(["", "Requests"], [[kind, f"{n:,}"] for kind, n in summary.faults.items()])
    found["Latency, ms"] = _latencies(summary)
    if summary.server:
        parts = latency_parts(summary)
        found["Where the time went, ms" if parts else "The server's own times, ms"] = _stages(summary.server, parts)
    if summary.drift:
        rows = [
            [name, f"{window.good_per_s:,.1f}", _ms(window.latency_ms, "p50"), _ms(window.latency_ms, "p99")]
            for name, window in summary.drift.items()
        ]
        found["Drift: first and last fifth"] = Table(["", "Good/s", "p50 ms", "p99 ms"], rows)
    return found | {"Overall": _other(summary)}


def latency_parts(summary: Summary) -> dict[str, float] | None:
    """The mean latency in parts, in ms. "elsewhere" is HTTP handling, the network and the generator.

    None unless the server timed the same requests as the generator, to within 1% of them.
    """
    if not summary.server or not summary.latency_ms or summary.timeouts:
        return None
    stages = summary.server.stages
    parts = {stage: timing.mean_ms for stage, timing in stages.items()}
    elsewhere = summary.latency_ms["mean"] - sum(parts.values())
    if elsewhere < 0 or any(abs(timing.count - summary.good) > summary.good / 100 for timing in stages.values()):
        return None
    return parts | {"elsewhere": elsewhere}


def _failed(summary: Summary) -> str:
    return f"{summary.failed:,} of {summary.requests:,} requests failed ({_share(summary.failed, summary.requests)})"


def _share(count: int, total: int) -> str:
    """Never rounded to none or to all."""
    share = count / max(1, total)
    return "under 0.1%" if 0 < share < 0.001 else "over 99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def _verdict(summary: Summary, pace: KeepingUp) -> str:
    load = summary.load
    if pace.kept_up:
        shape = f"a {load.shape} to " if load.shape in ("ramp", "spike") else ""
        return f"The server kept up with {shape}{pace.up_to_per_s:,.1f} requests a second"
    in_doubt = summary.generator.bottleneck and not (summary.refused or summary.errors)
    who = "The server or the generator" if in_doubt else "The server"
    if pace.up_to_per_s:
        return f"{who} fell behind above about {pace.up_to_per_s:,.1f} requests a second, short of {load.rate:,.1f}"
    return f"{who} did not keep up with {load.rate:,.1f} requests a second"


def _closed_loop_rate(summary: Summary) -> str:
    if summary.load.shape == "steady" or summary.peak_good_per_s is None:
        return f"{summary.good_per_s:,.1f} good answers a second"
    return f"{summary.peak_good_per_s:,.1f} good answers a second at the peak of the {summary.load.shape}"


def _load(load: Load) -> str:
    level = f"{load.rate:,.1f} a second" if load.rate else f"{load.concurrency:,} connections"
    shape = "at" if load.shape == "steady" else f"{load.shape} up to"
    return f"{'Open' if load.rate else 'Closed'} loop, {shape} {level},"


def _ms(spread: dict[str, float] | None, name: str) -> str:
    return f"{spread[name]:,.1f}" if spread else "-"


def _trials(search: Search) -> Table:
    rows = [
        [
            str(number),
            f"{trial.rate:,.1f}",
            f"{trial.summary.duration_s:,.1f}",
            _ms(trial.summary.latency_ms, "p50"),
            _ms(trial.summary.latency_ms, "p99"),
            f"{trial.summary.failed:,}",
            "passed" if trial.passed else "failed",
        ]
        for number, trial in enumerate(search.trials, 1)
    ]
    return Table(["", "Offered/s", "Seconds", "p50 ms", "p99 ms", "Not good", "Result"], rows)


def _outcomes(summary: Summary) -> Table:
    counts = {"good": summary.good, "refused": summary.refused, "timed out": summary.timeouts, "errors": summary.errors}
    if summary.unsent:
        counts["unsent"] = summary.unsent
    rows = [[name, f"{count:,}", _share(count, summary.requests)] for name, count in counts.items()]
    return Table(["", "Requests", "Share"], rows)


def _latencies(summary: Summary) -> Table:
    spreads = {"latency": summary.latency_ms}
    if summary.generator.send_lag_ms:
        spreads["send lag"] = summary.generator.send_lag_ms
    rows = [[name, *(_ms(spread, key) for key in PERCENTILES)] for name, spread in spreads.items()]
    return Table(["", *PERCENTILES], rows)


def _stages(server: ServerTime, parts: dict[str, float] | None) -> Table:
    rows = []
    for name, timing in server.stages.items():
        bounds = (f"{bound:,g}" if bound else "-" for bound in (timing.p50_under_ms, timing.p99_under_ms))
        rows.append([name, f"{timing.mean_ms:,.2f}", *bounds, f"{timing.count:,}"])
    if parts:
        rows.append(["elsewhere", f"{parts['elsewhere']:,.2f}", "", "", ""])
    return Table(["", "Mean", "p50 under", "p99 under", "Images"], rows)


def _other(summary: Summary) -> Table:
    rows = [
        ["offered a second, mean", f"{summary.offered_per_s:,.1f}"],
        ["good a second, mean", f"{summary.good_per_s:,.1f}"],
    ]
    if summary.load.shape != "steady" and summary.peak_good_per_s is not None:
        rows.append(["good a second, at the peak", f"{summary.peak_good_per_s:,.1f}"])
    if summary.top1 is not None:
        rows.append([f"top-1 of {summary.scored:,} answers", f"{summary.top1:.2%}"])
    if (server := summary.server) and server.mean_batch:
        rows.append(["mean batch, images", f"{server.mean_batch:.1f}"])
    if server and server.memory_growth_mb is not None:
        rows.append(["server's memory growth, MB", f"{server.memory_growth_mb:+,.1f}"])
    rows.append(["generator's use of one core", f"{summary.generator.cpu_share:.0%}"])
    return Table(["", "Value"], rows)

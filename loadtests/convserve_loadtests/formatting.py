"""A report in words and tables, which the terminal and the HTML page both show."""

from convserve.html import Table
from convserve_loadtests.driver import Load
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
    tail = f", p99 {_ms(summary.latency_ms, 'p99')} ms" if summary.latency_ms else ""
    return f"{summary.good_per_s:,.1f} good answers a second{tail}"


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
    if (search := report.slo) and search.rate:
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
    found |= {"Outcomes": _outcomes(summary), "Latency, ms": _latencies(summary)}
    if summary.faults:
        found["Failures"] = Table(["", "Requests"], [[kind, f"{n:,}"] for kind, n in summary.faults.items()])
    if summary.server:
        found["Where the time went, ms"] = _stages(summary.server, summary)
    if summary.drift:
        rows = [
            [name, f"{window.good_per_s:,.1f}", _ms(window.latency_ms, "p50"), _ms(window.latency_ms, "p99")]
            for name, window in summary.drift.items()
        ]
        found["Drift: first and last fifth"] = Table(["", "Good/s", "p50 ms", "p99 ms"], rows)
    return found | {"Overall": _other(summary)}


def time_spent(server: ServerTime, summary: Summary) -> dict[str, float]:
    """The mean latency in parts, in ms. "elsewhere" is HTTP handling, the network and the generator."""
    parts = {stage: timing.mean_ms for stage, timing in server.stages.items()}
    if summary.latency_ms:
        parts["elsewhere"] = max(0, summary.latency_ms["mean"] - sum(parts.values()))
    return parts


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
            f"{trial.summary.requests - trial.summary.good:,}",
            "passed" if trial.passed else "failed",
        ]
        for number, trial in enumerate(search.trials, 1)
    ]
    return Table(["", "Offered/s", "Seconds", "p50 ms", "p99 ms", "Not good", "Result"], rows)


def _outcomes(summary: Summary) -> Table:
    counts = {"good": summary.good, "refused": summary.refused, "timed out": summary.timeouts, "errors": summary.errors}
    if summary.unsent:
        counts["unsent"] = summary.unsent
    rows = [[name, f"{count:,}", f"{count / max(1, summary.requests):.2%}"] for name, count in counts.items()]
    return Table(["", "Requests", "Share"], rows)


def _latencies(summary: Summary) -> Table:
    spreads = {"latency": summary.latency_ms}
    if summary.generator.send_lag_ms:
        spreads["send lag"] = summary.generator.send_lag_ms
    rows = [[name, *(_ms(spread, key) for key in PERCENTILES)] for name, spread in spreads.items()]
    return Table(["", *PERCENTILES], rows)


def _stages(server: ServerTime, summary: Summary) -> Table:
    rows = []
    for name, mean_ms in time_spent(server, summary).items():
        timing = server.stages.get(name)
        bounds = (timing.p50_under_ms, timing.p99_under_ms) if timing else (None, None)
        rows.append([name, f"{mean_ms:,.2f}", *(f"{bound:,g}" if bound else "-" for bound in bounds)])
    return Table(["", "Mean", "p50 under", "p99 under"], rows)


def _other(summary: Summary) -> Table:
    rows = [["offered a second", f"{summary.offered_per_s:,.1f}"], ["good a second", f"{summary.good_per_s:,.1f}"]]
    if summary.top1 is not None:
        rows.append([f"top-1 of {summary.scored:,} answers", f"{summary.top1:.2%}"])
    if (server := summary.server) and server.mean_batch:
        rows.append(["mean batch, images", f"{server.mean_batch:.1f}"])
    if server and server.memory_growth_mb is not None:
        rows.append(["server's memory growth, MB", f"{server.memory_growth_mb:+,.1f}"])
    rows.append(["generator's use of one core", f"{summary.generator.cpu_share:.0%}"])
    return Table(["", "Value"], rows)

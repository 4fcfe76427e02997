"""A report's charts, as SVG for the HTML page. No free text of the user's or the server's goes into them."""

import math
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from convserve.html import Chart
from convserve_loadtests.formatting import latency_parts
from convserve_loadtests.load_test import Report
from convserve_loadtests.request_log import TimeSlice
from convserve_loadtests.search import Search
from convserve_loadtests.summary import Summary
from convserve_loadtests.thresholds import latency_bound

BLUE, ORANGE, GREEN, RED, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#8a919c"  # safe for colour blindness
_CURVES = {"p50": BLUE, "p99": ORANGE}


def charts(report: Report) -> list[Chart]:
    summary = report.summary
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text stays text, and the page small
        drawn = {
            "Latency against load": _trials(report.slo) if report.slo else _against_load(summary),
            "Latency over time": _latency(summary.timeline),
            "Requests over time": _throughput(summary.timeline),
        }
        if parts := latency_parts(summary):
            drawn["Parts of the mean latency"] = _parts(parts)
        return [_chart(axes, title) for title, axes in drawn.items()]


def _trials(search: Search) -> Axes:
    trials = sorted(search.trials, key=lambda trial: trial.rate)
    axes = _latency_axes("offered requests a second", [t.rate for t in trials], [t.summary for t in trials], "o-")
    failed = [trial for trial in trials if not trial.passed]
    p99 = _curve([trial.summary for trial in failed], "p99")
    axes.plot([trial.rate for trial in failed], p99, "x", color=RED, markersize=9, label="failed")
    for bound in map(latency_bound, search.bounds):
        axes.axhline(bound.seconds * 1000, color=RED, linestyle="--", linewidth=1, label=bound.text)
    if search.rate:
        axes.axvline(search.rate, color=GREEN, linewidth=1, label="highest pass")
    return axes


def _against_load(summary: Summary) -> Axes:
    offered = [window.offered_per_s for window in summary.timeline]
    axes = _latency_axes("requests a second, in each slice of the run", offered, summary.timeline, "o")
    axes.set_xlim(0, max(1, *offered) * 1.05)
    return axes


def _latency(timeline: Sequence[TimeSlice]) -> Axes:
    axes = _latency_axes("seconds", [(window.start_s + window.end_s) / 2 for window in timeline], timeline, "o-")
    axes.set_xlim(0, timeline[-1].end_s)
    return axes


def _throughput(timeline: Sequence[TimeSlice]) -> Axes:
    axes, edges = _axes("seconds", "requests a second"), [0, *(window.end_s for window in timeline)]
    axes.stairs([window.offered_per_s for window in timeline], edges, color="#d5d9e0", fill=True, label="offered")
    axes.stairs([w.good_per_s for w in timeline], edges, baseline=None, color=GREEN, linewidth=2, label="good")
    if any(failed := [window.failed_per_s for window in timeline]):
        axes.stairs(failed, edges, baseline=None, color=RED, linewidth=2, label="refused or failed")
    axes.set_xlim(0, edges[-1])
    return axes


def _parts(parts: dict[str, float]) -> Axes:
    axes = _axes("ms", "")
    bars = axes.barh(list(parts), list(parts.values()), 0.6, color=[GREY if n == "elsewhere" else BLUE for n in parts])
    axes.bar_label(bars, fmt="{:,.2f}", padding=4)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.grid(False, axis="y")
    return axes


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.2), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8eaee")
    return axes


def _latency_axes(x_label: str, xs: list[float], runs: Sequence[Summary | TimeSlice], style: str) -> Axes:
    axes = _axes(x_label, "latency, ms")
    for name, colour in _CURVES.items():
        axes.plot(xs, _curve(runs, name), style, color=colour, markersize=4, label=name)
    seen = [run.latency_ms[name] for run in runs if run.latency_ms for name in _CURVES]
    if seen and max(seen) > 20 * min(seen):  # a linear scale would flatten everything but the worst
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.update_datalim([(0, 0)], updatex=False)
    return axes


def _curve(runs: Sequence[Summary | TimeSlice], name: str) -> list[float]:
    return [run.latency_ms[name] if run.latency_ms else math.nan for run in runs]


def _chart(axes: Axes, title: str) -> Chart:
    if axes.get_legend_handles_labels()[0]:
        axes.legend(
            loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0.2, columnspacing=1.2, frameon=False
        )
    figure = axes.get_figure(root=True)
    assert figure
    return Chart.of(figure, title)

"""The chart of docs/performance.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.serving.markdown import Comparison

SERIES = {
    True: ("same weights on both sides", "#2a78b5"),
    False: ("peer on the plain export, ours optimised", "#e08a1e"),
}


def draw(comparisons: list[Comparison], path: Path) -> None:
    """How many times faster convserve is than the best peer; for latency, that is the ratio's inverse."""
    figure = Figure(figsize=(8, 1.4 + 0.5 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    legend = {}
    for place, comparison in enumerate(comparisons):
        bars = [(True, comparison.plain, 0.0)]
        if comparison.same:
            bars = [(True, comparison.same, -0.19), (False, comparison.plain, 0.19)]
        for same_weights, peer, offset in bars:
            label, colour = SERIES[same_weights]
            gain = comparison.ratio(peer) ** (-1 if comparison.lower_is_better else 1)
            legend[label] = axes.barh(place + offset, gain, height=0.36, color=colour)
            axes.bar_label(legend[label], fmt="%.2fx", padding=3)
    axes.set_yticks(range(len(comparisons)), [comparison.title for comparison in comparisons])
    axes.invert_yaxis()
    axes.axvline(1, color="#444", linewidth=1, linestyle=":")
    axes.margins(x=0.1)
    axes.set_xlabel("convserve's speed, as a multiple of the best peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        [bars[0] for bars in legend.values()], list(legend), loc="outside upper center", ncols=2, frameon=False
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "convserve"}):  # small, and stable in git
        figure.savefig(path, metadata={"Date": None})

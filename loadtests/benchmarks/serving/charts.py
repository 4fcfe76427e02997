"""The charts of docs/performance.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.serving.markdown import Comparison, TrainedModel, at_their_best

SERIES = {"with the openvino extra": "#2a78b5", "plain install": "#e08a1e"}


def draw(comparisons: list[Comparison], path: Path) -> None:
    """How many times faster convserve is than the best peer; for latency, that is the ratio's inverse."""
    figure = Figure(figsize=(8, 1.4 + 0.5 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    for place, comparison in enumerate(comparisons):
        entrants = (comparison.defaults, comparison.plain_install)
        gains = [ours.speed / comparison.peer.speed for ours in entrants]
        bars = axes.barh([place - 0.19, place + 0.19], gains, height=0.36, color=list(SERIES.values()))
        axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.set_yticks(range(len(comparisons)), [comparison.defaults.title for comparison in comparisons])
    axes.invert_yaxis()
    axes.axvline(1, color="#444", linewidth=1, linestyle=":")
    axes.margins(x=0.1)
    axes.set_xlabel("convserve's speed, as a multiple of the best peer's")
    axes.spines[["top", "right"]].set_visible(False)
    legend = [Patch(color=colour, label=label) for label, colour in SERIES.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=2, frameon=False)
    _save(figure, path)


def draw_trained(models: dict[str, list[TrainedModel]], path: Path) -> None:
    """Accuracy against answers a second, for each data set. A rival shows at the precision that serves it better."""
    figure = Figure(figsize=(4.5 * len(models), 3.8), layout="constrained")
    for axes, (name, entrants) in zip(figure.subplots(1, len(models), squeeze=False)[0], models.items(), strict=True):
        colours = iter(SERIES.values())
        for each in [*entrants[:2], *at_their_best(entrants[2:])]:
            low, high = each.interval
            bar = [[100 * (each.top1 - low)], [100 * (high - each.top1)]]
            point = each.rate, 100 * each.top1
            axes.errorbar(*point, yerr=bar, fmt="o", color=next(colours, "#666"), elinewidth=0.6)
            # Our two points lie close together, so their labels go on opposite sides.
            offset, side = (-6, "right") if each is entrants[1] else (6, "left")
            label = each.title.replace(", ", "\n")
            axes.annotate(label, point, (offset, 0), textcoords="offset points", size=8, ha=side, va="center")
        axes.set(title=name, xlabel="Answers a second", ylabel="Top-1, % (95% interval)")
        axes.set_xlim(0, 1.3 * max(each.rate for each in entrants))
        axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "convserve"}):  # small, and stable in git
        figure.savefig(path, metadata={"Date": None})

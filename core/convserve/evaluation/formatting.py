"""An evaluation in words and table rows, for the terminal and the page alike."""

from collections.abc import Sequence

from convserve.decisions.cuts import cut_text
from convserve.evaluation.accuracy import ClassScore, Evaluation
from convserve.evaluation.shares import FEWEST_TO_TELL, stated

Rows = tuple[Sequence[str], list[Sequence[str]]]  # headings, and the cells under them

_NAMES = {"map": "mean average precision", "top1": "top-1", "top5": "top-5", "balanced": "mean recall"}
_NAMES |= {"exact": "every label right"}


def headline(result: Evaluation, data: str) -> str:
    """The main figures, each with its 95% interval, and the images that they rest on."""
    names = ("top1", "top5", "balanced") if result.exact is None else ("map", "exact", "balanced")
    names_shown = [name for name in names if name in result.intervals]
    if len(result.classes) <= 5 and result.top5 == 1 and "top5" in names_shown:
        names_shown.remove("top5")
    figures = ", ".join(f"{_NAMES[name]} {_figure(result, name)}" for name in names_shown)
    groups = f" in {result.groups:,} groups" if result.groups < result.images else ""
    counts = {"unreadable": len(result.unreadable), "trained on": result.trained_on}
    counts["of classes that the model lacks"] = sum(result.missing.values()) if result.exact is None else 0
    left_out = " and ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
    scored = f"{result.images:,} images{groups} of {data}" + (f" ({left_out} left out)" if left_out else "")
    return f"{figures[0].upper()}{figures[1:]} on {scored}"


def decisions(result: Evaluation) -> list[str]:
    """What the model's own cuts do with these images."""
    lines = []
    if point := result.accepted:
        precision = stated(point.precision, point.interval if point.images >= FEWEST_TO_TELL else None)
        lines.append(f"Accepted {point.coverage:.1%} ({point.images:,} images); their precision is {precision}")
    if result.unknown is not None:
        lines.append(f"Unknown {_figure(result, 'unknown', 1)}")
    return lines


def class_rows(result: Evaluation, classes: Sequence[ClassScore]) -> Rows:
    headings = ["Class", "Images", "Recall", "Answers", "Precision", "Average precision"]
    rows = [
        [
            score.label,
            f"{score.images:,}",
            stated(score.recall, score.recall_interval),
            f"{score.answered:,}",
            stated(score.precision, score.precision_interval),
            stated(score.average_precision, score.average_precision_interval),
        ]
        for score in classes
    ]
    columns = len(headings) - (result.map is None)
    return headings[:columns], [row[:columns] for row in rows]


def coverage_rows(result: Evaluation) -> Rows:
    return ("Confidence from", "Coverage", "Images", "Precision"), [
        (
            cut_text(point.confidence) + (" (accept)" if point == result.accepted else ""),
            f"{point.coverage:.1%}",
            f"{point.images:,}",
            stated(point.precision, point.interval if point.images >= FEWEST_TO_TELL else None),
        )
        for point in result.coverage
    ]


def _figure(result: Evaluation, name: str, digits: int = 2) -> str:
    value, interval = getattr(result, name), result.intervals[name]
    return stated(value, interval, digits) if interval else f"{value:.0%} ({stated(value, None)})"

"""An evaluation in words and table rows, for the terminal and the page alike."""

from collections.abc import Sequence

from convserve.decisions.cuts import cut_text
from convserve.decisions.intervals import wilson
from convserve.evaluation.accuracy import ClassScore, Evaluation
from convserve.evaluation.shares import FEWEST_TO_TELL, Share, stated
from convserve.model.card import OperatingPoint

Rows = tuple[Sequence[str], list[Sequence[str]]]  # headings, and the cells under them

FEWEST_CLASSES_FOR_TOP5 = 20  # with fewer, guessing would get over a quarter
MOST_CLASSES_UNSORTED = 20

NAMES = {"map": "mean average precision", "top1": "top-1", "top5": "top-5", "balanced": "mean recall"}
NAMES |= {"exact": "every label right"}


def headline(result: Evaluation, data: str) -> str:
    """The main figures, each with its 95% interval, and the images that they rest on."""
    names = ["top1", "balanced"] if result.exact is None else ["map", "exact", "balanced"]
    if result.exact is None and result.model_classes >= FEWEST_CLASSES_FOR_TOP5:
        names.append("top5")
    figures = ", ".join(f"{NAMES[name]} {figure(result, name, 2)}" for name in names if name in result.intervals)
    groups = f" in {result.groups:,} groups" if result.groups < result.images else ""
    counts = {"unreadable": len(result.unreadable), "trained on": result.trained_on}
    counts["of classes that the model lacks"] = sum(result.missing.values()) if result.exact is None else 0
    left_out = " and ".join(f"{count:,} {reason}" for reason, count in counts.items() if count)
    scored = f"{result.images:,} images{groups} of {data}" + (f" ({left_out} left out)" if left_out else "")
    return f"{figures[0].upper()}{figures[1:]} on {scored}"


def figure(result: Evaluation, name: str, digits: int = 1) -> str:
    """With its interval, or with the word that the images are too few."""
    value, interval = getattr(result, name), result.intervals[name]
    return stated(value, interval, digits) if interval else f"{value:.0%} ({stated(value, None)})"


def confidence(result: Evaluation) -> str:
    return (
        f"Mean confidence {figure(result, 'confidence')}, calibration error {figure(result, 'calibration_error')}, "
        f"on {result.images:,} images"
    )


def decisions(result: Evaluation) -> list[str]:
    """What the model's own cuts do with these images."""
    lines = []
    if point := result.accepted:
        lines.append(
            f"Accepted {point.images:,} of {result.images:,} images: {_coverage(result, point)}. "
            f"Their precision: {_precision(point)}"
        )
    if result.unknown is not None:
        unknown = stated(result.unknown, result.intervals["unknown"])
        lines.append(f"Unknown {round(result.unknown * result.images):,} of {result.images:,} images: {unknown}")
    return lines


def mistakes(result: Evaluation) -> str:
    return f"Wrong on {len(result.all_mistakes):,} of {result.images:,} images"


def ranked_classes(result: Evaluation) -> list[ClassScore]:
    """A few stay in the model's order. Many go by the upper end of their recall, so that one miss does not lead."""
    if len(result.classes) <= MOST_CLASSES_UNSORTED:
        return result.classes

    def rank(score: ClassScore) -> tuple[float, int]:
        return 2 if score.recall is None else round(float(wilson(score.recall, score.images)[1]), 9), -score.answered

    return sorted(result.classes, key=rank)


def class_rows(result: Evaluation, classes: Sequence[ClassScore]) -> Rows:
    headings = ["Class", "Images", "Missed", "Recall", "Answers", "Precision", "Average precision"]
    rows = [
        [
            score.label,
            f"{score.images:,}",
            f"{round(score.images * (1 - (score.recall or 0))):,}",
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
            _coverage(result, point),
            f"{point.images:,}",
            _precision(point),
        )
        for point in result.coverage
    ]


def _coverage(result: Evaluation, point: OperatingPoint) -> str:
    return stated(point.coverage, Share(point.coverage, result.groups).interval)


def _precision(point: OperatingPoint) -> str:
    return stated(point.precision, point.interval if point.images >= FEWEST_TO_TELL else None)

"""A comparison in words and table rows, for the terminal and the page alike."""

from collections import Counter
from collections.abc import Sequence

from convserve.comparison.result import ChangedImage, ClassChange, Comparison, Paired
from convserve.datasets.samples import some
from convserve.decisions.rule import DECISIONS
from convserve.evaluation.formatting import Rows
from convserve.evaluation.shares import TOO_FEW

_METRICS = {"top1": "Top-1", "map": "Mean average precision"}
_SHARED = " on the classes that both have"
_ROUNDING = 1e-9  # a change of exactly the limit passes


def findings(result: Comparison) -> list[str]:
    """The whole comparison in a few sentences."""
    lines = [
        f"{name}: from {each.old:.2%} to {each.new:.2%} on {each.images:,} images, {_points(each)}, {_verdict(each)}"
        for name, each in _accuracies(result)
    ]
    lines.append(f"Of {result.images:,} images of {result.data}, {result.changed:,} changed their top answer")
    if result.changed_labels is not None:
        lines[-1] += f" and {result.changed_labels:,} their labels"
    if result.accuracy and result.changes:
        effects = Counter(each.effect for each in result.changes)
        lines[-1] += f": {effects['fixed']:,} fixed, {effects['broken']:,} broken"
    lines.append(f"The new model runs at {result.speedup:.2f} times the old one's speed")
    lists = {
        "Only the new model has": [each.label for each in result.classes if each.old_index is None],
        "Only the old model has": [each.label for each in result.classes if each.new_index is None],
        "The index changed for": [each.label for each in result.classes if _has_moved(each)],
        "Not scored, as neither model has them:": list(result.missing),
    }
    lines += [f"{words} {some(labels)}" for words, labels in lists.items() if labels]
    if result.trained_on:
        lines.append(
            f"Accuracy leaves out {result.trained_on:,} images that a model was trained on; "
            "--include-training scores them too"
        )
    return lines


def failures(result: Comparison, max_drop: float | None, max_changed: float | None) -> list[str]:
    """The shared classes are held to `max_drop` as well, or a new class could hide harm to the others."""
    found = [
        f"{name} fell by {-100 * each.change:.2f} points, and --max-drop allows {100 * max_drop:g}"
        for name, each in _accuracies(result)
        if max_drop is not None and -each.change > max_drop + _ROUNDING
    ]
    if max_changed is not None and (share := len(result.changes) / result.images) > max_changed + _ROUNDING:
        found.append(f"{share:.2%} of the answers changed, and --max-changed allows {100 * max_changed:g}%")
    return found


def model_rows(result: Comparison) -> Rows:
    models = result.old, result.new
    rows: list[Sequence[str]] = [
        ("File", *(each.path for each in models)),
        ("Classes", *(f"{each.classes:,}" for each in models)),
        ("Size", *(f"{each.megabytes:.1f} MB" for each in models)),
        ("Runs on", *(f"{each.device}, {each.engine}" for each in models)),
        ("Time for an image", *(f"{each.ms_per_image:.3g} ms" for each in models)),
    ]
    for name in DECISIONS if any(each.decisions for each in models) else ():
        shares = (f"{each.decisions[name] / result.images:.1%}" if each.decisions else "" for each in models)
        rows.append((name.capitalize(), *shares))
    return ("Model", "Old", "New"), rows


def classes_in_play(result: Comparison) -> list[ClassChange]:
    return [each for each in result.classes if each.accuracy or each.old_answers or each.new_answers]


def by_change(classes: Sequence[ClassChange]) -> list[ClassChange]:
    """The largest change first. Classes without a score come by the change in their answers already."""
    return sorted(classes, key=lambda each: -abs(each.accuracy.change) if each.accuracy else 0)


def class_rows(result: Comparison, classes: Sequence[ClassChange]) -> Rows:
    figure = "recall" if result.metric == "top1" else "average precision"
    headings = ["Class", "Old answers", "New answers", "Images", f"Old {figure}", f"New {figure}", "Change"]
    rows = []
    for each in classes:
        name = each.label + " (added)" * (each.old_index is None) + " (dropped)" * (each.new_index is None)
        score = each.accuracy
        cells = [f"{score.images:,}", f"{score.old:.1%}", f"{score.new:.1%}", _points(score, "")] if score else [""] * 4
        rows.append([name, f"{each.old_answers:,}", f"{each.new_answers:,}", *cells])
    columns = len(headings) if result.accuracy else 3
    return headings[:columns], [row[:columns] for row in rows]


def change_rows(result: Comparison, changes: Sequence[ChangedImage]) -> Rows:
    rows = [
        [
            each.path,
            answer(result, each.old, each.old_probability),
            answer(result, each.new, each.new_probability),
            "" if each.truth is None else joined(each.truth),
            each.effect or "",
        ]
        for each in changes
    ]
    columns = 5 if result.accuracy else 3
    return ["Image", "Old", "New", "Truth", "Effect"][:columns], [row[:columns] for row in rows]


def answer(result: Comparison, labels: list[str], probability: float) -> str:
    return joined(labels) + (f" {probability:.0%}" if result.metric == "top1" else "")


def joined(labels: list[str]) -> str:
    return ", ".join(labels) or "no label"


def _accuracies(result: Comparison) -> list[tuple[str, Paired]]:
    name = _METRICS[result.metric]
    return [(words, each) for words, each in ((name, result.accuracy), (name + _SHARED, result.shared)) if each]


def _has_moved(each: ClassChange) -> bool:
    return None not in (each.old_index, each.new_index) and each.old_index != each.new_index


def _points(paired: Paired, unit: str = " points") -> str:
    interval = " to ".join(f"{100 * end:+.1f}" for end in paired.interval) if paired.interval else TOO_FEW
    return f"{100 * paired.change:+.1f}{unit} ({interval})"


def _verdict(paired: Paired) -> str:
    low, high = paired.interval or (-1, 1)
    return "so the new model is " + ("better" if low > 0 else "worse") if low > 0 or high < 0 else "which may be chance"

"""A comparison as one HTML page. html_report.html lays it out."""

from collections.abc import Sequence
from pathlib import Path

from convserve.comparison import formatting
from convserve.comparison.result import ChangedImage, Comparison
from convserve.datasets import Sample
from convserve.evaluation.figures import gallery
from convserve.html import Section, Table, write_html
from convserve.model.card import ResizeRule

MOST_THUMBNAILS = 48  # in each section

_TITLES = {"broken": "Right before, and wrong now", "fixed": "Wrong before, and right now", None: "Changed answers"}


def write_page(path: Path, result: Comparison, samples: Sequence[Sample], rule: ResizeRule) -> None:
    by_path = {str(sample.path): sample for sample in samples}

    def captioned(change: ChangedImage) -> tuple[Sample, str, str]:
        caption = f"was {formatting.answer(result, change.old, change.old_probability)}"
        caption += "" if change.truth is None else f"; labelled {formatting.joined(change.truth)}"
        return by_path[change.path], formatting.answer(result, change.new, change.new_probability), caption

    sections = [Section("Models", [Table(*formatting.model_rows(result))])]
    for effect, title in _TITLES.items():
        if changes := [each for each in result.changes if each.effect == effect]:
            shown = changes[:MOST_THUMBNAILS]
            caption = f"{len(shown):,} of {len(changes):,}, as the new model sees them, with its surest first."
            title = "Other changed answers" if effect is None and result.accuracy else title
            sections.append(Section(title, [caption, gallery(rule, map(captioned, shown))]))
    classes = formatting.class_rows(result, formatting.by_change(formatting.classes_in_play(result)))
    sections.append(Section("Classes", ["The largest change comes first.", Table(*classes)]))
    if result.unreadable:
        sections.append(Section("Unreadable files", [Table(("File", "Cause"), list(result.unreadable.items()))]))
    findings = formatting.findings(result)
    write_html(path, Path(__file__).with_suffix(".html"), result=result, findings=findings, sections=sections)

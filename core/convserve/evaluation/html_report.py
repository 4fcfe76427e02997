"""An evaluation as one HTML page, which has no script and loads nothing."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from convserve.datasets import Sample
from convserve.errors import UnavailableViewError
from convserve.evaluation.accuracy import CLASS_HEADINGS, Evaluation
from convserve.evaluation.figures import filter_image, line_chart, thumbnail
from convserve.evaluation.shifts import Shift, shift_survival
from convserve.explain.inspector import Inspector
from convserve.files import replacing
from convserve.imaging.preprocess import to_pixels
from convserve.runtime.classifier import Classifier
from convserve.terminal import printable

MOST_MATRIX_CLASSES = 30
MOST_FILTERS = 96
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_page(
    path: Path,
    classifier: Classifier,
    samples: Sequence[Sample],
    result: Evaluation,
    data: str,
    first: Mapping[str, str] | None = None,
) -> list[Shift]:
    """Write the page for `result`, and return the shift test that it runs. `first` is more sections: title -> HTML."""
    readable = [sample for sample in samples if str(sample.path) not in result.unreadable]
    shifts = shift_survival(classifier, readable)
    sections = {
        **(first or {}),
        "Confusion matrix": _matrix(result),
        "Precision and recall": _classes(result),
        "The most confident mistakes": _mistakes(result, classifier, readable),
        "Calibration": _calibration(result),
        "Shifted images": _shifts(shifts),
        "First-layer filters": _filters(classifier),
    }
    if result.unreadable:
        sections["Unreadable files"] = table(("File", "Cause"), result.unreadable.items())
    title = _safe(f"{classifier.path.name} on {data}")
    summary = f"Top-1 {result.top1:.2%} and top-5 {result.top5:.2%} on {result.images:,} images."
    body = "".join(f"<section><h2>{name}</h2>{content}</section>\n" for name, content in sections.items())
    with replacing(path) as draft:
        draft.write_text(
            '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">\n'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><title>{title}</title>\n'
            f"<style>{Path(__file__).with_suffix('.css').read_text()}</style>\n"
            f"<h1>{title}</h1>{paragraph(summary)}\n{body}</html>\n",
            "utf-8",
        )
    return shifts


def paragraph(text: str) -> str:
    return f"<p>{_safe(text)}</p>"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        [f"<th>{_safe(heading)}" for heading in headings],
        *([f"<td>{_safe(cell)}" for cell in row] for row in rows),
    ]
    return f"<table>{''.join('<tr>' + ''.join(line) for line in lines)}</table>"


def _matrix(result: Evaluation) -> str:
    scores = {score.index: score for score in result.classes}
    if len(scores) > MOST_MATRIX_CLASSES:
        wrong = sorted((cell for cell in result.confusion if cell.truth != cell.answer), key=lambda cell: -cell.images)
        rows = [(scores[cell.truth].label, scores[cell.answer].label, cell.images) for cell in wrong]
        caption = paragraph(f"The largest cells off the diagonal, as {len(scores):,} classes are too many to draw.")
        return caption + table(("Truth", "Answer", "Images"), rows[:MOST_MATRIX_CLASSES])
    counts = {(cell.truth, cell.answer): cell.images for cell in result.confusion}
    parts = ["<tr><td>", *(f'<th scope="col">{_safe(score.label)}' for score in result.classes)]
    for truth, score in scores.items():
        parts.append(f'<tr><th scope="row">{_safe(score.label)}')
        for answer in scores:
            count = counts.get((truth, answer), 0)
            # The root lets a confusion of a few percent show beside the diagonal.
            colour, depth = "0 114 178" if truth == answer else "213 94 0", math.sqrt(count / (score.images or 1))
            parts.append(f'<td style="background: rgb({colour} / {0.6 * depth:.2f})">{count or ""}')
    return (
        paragraph("A row for each true class, a column for each answer.")
        + f'<table class="matrix">{"".join(parts)}</table>'
    )


def _classes(result: Evaluation) -> str:
    caption = "Precision is the share of a class's answers that are right; recall, the share of its images found."
    return paragraph(caption) + table(CLASS_HEADINGS, (score.cells() for score in result.classes))


def _mistakes(result: Evaluation, classifier: Classifier, samples: Sequence[Sample]) -> str:
    if not result.mistakes:
        return paragraph("There are none.")
    sources = {str(sample.path): sample.source for sample in samples}
    figures = [
        f"<figure>{thumbnail(to_pixels(sources[each.path], classifier.card.resize), printable(each.path))}<figcaption>"
        f"<b>{_safe(each.answer)}</b> {each.probability:.1%}<br>labelled {_safe(each.truth)}"
        f"<small>{_safe(Path(each.path).name)}</small></figcaption></figure>"
        for each in result.mistakes
    ]
    return paragraph("As the model sees them. Wrong labels tend to show up here.") + _gallery(figures)


def _calibration(result: Evaluation) -> str:
    curve = [(each.confidence, each.top1) for each in result.calibration]
    return paragraph(
        f"The top class has a mean probability of {result.confidence:.1%}, and is right {result.top1:.1%} of the time. "
        f"The expected calibration error is {result.calibration_error:.1%}."
    ) + line_chart({"this model": curve}, "probability of the top class", "share right", percent=True, ideal=True)


def _shifts(shifts: list[Shift]) -> str:
    caption = f"The share of {shifts[0].images} images that keep their answer when the model's input is moved."
    return paragraph(caption) + table(
        ("Shift", "Unchanged"), ((f"{s.pixels} px", f"{s.unchanged:.1%}") for s in shifts)
    )


def _filters(classifier: Classifier) -> str:
    try:
        layer, filters = Inspector(classifier).filters()
    except UnavailableViewError as error:
        return paragraph(f"Not shown: {error}.")
    shown = [filter_image(weights, number) for number, weights in enumerate(filters[:MOST_FILTERS])]
    return paragraph(f"{len(shown)} of the {len(filters)} filters of {layer}. Mid-grey is 0.") + _gallery(shown)


def _gallery(items: list[str]) -> str:
    return f'<div class="gallery">{"".join(items)}</div>'


def _safe(text: object) -> str:
    return html.escape(printable(text))

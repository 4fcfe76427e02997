"""An evaluation as one HTML page. html_report.html lays it out."""

from collections.abc import Sequence
from pathlib import Path

from convserve.datasets import Sample
from convserve.errors import UnavailableViewError
from convserve.evaluation.accuracy import CLASS_HEADINGS, Evaluation
from convserve.evaluation.figures import filter_image, line_chart, thumbnail
from convserve.evaluation.shifts import Shift, shift_survival
from convserve.explain.inspector import Inspector
from convserve.html import Section, Table, write_html
from convserve.imaging.preprocess import to_pixels
from convserve.runtime.classifier import Classifier

MOST_MATRIX_CLASSES = 30
MOST_FILTERS = 96


def write_page(
    path: Path,
    classifier: Classifier,
    samples: Sequence[Sample],
    result: Evaluation,
    data: str,
    first: Sequence[Section] = (),
) -> list[Shift]:
    """Write the page for `result`, with the sections `first` on top, and return the shift test that it runs."""
    readable = [sample for sample in samples if str(sample.path) not in result.unreadable]
    sources = {str(sample.path): sample.source for sample in readable}
    shifts = shift_survival(classifier, readable)
    curve = {"this model": [(each.confidence, each.top1) for each in result.calibration]}
    filters_caption, filters = _filters(classifier)
    write_html(
        path,
        Path(__file__).with_suffix(".html"),
        model=classifier.path.name,
        data=data,
        result=result,
        first=first,
        matrix=_matrix(result) if len(result.classes) <= MOST_MATRIX_CLASSES else None,
        confusions=_largest_confusions(result),
        classes=Table(CLASS_HEADINGS, [score.cells() for score in result.classes]),
        mistakes=[
            (each, Path(each.path).name, thumbnail(to_pixels(sources[each.path], classifier.card.resize)))
            for each in result.mistakes
        ],
        calibration=line_chart(curve, "probability of the top class", "share right", percent=True, ideal=True),
        shifts=_shifts(shifts),
        filters_caption=filters_caption,
        filters=filters,
    )
    return shifts


def _matrix(result: Evaluation) -> list[list[int]]:
    counts = {(cell.truth, cell.answer): cell.images for cell in result.confusion}
    return [[counts.get((truth.index, answer.index), 0) for answer in result.classes] for truth in result.classes]


def _largest_confusions(result: Evaluation) -> list[tuple[str, str, int]]:
    labels = {score.index: score.label for score in result.classes}
    wrong = sorted((cell for cell in result.confusion if cell.truth != cell.answer), key=lambda cell: -cell.images)
    return [(labels[cell.truth], labels[cell.answer], cell.images) for cell in wrong[:MOST_MATRIX_CLASSES]]


def _shifts(shifts: list[Shift]) -> Section:
    caption = f"The share of {shifts[0].images} images that keep their answer when the model's input is moved."
    rows = [(f"{shift.pixels} px", f"{shift.unchanged:.1%}") for shift in shifts]
    return Section("Shifted images", [caption, Table(("Shift", "Unchanged"), rows)])


def _filters(classifier: Classifier) -> tuple[str, list[bytes]]:
    try:
        layer, filters = Inspector(classifier).filters()
    except UnavailableViewError as error:
        return f"Not shown: {error}.", []
    shown = [filter_image(weights) for weights in filters[:MOST_FILTERS]]
    return f"{len(shown)} of the {len(filters)} filters of {layer}. Mid-grey is 0.", shown

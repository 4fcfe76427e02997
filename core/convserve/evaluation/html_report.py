"""An evaluation as one HTML page. html_report.html lays it out."""

import io
from collections.abc import Sequence
from pathlib import Path

from convserve.datasets import Sample
from convserve.decisions.intervals import wilson
from convserve.errors import UnavailableViewError
from convserve.evaluation import formatting
from convserve.evaluation.accuracy import Evaluation
from convserve.evaluation.figures import filter_image, gallery, line_chart
from convserve.evaluation.shares import stated
from convserve.evaluation.shifts import Shift, shift_survival
from convserve.explain.inspector import Inspector
from convserve.html import Chart, Section, Table, write_html
from convserve.model.card import ModelCard
from convserve.model.paths import RUN_MODEL
from convserve.runtime.classifier import Classifier
from convserve.terminal import write_csv

MOST_MATRIX_CLASSES = 30
MOST_CONFUSIONS = 15
MOST_FILTERS = 96


def write_page(
    path: Path,
    model: Classifier | ModelCard,
    samples: Sequence[Sample],
    result: Evaluation,
    data: str,
    first: Sequence[Section] = (),
) -> list[Shift]:
    """Write the page for `result`, with the sections `first` on top, and return the shift test that it runs.

    With only a card, nothing is run, and the page has neither the shift test nor the filters.
    """
    classifier, card = (model, model.card) if isinstance(model, Classifier) else (None, model)
    readable = [sample for sample in samples if str(sample.path) not in result.unreadable]
    by_path = {str(sample.path): sample for sample in readable}
    shifts = shift_survival(classifier, readable) if classifier else []
    mistakes = (
        (by_path[each.path], each.answer, f"{each.probability:.1%} sure; labelled {each.truth}")
        for each in result.mistakes
    )
    write_html(
        path,
        Path(__file__).with_suffix(".html"),
        model=classifier.path.name if classifier else RUN_MODEL,
        data=data,
        result=result,
        headline=formatting.headline(result, data),
        first=first,
        matrix=_matrix(result) if len(result.classes) <= MOST_MATRIX_CLASSES else None,
        confusions=_largest_confusions(result),
        classes=Table(*formatting.class_rows(result, formatting.ranked_classes(result))),
        worst_first=len(result.classes) > formatting.MOST_CLASSES_UNSORTED,
        coverage=_coverage(result),
        mistakes=gallery(card.resize, mistakes),
        wrong=formatting.mistakes(result),
        mistakes_csv=_mistakes_csv(result),
        confidence=formatting.confidence(result),
        calibration=_calibration(result),
        shifts=_shifts(shifts) if shifts else None,
        filters=_filters(classifier) if classifier else None,
    )
    return shifts


def _calibration(result: Evaluation) -> Chart:
    curve = {"this model": [(each.confidence, each.top1) for each in result.calibration]}
    independent = result.groups / result.images
    ends = (wilson(each.top1, max(1, each.images * independent)) for each in result.calibration)
    band = [
        (each.confidence, float(low), float(high)) for each, (low, high) in zip(result.calibration, ends, strict=True)
    ]
    return line_chart(curve, "probability of the top class", "share right", percent=True, ideal=True, band=band)


def _coverage(result: Evaluation) -> Section:
    title = "Coverage against precision"
    if not result.coverage:
        return Section(title, ["Every image is unknown, so no cut accepts any."])
    caption = "If the answers from some confidence up are accepted: their share of the images, and how many are right."
    curves = {"precision": [(100 * point.coverage, point.precision) for point in result.coverage]}
    band = [(100 * point.coverage, *point.interval) for point in result.coverage]
    if result.accepted:
        curves["the model's cut"] = [(100 * result.accepted.coverage, result.accepted.precision)]
    chart = line_chart(curves, "coverage, %", "precision", percent=True, band=band)
    sentences = (f"{line}." for line in formatting.decisions(result))
    return Section(title, [caption, *sentences, chart, Table(*formatting.coverage_rows(result))])


def _mistakes_csv(result: Evaluation) -> bytes:
    rows = ((each.path, each.truth, each.answer, round(each.probability, 4)) for each in result.all_mistakes)
    write_csv(("path", "truth", "answer", "probability"), rows, text := io.StringIO())
    return text.getvalue().encode()


def _matrix(result: Evaluation) -> list[list[int]]:
    counts = {(cell.truth, cell.answer): cell.images for cell in result.confusion}
    return [[counts.get((truth.index, answer.index), 0) for answer in result.classes] for truth in result.classes]


def _largest_confusions(result: Evaluation) -> list[tuple[str, str, int]]:
    labels = {score.index: score.label for score in result.classes}
    wrong = sorted((cell for cell in result.confusion if cell.truth != cell.answer), key=lambda cell: -cell.images)
    return [(labels[cell.truth], labels[cell.answer], cell.images) for cell in wrong[:MOST_CONFUSIONS]]


def _shifts(shifts: list[Shift]) -> Section:
    caption = f"The share of {shifts[0].images} images that keep their answer when the model's input is moved."
    rows = [(f"{shift.pixels} px", stated(shift.unchanged, shift.interval)) for shift in shifts]
    return Section("Shifted images", [caption, Table(("Shift", "Unchanged"), rows)])


def _filters(classifier: Classifier) -> tuple[str, list[bytes]]:
    try:
        layer, filters = Inspector(classifier).filters()
    except UnavailableViewError as error:
        return f"Not shown: {error}.", []
    shown = [filter_image(weights) for weights in filters[:MOST_FILTERS]]
    return f"{len(shown)} of the {len(filters)} filters of {layer}. Mid-grey is 0.", shown

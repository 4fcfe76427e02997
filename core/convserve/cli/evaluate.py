"""`convserve eval`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Column, Table

from convserve.cli.options import DataArgument, DeviceOption, EngineOption, IncludeTrainingOption, ModelArgument
from convserve.cli.outputs import check_output
from convserve.datasets import read_dataset
from convserve.errors import ConvserveError, DataError
from convserve.evaluation import Evaluation, evaluate, formatting, record
from convserve.evaluation.held_out import FEWEST_IMAGES, may_be_training_data
from convserve.evaluation.scoring import LeftOut
from convserve.model.card import Accuracy
from convserve.runtime.classifier import Classifier
from convserve.terminal import console, note, printable

MAX_CLASSES_SHOWN = 20


def command(
    model: ModelArgument,
    data: DataArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    page: Annotated[
        Path | None, typer.Option("--html", dir_okay=False, help="Write a page with confusions, mistakes and more.")
    ] = None,
    into_card: Annotated[
        bool, typer.Option("--record", help="Write the accuracy and mean confidence into the model file's card.")
    ] = False,
    include_training: IncludeTrainingOption = False,
    device: DeviceOption = "auto",
    engine: EngineOption = "auto",
) -> None:
    """Measure a model's accuracy on the test split, else the validation split, else all of DATA.

    Folders and labels are matched to the model's classes by class id or label. Images that the model was trained on,
    and classes that it lacks, are left out and counted.
    """
    if page:
        check_output("--html", page, "page", [model, data])
    if into_card and include_training:
        raise ConvserveError("a card states what new images will score; leave out --record or --include-training")
    classifier = Classifier(model, device, engine=engine)
    note(*classifier.notes)
    dataset = read_dataset(data, classifier.card.class_names, multi_label=classifier.card.multi_label)
    samples, described = dataset.scoring_samples, dataset.describe(dataset.scoring_split)
    if may_be_training_data(classifier.card, dataset):
        doubt = f"{model} has no fingerprints of its training images, and {data} seems to hold them"
        if into_card:
            raise DataError(f"{doubt}; record on a folder of other images, under another name")
        note(f"New images may score far lower: {doubt}")
    result = evaluate(classifier, samples, include_training)
    note(*LeftOut(result.unreadable, result.trained_on, result.missing).notes())
    fields = dataclasses.asdict(result)
    if page:
        from convserve.evaluation.html_report import write_page  # matplotlib is slow to import

        shifts = write_page(page, classifier, samples, result, described)
        fields["shifts"] = [dataclasses.asdict(shift) for shift in shifts]
        note(f"Wrote {page}")
    if into_card:
        _record_if_evidence(classifier, result.accuracy(printable(described)))
    if as_json:
        print(json.dumps(fields))
    else:
        _print_tables(result, described)


def _record_if_evidence(classifier: Classifier, found: Accuracy) -> None:
    """A few lucky images must not raise a figure that rests on many."""
    stated = classifier.card.accuracy
    if stated and found.top1 > stated.top1 and found.images < (needed := min(stated.images, FEWEST_IMAGES)):
        raise DataError(
            f"the card states {stated.top1:.1%} on {stated.images:,} images, and {found.top1:.1%} on {found.images} is "
            f"too little evidence to raise that, so nothing was recorded; give at least {needed} images"
        )
    record(classifier, found)
    note(f"Recorded the result in {classifier.path}")


def _print_tables(result: Evaluation, described: str) -> None:
    shown, title = [score for score in result.classes if score.images], None
    if len(shown) > MAX_CLASSES_SHOWN:
        title = f"The worst {MAX_CLASSES_SHOWN} of {len(shown)} classes"
        shown = sorted(shown, key=lambda score: score.recall or 0)[:MAX_CLASSES_SHOWN]
    _print_table(formatting.class_rows(result, shown), title)
    _print_table(formatting.coverage_rows(result))
    print(printable(formatting.headline(result, described)))
    print(f"Mean confidence {result.confidence:.2%}, calibration error {result.calibration_error:.2%}")
    for line in formatting.decisions(result):
        print(line)


def _print_table(content: formatting.Rows, title: str | None = None) -> None:
    (name, *numbers), rows = content
    table = Table(name, *(Column(heading, justify="right") for heading in numbers), title=title, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)

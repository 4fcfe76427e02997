"""`convserve eval`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Column, Table

from convserve.cli.options import DeviceOption, ModelArgument
from convserve.datasets import read_dataset
from convserve.errors import ConvserveError
from convserve.evaluation.accuracy import CLASS_HEADINGS, Evaluation, evaluate, record
from convserve.runtime.classifier import Classifier
from convserve.terminal import console, note, printable

MAX_CLASSES_SHOWN = 20


def command(
    model: ModelArgument,
    data: Annotated[Path, typer.Argument(help="Class folders, a CSV of paths and labels, cifar10 or fashion-mnist.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    page: Annotated[
        Path | None, typer.Option("--html", dir_okay=False, help="Write a page with confusions, mistakes and more.")
    ] = None,
    into_card: Annotated[
        bool, typer.Option("--record", help="Write the accuracy and mean confidence into the model file's card.")
    ] = False,
    device: DeviceOption = "auto",
) -> None:
    """Measure a model's accuracy on the test split, else the validation split, else all of DATA.

    Folders and labels are matched to the model's classes by class id or label.
    """
    if page and page.suffix.lower() not in (".html", ".htm"):  # a slip must not overwrite the model or the labels
        raise ConvserveError(f"--html is {page}; give a name that ends in .html")
    dataset = read_dataset(data)
    samples, described = dataset.splits[dataset.scoring_split], dataset.describe(dataset.scoring_split)
    classifier = Classifier(model, device)
    result = evaluate(classifier, samples)
    for path, cause in result.unreadable.items():
        note(f"Left out {path}: {cause}")
    fields = dataclasses.asdict(result)
    if page:
        from convserve.evaluation.html_report import write_page  # matplotlib is slow to import

        shifts = write_page(page, classifier, samples, result, described)
        fields["shifts"] = [dataclasses.asdict(shift) for shift in shifts]
        note(f"Wrote {page}")
    if into_card:
        record(classifier, result.accuracy(printable(described)))
        note(f"Recorded the result in {model}")
    if as_json:
        print(json.dumps(fields))
    else:
        _print_table(result, described)


def _print_table(result: Evaluation, described: str) -> None:
    shown, title = [score for score in result.classes if score.images], None
    if len(shown) > MAX_CLASSES_SHOWN:
        title = f"The worst {MAX_CLASSES_SHOWN} of {len(shown)} classes"
        shown = sorted(shown, key=lambda score: score.recall or 0)[:MAX_CLASSES_SHOWN]
    name, *numbers = CLASS_HEADINGS
    table = Table(name, *(Column(heading, justify="right") for heading in numbers), title=title, box=box.SIMPLE_HEAD)
    for score in shown:
        table.add_row(*map(printable, score.cells()))
    console().print(table)
    left_out = f" ({len(result.unreadable)} unreadable left out)" if result.unreadable else ""
    scored = f"{result.images} images of {printable(described)}{left_out}"
    print(f"Top-1 {result.top1:.2%}, top-5 {result.top5:.2%} on {scored}")
    print(f"Mean confidence {result.confidence:.2%}, calibration error {result.calibration_error:.2%}")

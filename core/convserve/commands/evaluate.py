"""`convserve eval`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from convserve.classifier import Classifier
from convserve.commands.options import DeviceOption, ModelArgument
from convserve.datasets import class_samples, scoring_folder
from convserve.evaluation import Evaluation, evaluate
from convserve.terminal import console, note, printable

MAX_CLASSES_SHOWN = 20


def command(
    model: ModelArgument,
    data: Annotated[Path, typer.Argument(help="Class folders, or a folder with a test or val split of them.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: DeviceOption = "auto",
) -> None:
    """Measure a model's accuracy. Folders are matched to its classes by class id or label."""
    folder = scoring_folder(data)
    result = evaluate(Classifier(model, device), class_samples(folder))
    for path, cause in result.unreadable.items():
        note(f"Left out {path}: {cause}")
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        _print_table(result, folder)


def _print_table(result: Evaluation, folder: Path) -> None:
    shown, title = result.classes, None
    if len(shown) > MAX_CLASSES_SHOWN:
        shown = sorted(shown, key=lambda score: score.top1)[:MAX_CLASSES_SHOWN]
        title = f"The worst {MAX_CLASSES_SHOWN} of {len(result.classes)} classes"
    table = Table("Class", title=title, box=box.SIMPLE_HEAD)
    table.add_column("Images", justify="right")
    table.add_column("Top-1", justify="right")
    for score in shown:
        table.add_row(printable(score.label), str(score.images), f"{score.top1:.1%}")
    console().print(table)
    left_out = f" ({len(result.unreadable)} unreadable left out)" if result.unreadable else ""
    print(
        f"Top-1 {result.top1:.2%}, top-5 {result.top5:.2%} on {result.images} images in {printable(folder)}{left_out}"
    )

"""`convserve compare`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from convserve.cli.options import DeviceOption, EngineOption, IncludeTrainingOption
from convserve.comparison import formatting
from convserve.comparison.api import compare
from convserve.comparison.result import ClassChange, Comparison
from convserve.terminal import note, print_table, printable

MOST_ROWS = 20
THRESHOLD_CROSSED = 3  # 1 is an error, and 2 a wrong command line


def command(
    old: Annotated[Path, typer.Argument(help="The model in use: a file, or the folder of a training run.")],
    new: Annotated[Path, typer.Argument(help="The model that might replace it.")],
    data: Annotated[Path, typer.Argument(help="Whatever `eval` takes, or a folder or archive of unlabelled images.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    page: Annotated[
        Path | None, typer.Option("--html", dir_okay=False, help="Write a page that shows the changed images.")
    ] = None,
    max_drop: Annotated[
        float | None, typer.Option(help="Exit with 3 if accuracy falls by more than this; 0.01 is one point.")
    ] = None,
    max_changed: Annotated[
        float | None, typer.Option(help="Exit with 3 if more than this share of the answers change. Needs no labels.")
    ] = None,
    include_training: IncludeTrainingOption = False,
    device: DeviceOption = "auto",
    engine: EngineOption = "auto",
) -> None:
    """Compare two models on the same images: accuracy, each class, speed, and the answers that changed.

    Classes are matched by name, so the two lists may differ. Accuracy leaves out what either model was trained on.
    """
    result = compare(
        old,
        new,
        data,
        html=page,
        max_drop=max_drop,
        max_changed=max_changed,
        include_training=include_training,
        device=device,
        engine=engine,
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        _show(result)
    if not result.passed:
        note(*(f"Failed: {line}" for line in result.failures))
        raise typer.Exit(THRESHOLD_CROSSED)


def _show(result: Comparison) -> None:
    classes, changes = formatting.classes_in_play(result), result.changes
    print_table(*formatting.model_rows(result))
    print_table(*formatting.class_rows(result, _most_moved(classes)), _title(len(classes), "classes"))
    if changes:
        print_table(*formatting.change_rows(result, changes[:MOST_ROWS]), _title(len(changes), "changed answers"))
    for line in formatting.findings(result):
        print(printable(line))


def _most_moved(classes: list[ClassChange]) -> list[ClassChange]:
    """In their order."""
    largest = formatting.by_change(classes)[:MOST_ROWS]
    return [each for each in classes if each in largest]


def _title(count: int, what: str) -> str | None:
    return f"{MOST_ROWS} of {count:,} {what}; --json has all" if count > MOST_ROWS else None

"""`convserve eval`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from convserve.cli.options import DataArgument, DeviceOption, EngineOption, IncludeTrainingOption, ModelArgument
from convserve.evaluation import Evaluation, formatting
from convserve.evaluation.api import evaluate
from convserve.terminal import print_table, printable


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
    result = evaluate(
        model, data, html=page, record=into_card, include_training=include_training, device=device, engine=engine
    )
    if as_json:
        print(json.dumps({key: value for key, value in dataclasses.asdict(result).items() if key != "shifts" or page}))
    else:
        _print_tables(result, result.data)


def _print_tables(result: Evaluation, described: str) -> None:
    shown, title = [score for score in formatting.ranked_classes(result) if score.images], None
    if len(shown) > (most := formatting.MOST_CLASSES_UNSORTED):
        shown, title = shown[:most], f"The worst {most} of {len(shown):,} classes; --html and --json have all"
    print_table(*formatting.class_rows(result, shown), title)
    print_table(*formatting.coverage_rows(result))
    print(printable(formatting.headline(result, described)))
    print(formatting.mistakes(result) + "; --html and --json list them all" * bool(result.mistakes))
    print(formatting.confidence(result), *formatting.decisions(result), sep="\n")
    print("Brackets hold 95% intervals")

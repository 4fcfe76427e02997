"""`convserve predict`."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import orjson
import typer

from convserve.cli.options import DeviceOption, EngineOption, ModelArgument
from convserve.datasets import image_files
from convserve.errors import DataError, ImageError
from convserve.imaging.decode import MAX_MEGAPIXELS
from convserve.runtime.classifier import Classifier, Prediction
from convserve.terminal import note, printable, write_csv

Answer = tuple[str, list[Prediction], ImageError | None]


def command(
    model: ModelArgument,
    paths: Annotated[list[Path], typer.Argument(help="Image files, and folders to search at any depth.")],
    top_k: Annotated[int, typer.Option(min=1, help="Classes to give for each image.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object on each line.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="One row for each image and class.")] = False,
    max_megapixels: Annotated[float, typer.Option(min=0, help="Refuse larger images.")] = MAX_MEGAPIXELS,
    device: DeviceOption = "auto",
    engine: EngineOption = "auto",
) -> None:
    """Classify images. One that cannot be read is reported, the rest go on, and the exit status is 1."""
    if as_json and as_csv:
        raise typer.BadParameter("choose --json or --csv, not both")
    files = [file for path in paths for file in (image_files(path) if path.is_dir() else [path])]
    if not files:
        raise DataError(f"there are no images in {', '.join(map(str, paths))}")
    classifier = Classifier(model, device, engine=engine)
    note(*classifier.notes)
    failures = 0

    def answers() -> Iterator[Answer]:
        nonlocal failures
        for file, outcome in zip(files, classifier.classify(files, top_k, max_megapixels), strict=True):
            if isinstance(outcome, ImageError):
                failures += 1
                yield str(file), [], outcome
            else:
                yield str(file), outcome, None

    if as_json:
        _print_json_lines(answers())
    elif as_csv:
        write_csv(("path", "rank", "index", "label", "probability", "error"), _csv_rows(answers()))
    else:
        _print_table(answers(), width=max(len(printable(file)) for file in files))
    if failures:
        note(f"{failures} of {len(files)} files could not be read")
        raise typer.Exit(1)


def _print_json_lines(answers: Iterator[Answer]) -> None:
    for path, predictions, error in answers:
        found = {"error": str(error), "code": error.code} if error else {"predictions": predictions}
        name = orjson.Fragment(json.dumps(path))  # orjson is faster, but refuses names that are not UTF-8
        sys.stdout.buffer.write(orjson.dumps({"path": name, **found}, option=orjson.OPT_APPEND_NEWLINE))


def _csv_rows(answers: Iterator[Answer]) -> Iterator[tuple[object, ...]]:
    for path, predictions, error in answers:
        if error:
            yield path, None, None, None, None, str(error)
        for rank, prediction in enumerate(predictions, 1):
            yield path, rank, prediction.index, prediction.label, prediction.probability, None


def _print_table(answers: Iterator[Answer], width: int) -> None:
    for path, predictions, error in answers:
        ranking = ", ".join(f"{prediction.label} {prediction.probability:.1%}" for prediction in predictions)
        print(f"{printable(path):{width}}  {printable(f'error: {error}' if error else ranking)}")

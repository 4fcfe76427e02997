"""`convserve predict`."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import numpy as np
import orjson
import typer

from convserve.cli.options import DeviceOption, EngineOption, ModelArgument
from convserve.cli.outputs import check_output
from convserve.datasets import image_files
from convserve.errors import DataError, ImageError
from convserve.files import replacing
from convserve.imaging.decode import MAX_MEGAPIXELS
from convserve.runtime.classifier import Answer, Classifier
from convserve.runtime.outputs import EVERYTHING, Want
from convserve.terminal import note, printable, write_csv

Outcome = Answer | ImageError
Outcomes = Iterator[tuple[str, Outcome]]


def command(
    model: ModelArgument,
    paths: Annotated[list[Path], typer.Argument(help="Image files, and folders to search at any depth.")],
    top_k: Annotated[int, typer.Option(min=1, help="Classes to give for each image.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object on each line.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="One row for each image and class.")] = False,
    min_confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="Accept answers from this confidence, not the model's own cut.")
    ] = None,
    embeddings: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="Also write each image's embedding, in the order printed.")
    ] = None,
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
    if embeddings:
        check_output("--embeddings", embeddings, "embeddings file", files)
    card, failures = classifier.card, 0
    has = {"decision": card.thresholds is not None or min_confidence is not None, "labels": card.multi_label}
    extras = [name for name in has if has[name]]

    def outcomes(keep: Callable[[Outcome], None]) -> Outcomes:
        nonlocal failures
        found = classifier.classify(
            files, top_k, max_megapixels, min_confidence, EVERYTHING if embeddings else Want.ANSWER
        )
        for file, outcome in zip(files, found, strict=True):
            failures += isinstance(outcome, ImageError)
            keep(outcome)
            yield str(file), outcome

    with _npy_writer(embeddings, classifier, len(files)) as keep:
        if as_json:
            _print_json_lines(outcomes(keep), extras)
        elif as_csv:
            headings = ("path", "rank", "index", "label", "probability", "error", *extras)
            write_csv(headings, _csv_rows(outcomes(keep), extras))
        else:
            _print_table(outcomes(keep), width=max(len(printable(file)) for file in files))
    if failures:
        note(f"{failures} of {len(files)} files could not be read")
        raise typer.Exit(1)


@contextlib.contextmanager
def _npy_writer(path: Path | None, classifier: Classifier, images: int) -> Iterator[Callable[[Outcome], None]]:
    """Yield what appends an image's embedding. One that cannot be read gets NaN, so that the rows stay in step."""
    if path is None:
        yield lambda _: None
        return
    blank = np.full(classifier.need_embedding(), np.nan, np.float32)
    with replacing(path) as draft, draft.open("wb") as file:
        header = np.lib.format.header_data_from_array_1_0(blank) | {"shape": (images, len(blank))}
        np.lib.format.write_array_header_1_0(file, header)

        def append(outcome: Outcome) -> None:
            file.write(getattr(outcome, "embedding", blank).tobytes())

        yield append
    note(f"Wrote {path}")


def _print_json_lines(outcomes: Outcomes, extras: list[str]) -> None:
    for path, outcome in outcomes:
        line: dict[str, object] = {"path": orjson.Fragment(json.dumps(path))}  # orjson refuses what is not UTF-8
        if isinstance(outcome, ImageError):
            line |= {"error": str(outcome), "code": outcome.code}
        else:
            line |= {"predictions": outcome} | {name: getattr(outcome, name) for name in extras}
        sys.stdout.buffer.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))


def _csv_rows(outcomes: Outcomes, extras: list[str]) -> Iterator[tuple[object, ...]]:
    for path, outcome in outcomes:
        if isinstance(outcome, ImageError):
            yield path, None, None, None, None, str(outcome), *(None for _ in extras)
            continue
        cells = {"decision": outcome.decision, "labels": ";".join(outcome.labels or ())}
        for rank, each in enumerate(outcome, 1):
            yield path, rank, each.index, each.label, each.probability, None, *(cells[name] for name in extras)


def _print_table(outcomes: Outcomes, width: int) -> None:
    for path, outcome in outcomes:
        if isinstance(outcome, ImageError):
            text = f"error: {outcome}"
        else:
            text = ", ".join(f"{each.label} {each.probability:.1%}" for each in outcome)
            labels = None if outcome.labels is None else ", ".join(outcome.labels) or "no label"
            if verdict := ": ".join(filter(None, (outcome.decision, labels))):
                text += f"  [{verdict}]"
        print(f"{printable(path):{width}}  {printable(text)}")

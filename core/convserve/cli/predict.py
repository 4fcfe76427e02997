"""`convserve predict`."""

import contextlib
import io
import sqlite3
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Annotated, cast

import numpy as np
import typer

from convserve.backfill.formats import CsvLines, JsonLines
from convserve.backfill.table import open_table, run_stamp
from convserve.cli.options import DeviceOption, EngineOption, ModelArgument
from convserve.datasets.file_lists import FileList, read_paths
from convserve.datasets.scratch import scratch_database
from convserve.errors import DataError
from convserve.files import replacing
from convserve.imaging.decode import MAX_MEGAPIXELS
from convserve.outputs import check_output
from convserve.runtime.answer import Answer, named, row_columns
from convserve.runtime.classifier import Classifier
from convserve.runtime.outputs import EVERYTHING, Want
from convserve.terminal import note, printable, progress, write_csv

STDIN = Path("-")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_SUFFIXES = (".tsv", ".xls", ".xlsx", ".parquet", ".feather", ".npy", ".gz", ".zip", ".db", ".sqlite", ".html")


def command(
    model: ModelArgument,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Image files, folders, and zip or tar archives. With - or none, a list of them on stdin."),
    ] = None,
    top_k: Annotated[int, typer.Option(min=1, help="Classes to give for each image.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object on each line.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="One row for each image and class.")] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv|FILE.jsonl", help="Write one row for each image to this file.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Do only the images that have no row in --out.")] = False,
    min_confidence: Annotated[
        float | None, typer.Option(min=0, max=1, help="Accept answers from this confidence, not the model's own cut.")
    ] = None,
    embeddings: Annotated[
        Path | None, typer.Option(metavar="FILE.npy", help="Also write each image's embedding, in the same order.")
    ] = None,
    max_megapixels: Annotated[float, typer.Option(min=0, help="Refuse larger images.")] = MAX_MEGAPIXELS,
    device: DeviceOption = "auto",
    engine: EngineOption = "auto",
) -> None:
    """Classify images. One that cannot be read is reported, the rest go on, and the exit status is 1."""
    paths = paths or [STDIN]
    _check_options(paths, as_json, as_csv, out, resume, embeddings)
    classifier = Classifier(model, device, engine=engine)
    note(*classifier.notes)
    if embeddings:
        check_output("--embeddings", embeddings, "embeddings file", paths)
        classifier.need_embedding()
    card, failures = classifier.card, 0
    has = {"decision": card.thresholds is not None or min_confidence is not None, "labels": card.multi_label}
    extras, top_k = [name for name in has if has[name]], min(top_k, len(card.labels))

    def answers(files: FileList) -> Generator[Answer]:
        nonlocal failures
        want = EVERYTHING if embeddings else Want.ANSWER
        found = map(named, files.names(), classifier.classify(files, top_k, max_megapixels, min_confidence, want))
        for answer in _keeping_embeddings(found, embeddings, classifier, len(files)) if embeddings else found:
            failures += answer.error is not None
            yield answer

    with scratch_database() as database:
        files = _list_files(database, paths, unique=bool(out) or STDIN in paths)
        if out:
            stamp = run_stamp(classifier.path, top_k, min_confidence)
            is_json = as_json or (out.suffix.lower() in _JSON_SUFFIXES and not as_csv)
            with open_table(out, JsonLines(stamp) if is_json else CsvLines(stamp, row_columns(top_k, extras))) as table:
                table.resume(files) if resume else table.restart(files)
                failures, kept = table.earlier_failures, files.total - len(files)
                with contextlib.closing(answers(files)) as found:
                    for answer in progress(found, len(files), "Classifying"):
                        table.append(answer)
            note(f"Wrote {len(files):,} rows to {out}" + (f", which had {kept:,} already" if kept else ""))
        else:
            with contextlib.closing(answers(files)) as found:
                _print(found, as_json, as_csv, extras, files.longest_name)
    if failures:
        note(f"{failures} of {files.total} files could not be read")
        raise typer.Exit(1)


def _check_options(
    paths: list[Path], as_json: bool, as_csv: bool, out: Path | None, resume: bool, embeddings: Path | None
) -> None:
    if as_json and as_csv:
        raise typer.BadParameter("choose --json or --csv, not both")
    if STDIN in paths and (sys.stdin is None or sys.stdin.isatty()):
        raise typer.BadParameter("name images, folders or archives, or pipe in a list of them")
    if resume and not out:
        raise typer.BadParameter("--resume goes on with the file that --out names; add --out FILE.csv")
    if resume and embeddings:
        raise typer.BadParameter("--embeddings is written whole or not at all, so it cannot resume; leave one out")
    if out:
        if out in (STDIN, embeddings) or out.suffix.lower() in _OTHER_SUFFIXES:
            raise typer.BadParameter(f"--out {out} would hold CSV or JSON lines; call it FILE.csv or FILE.jsonl")
        check_output("--out", out, "table of predictions", paths)


def _expand(paths: list[Path]) -> Iterator[str]:
    for path in paths:
        yield from read_paths(cast(io.BufferedReader, sys.stdin.buffer)) if path == STDIN else [str(path)]


def _list_files(database: sqlite3.Connection, paths: list[Path], unique: bool) -> FileList:
    files = FileList(database, _expand(paths), unique)
    if not files.total:
        places = ("the list on stdin" if path == STDIN else str(path) for path in paths)
        raise DataError(f"there are no images in {', '.join(places)}")
    if files.repeats:
        note(f"Skipped {files.repeats:,} paths that had come before")
    return files


def _keeping_embeddings(answers: Iterator[Answer], path: Path, classifier: Classifier, images: int) -> Iterator[Answer]:
    """An image that cannot be read gets NaN, so that the rows stay in step."""
    blank = np.full(classifier.need_embedding(), np.nan, np.float32)
    with replacing(path) as draft, draft.open("wb") as file:
        header = np.lib.format.header_data_from_array_1_0(blank) | {"shape": (images, len(blank))}
        np.lib.format.write_array_header_1_0(file, header)
        for answer in answers:
            file.write((blank if answer.embedding is None else answer.embedding).tobytes())
            yield answer
    note(f"Wrote {path}")


def _print(answers: Iterator[Answer], as_json: bool, as_csv: bool, extras: list[str], width: int) -> None:
    if as_json:
        sys.stdout.buffer.writelines(map(JsonLines({}).line, answers))
    elif as_csv:
        write_csv(("path", "rank", "index", "label", "probability", "error", *extras), _csv_rows(answers, extras))
    else:
        for answer in answers:
            print(f"{printable(answer.path):{width}}  {printable(_in_words(answer))}")


def _csv_rows(answers: Iterator[Answer], extras: list[str]) -> Iterator[tuple[object, ...]]:
    for answer in answers:
        if answer.error:
            yield answer.path, None, None, None, None, str(answer.error), *(None for _ in extras)
        cells = {"decision": answer.decision, "labels": ";".join(answer.labels or ())}
        for rank, each in enumerate(answer, 1):
            yield answer.path, rank, each.index, each.label, each.probability, None, *(cells[name] for name in extras)


def _in_words(answer: Answer) -> str:
    if answer.error:
        return f"error: {answer.error}"
    text = ", ".join(f"{each.label} {each.probability:.1%}" for each in answer)
    labels = None if answer.labels is None else ", ".join(answer.labels) or "no label"
    verdict = ": ".join(filter(None, (answer.decision, labels)))
    return f"{text}  [{verdict}]" if verdict else text

"""A CSV of paths and labels, as spreadsheets save it."""

import csv
import io
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from bs4.dammit import UnicodeDammit

from convserve.datasets.samples import IMAGE_SUFFIXES, UNSPLIT, Sample, Splits, composed, some, split_called
from convserve.errors import DataError
from convserve.terminal import note

# Headings, without case, spaces and punctuation. Where several are present, the earlier one wins.
LABEL_HEADINGS = ("label", "labels", "labelname", "class", "classname", "category", "target", "tag")
SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition")

_SUFFIXES = tuple(IMAGE_SUFFIXES - {""})
_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{3}")  # what other scripts and binary files look like in Windows-1252
_NO_LABEL = re.compile(r"|#(N/A|REF!|VALUE!|NAME\?|DIV/0!)")  # a formula that failed is no class


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def image_columns(self) -> list[int]:
        return [column for column, cell in enumerate(self.cells) if cell.lower().endswith(_SUFFIXES)]


def read_table(file: Path) -> Splits:
    """The samples of a table with a column of paths, one of labels and perhaps one of splits, in any order."""
    rows = _rows(file)
    paths, base = _find_paths(file, rows)
    start = next(at for at, row in enumerate(rows) if paths in row.image_columns())
    body = []
    for row in rows[start:]:
        if paths in row.image_columns():
            body.append(row)
        elif not any(row.cells == above.cells for above in rows[:start]):  # joined tables repeat their heading
            note(f"Left out line {row.line} of {file}: {row.cell(paths)!r} is not the name of an image file")
    labels, split_column = _find_labels(file, rows[:start], body, paths)
    spelling = _usual_spellings([composed(row.cell(labels)) for row in body])

    splits: Splits = {}
    seen: dict[tuple[str, Path], tuple[str, int]] = {}
    for row in body:
        path, name = _locate(base, row.cell(paths)), spelling[composed(row.cell(labels))]
        if _NO_LABEL.fullmatch(name):
            note(f"Left out line {row.line} of {file}: {row.cell(paths)} has no label")
            continue
        split = UNSPLIT if split_column is None else split_called(row.cell(split_column))
        if not split:
            raise DataError(f"line {row.line} of {file} has no split that is known; write train, val or test")
        first_name, first_line = seen.setdefault((split, path), (name, row.line))
        if first_name != name:
            raise DataError(
                f"{file} calls {row.cell(paths)} {first_name!r} on line {first_line} and {name!r} on line {row.line}; "
                "an image has one label"
            )
        if first_line == row.line:
            splits.setdefault(split, []).append(Sample(path, name))
    if not splits:
        raise DataError(f"no image in {file} has a label")
    return {split: sorted(samples) for split, samples in splits.items()}  # sorting the sheet must not change a run


def _rows(file: Path) -> list[_Row]:
    """The rows that are not blank, cut at the separator that sets the most file names apart from other cells."""
    decoded = UnicodeDammit(file.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if not str(decoded.original_encoding).startswith("utf") and _NOT_WESTERN.search(text):
        raise DataError(f'{file} is not text in UTF-8, UTF-16 or Windows-1252; save it as "CSV UTF-8"')
    readings = []
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise DataError(
                f"{file} cannot be read at line {reader.line_num}: {error}; look for an open quote"
            ) from None
        readings.append([row for row in rows if any(row.cells)])
    best = max(readings, key=lambda rows: sum(len(row.cells) > 1 and bool(row.image_columns()) for row in rows))
    for row in best:
        if any(
            line.lower().count(suffix) for cell in row.cells for line in cell.splitlines()[1:] for suffix in _SUFFIXES
        ):
            raise DataError(f"a quote that is left open in {file} swallows the rows up to line {row.line}; close it")
    return best


def _find_paths(file: Path, rows: list[_Row]) -> tuple[int, Path]:
    """The column of paths, and the folder that they start from: the pair that finds the most files."""
    named = [(column, row.cell(column)) for row in rows for column in row.image_columns()]
    if not named:
        raise DataError(f"{file} has no column of image files; give each row a path such as cats/1.jpg, and a label")
    bases = (file.parent, file.with_suffix(""), file.parent / "images")
    tried = named[:: len(named) // 200 * 2 + 1]
    found = Counter((column, base) for base in bases for column, cell in tried if _locate(base, cell).is_file())
    if not found:
        raise DataError(f"{file} names {named[0][1]}, which is not there; paths start from {file.resolve().parent}")
    return found.most_common(1)[0][0]


def _find_labels(file: Path, above: list[_Row], body: list[_Row], paths: int) -> tuple[int, int | None]:
    """The columns of labels and of splits: by their headings, or else by what they hold."""
    filled = {column for row in body for column, cell in enumerate(row.cells) if cell} - {paths}
    headings = {re.sub(r"[\W_]", "", row.cell(column).lower()): column for row in above for column in filled}
    labels = next((headings[name] for name in LABEL_HEADINGS if name in headings), None)
    for column in sorted(filled - {labels}):
        known = [bool(split_called(row.cell(column))) for row in body]
        if all(known) or (any(known) and column in map(headings.get, SPLIT_HEADINGS)):
            split_column: int | None = column
            break
    else:
        split_column = None
    if labels is not None:
        return labels, split_column
    # Row numbers and remarks differ on every row; labels repeat.
    others = sorted(column for column in filled if column != split_column)
    repeating = [column for column in others if len({row.cell(column) for row in body}) < len(body)]
    if len(candidates := repeating or others) != 1:
        found = some([body[0].cell(column) for column in candidates]) or "nothing"
        raise DataError(f"{file} has {found} beside the path on line {body[0].line}; head the labels' column 'label'")
    return candidates[0], split_column


def _usual_spellings(labels: list[str]) -> dict[str, str]:
    """Spreadsheets and people capitalise at will, so Cat is cat. Single letters keep their case: A is not a."""
    usual: dict[str, str] = {}
    return {
        label: usual.setdefault(" ".join(label.casefold().split()) if len(label) > 1 else label, label)
        for label, _ in Counter(labels).most_common()
    }


def _locate(base: Path, cell: str) -> Path:
    return base / cell.replace("\\", "/")

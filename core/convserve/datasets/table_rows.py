"""A table of images and labels, as spreadsheets and labelling tools save it, read row by row."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from convserve.datasets import archives
from convserve.datasets.image_search import ImageSearch, has_image_suffix, hint
from convserve.datasets.samples import IMAGE_SUFFIXES, UnlabelledError, composed, means_no_label, split_called
from convserve.datasets.table_columns import ANNOTATOR_HEADINGS, LABEL_HEADINGS, Columns, find_columns, flag
from convserve.errors import DataError
from convserve.text import CsvRow, csv_rows, heading_key, read_text

_SUFFIXES = tuple(IMAGE_SUFFIXES - {""})
_FAILED_FORMULA = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!)")
_IMAGE_HEADING = re.compile(r"image|img|file|path|photo|name|id$")
_TABLE_WORDS = re.compile(r"(?i)label(s|l?ed)?|annotations?|classes|meta(data)?|list|ground_?truth|v(?=\d)")
_NAME_THEN_SPACE = re.compile(rf"(?im)^(.+?(?:{'|'.join(map(re.escape, _SUFFIXES))})) +")
_NOT_TABLES = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), 'is a spreadsheet; save it as "CSV UTF-8"'),
    **dict.fromkeys((".json", ".jsonl", ".xml", ".parquet"), "is not a CSV file; export the labels as CSV"),
    **dict.fromkeys((".7z", ".rar", ".gz", ".bz2", ".xz", ".zst"), "is neither zip nor tar; unpack it first"),
    **dict.fromkeys(_SUFFIXES, "is one image; give a folder of class folders, or a CSV of labels"),
}


class Entry(NamedTuple):
    """What one row says of one image."""

    file: Path
    line: int
    image: str  # as it is written
    path: Path
    split: str
    group: str | None
    labels: str | tuple[str, ...] | None  # a cell, which may be a list; the headings that are marked; or unlabelled


class Table(NamedTuple):
    file: Path
    entries: list[Entry]
    heading: str  # of the column of labels, as a key; empty if it has none, or if each label has a column
    has_annotators: bool
    notes: list[str]  # for the user, once the table is chosen


def split_of_table(file: Path) -> str | None:
    """The split that is meant by a name such as trainLabels.csv or val_annotations.txt."""
    return split_called(_TABLE_WORDS.sub("", file.stem))


def read_rows(file: Path, multi_label: bool | None) -> Table:
    """Raises UnlabelledError if the file names no image that is there, or has no column that is plainly the labels."""
    search = ImageSearch(file)
    rows = _rows(file, search)
    paths = _image_column(file, rows, search)
    by_suffix = any(has_image_suffix(row.cell(paths)) for row in rows)
    body = [
        row for row in rows if has_image_suffix(row.cell(paths)) or (not by_suffix and search.has_name(row.cell(paths)))
    ]
    above = [row for row in rows if row.line < body[0].line]
    heading = max(above, key=_heading_score, default=CsvRow(0, []))
    used = {row.line for row in body}
    notes = [
        f"Left out line {row.line} of {file}: {row.cell(paths)!r} is not the name of an image file"
        for row in rows
        if row.line > heading.line and row.line not in used
        if row.cells != heading.cells  # joined tables repeat their heading
    ]
    columns = find_columns(file, heading, body, paths, multi_label)
    if columns.unused:
        notes.append(f"The labels in {file} are its 0/1 columns; these are not used: {', '.join(columns.unused)}")
    keys = list(map(heading_key, heading.cells))
    # Open Images has a row for each label that was checked, with 0 for those that were found to be absent.
    verdicts = keys.index("confidence") if "confidence" in keys else None
    if verdicts is not None and {row.cell(verdicts) for row in body} != {"0", "1"}:
        verdicts = None

    own = {hint(split_of_table(file) or file.stem)}
    hints = [{columns.split_of(row) or "", "" if columns.labels is None else row.cell(columns.labels)} for row in body]
    spelled = {word: hint(word) for word in set().union(*hints)}
    mentions = [
        (row.cell(paths), frozenset(own | {spelled[word] for word in words}))
        for row, words in zip(body, hints, strict=True)
    ]
    entries = []
    for row, path in zip(body, search.find(mentions), strict=True):
        image, labels = row.cell(paths), _labels(file, row, columns)
        split = columns.split_of(row)
        if labels and not split:
            raise DataError(
                f"line {row.line} of {file} has no split that is known; write train, val or test, "
                "or true or false under a heading such as is_valid"
            )
        if not split:
            notes.append(f"Left out line {row.line} of {file}: {image} has no label and no split")
        elif os.path.exists(path) and not path.is_file():  # noqa: PTH110  # Path.exists raises on too long a name
            notes.append(f"Left out line {row.line} of {file}: {image} is not a file")
        else:
            group = None if columns.group is None else row.cell(columns.group) or None
            absent = verdicts is not None and row.cell(verdicts) == "0"
            entries.append(Entry(file, row.line, image, path, split, group, "" if absent else labels))
    key = "" if columns.labels is None else heading_key(heading.cell(columns.labels))
    return Table(file, entries, key, bool(set(keys) & set(ANNOTATOR_HEADINGS)), notes)


def _labels(file: Path, row: CsvRow, columns: Columns) -> str | tuple[str, ...] | None:
    """None for an image that has not been labelled, which is not the same as one that has no tags."""
    if columns.labels is not None:
        return (
            None if _FAILED_FORMULA.fullmatch(cell := row.cell(columns.labels)) else composed(cell).replace("\xa0", " ")
        )
    for name, column in columns.flags.items():
        if flag(cell := row.cell(column)) is None:
            raise DataError(f"line {row.line} of {file} has {cell!r} under {name!r}; write 0 or 1")
    if columns.writes_noes and not any(map(row.cell, columns.flags.values())):
        return None
    marked = [composed(name) for name, column in columns.flags.items() if flag(row.cell(column))]
    labels = tuple(name for name in marked if not means_no_label(name))
    return None if marked and not labels else labels


def _rows(file: Path, search: ImageSearch) -> list[CsvRow]:
    if cause := _NOT_TABLES.get(file.suffix.lower()):
        raise DataError(f"{file} {cause}")
    text = read_text(file)
    try:
        rows = csv_rows(text, fits=lambda cells: any(map(has_image_suffix, cells)))
        if not any(has_image_suffix(cell) for row in rows for cell in row.cells):
            if _NAME_THEN_SPACE.search(text) and all(len(row.cells) == 1 for row in rows):  # Caffe's "cats/1.jpg 0"
                rows = csv_rows(_NAME_THEN_SPACE.sub("\\1\t", text), fits=any)
            else:
                rows = csv_rows(text, fits=lambda cells: any(map(search.has_name, cells)))
    except ValueError as error:
        raise DataError(f"{file} cannot be read {error}") from None
    for row in rows:
        for line in (line for cell in row.cells for line in cell.splitlines()[1:]):
            if any(suffix in line.lower() for suffix in _SUFFIXES) or _is_row_of_ids(line, search):
                raise DataError(
                    f"a quote that is left open in {file} swallows the rows up to line {row.line}; close it"
                )
    return rows


def _is_row_of_ids(line: str, search: ImageSearch) -> bool:
    first, *others = re.split("[\t;,|]", line)
    return bool(others) and search.has_name(first)


def _image_column(file: Path, rows: list[CsvRow], search: ImageSearch) -> int:
    """The column that finds the most files: as they are written, or else by their names or ids."""
    columns = [[row.cell(column) for row in rows] for column in range(max((len(row.cells) for row in rows), default=0))]
    named = [list(filter(has_image_suffix, cells)) for cells in columns]
    counts = [search.count_as_written(cells) for cells in named]
    if any(counts):
        return counts.index(max(counts))
    found = [{cell for cell in cells if search.has_name(cell)} for cells in columns]
    # Row numbers and numbered classes look like ids too. Ids are many, and their heading mostly says what they are.
    likely = [at for at, cells in enumerate(found) if cells and 2 * len(cells) >= max(map(len, found))]
    if likely:
        tops = {at: [heading_key(cell) for cell in columns[at][:5] if cell not in found[at]] for at in likely}
        return max(
            likely,
            key=lambda at: (
                any(map(has_image_suffix, found[at])),
                not set(tops[at]) & set(LABEL_HEADINGS),
                any(_IMAGE_HEADING.search(key) for key in tops[at] if key != "id"),
                "id" in tops[at],
                len(found[at]),
            ),
        )
    root = search.root.resolve()
    packed = sorted(path.name for path in root.iterdir() if path.name.lower().endswith((*archives.SUFFIXES, ".7z")))
    remedy = f"unpack {packed[0]} there" if packed else "put the images there, in a folder of any name"
    if example := next((cells[0] for cells in named if cells), None):
        raise UnlabelledError(f"{file} names {example}, which is not there, nor anywhere under {root}; {remedy}")
    raise UnlabelledError(
        f"{file} has no column of image files, nor of the ids of images under {root}; "
        f"give each row a path such as cats/1.jpg and a label, or {remedy}"
    )


def _heading_score(row: CsvRow) -> tuple[bool, int]:
    """A title has fewer cells than the heading, and a row whose id is not found has numbers or comes later."""
    keys = [key for key in map(heading_key, row.cells) if key]
    return len(keys) > 1 and any(key in LABEL_HEADINGS for key in keys), len(set(keys))

"""A CSV of paths and labels, as spreadsheets save it."""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from convserve.datasets.samples import IMAGE_SUFFIXES, UNSPLIT, Sample, Splits, composed, some, split_called
from convserve.errors import DataError
from convserve.terminal import note
from convserve.text import CsvRow, csv_rows, heading_key, read_text

# Headings, without case, spaces and punctuation. Where several are present, the earlier one wins.
LABEL_HEADINGS = ("label", "labels", "labelname", "class", "classname", "category", "target", "tag")
SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition", "phase", "usage")

_SUFFIXES = tuple(IMAGE_SUFFIXES - {""})
_NO_LABEL = re.compile(r"|#(N/A|REF!|VALUE!|NAME\?|DIV/0!)")  # a formula that failed is no class


_SURE_SPLIT_HEADINGS = ("split", "partition")  # the others may mean something else
_FLAG_HEADING = re.compile(r"(?:is|in|for|usefor)(.+)|(.+)")  # of a column of yes and no, such as fastai's is_valid
_FLAGS = dict.fromkeys(("true", "yes", "y", "t", "1", "1.0"), True) | dict.fromkeys(
    ("false", "no", "n", "f", "0", "0.0", ""), False
)
_SplitOf = Callable[[CsvRow], str | None]


def read_table(file: Path, multi_label: bool | None = None) -> Splits:
    """The samples of a table with a column of paths, one of labels and perhaps one of splits, in any order."""
    rows = _rows(file)
    paths, base = _find_paths(file, rows)
    start = next(at for at, row in enumerate(rows) if paths in _image_columns(row.cells))
    body = []
    for row in rows[start:]:
        if paths in _image_columns(row.cells):
            body.append(row)
        elif not any(row.cells == above.cells for above in rows[:start]):  # joined tables repeat their heading
            note(f"Left out line {row.line} of {file}: {row.cell(paths)!r} is not the name of an image file")
    headings = dict(enumerate(rows[start - 1].cells)) if start else {}
    groups = next((column for column, name in headings.items() if heading_key(name) == "group"), None)
    binary = [column for column in headings if all(row.cell(column) in ("0", "1") for row in body)]
    if (
        len(binary) > 2
        and multi_label is not False
        and not set(map(heading_key, headings.values())) & {*LABEL_HEADINGS}
    ):
        _, split_of = _find_splits({}, body, sorted(headings.keys() - {paths, *binary}))
        tagged: Splits = {}
        for row in body:
            sample = Sample(_locate(base, row.cell(paths)), "").tagged(
                headings[at] for at in binary if row.cell(at) == "1"
            )
            tagged.setdefault(split_of(row) or UNSPLIT, []).append(sample)
        return {split: sorted(samples) for split, samples in tagged.items()}
    labels, split_of = _find_labels(file, rows[:start], body, paths)
    spelling = _usual_spellings([composed(row.cell(labels)) for row in body])

    splits: Splits = {}
    seen: dict[tuple[str, Path], tuple[str, int]] = {}
    for row in body:
        path, name = _locate(base, row.cell(paths)), spelling[composed(row.cell(labels))]
        if _NO_LABEL.fullmatch(name):
            note(f"Left out line {row.line} of {file}: {row.cell(paths)} has no label")
            continue
        if not (split := split_of(row)):
            raise DataError(
                f"line {row.line} of {file} has no split that is known; write train, val or test, "
                "or true or false under a heading such as is_valid"
            )
        first_name, first_line = seen.setdefault((split, path), (name, row.line))
        if first_name != name:
            raise DataError(
                f"{file} calls {row.cell(paths)} {first_name!r} on line {first_line} and {name!r} on line {row.line}; "
                "an image has one label"
            )
        if first_line == row.line:
            splits.setdefault(split, []).append(
                Sample(path, name, group=None if groups is None else row.cell(groups) or None)
            )
    if not splits:
        raise DataError(f"no image in {file} has a label")
    return {split: sorted(samples) for split, samples in splits.items()}  # sorting the sheet must not change a run


def _image_columns(cells: list[str]) -> list[int]:
    return [column for column, cell in enumerate(cells) if cell.lower().endswith(_SUFFIXES)]


def _rows(file: Path) -> list[CsvRow]:
    try:
        best = csv_rows(read_text(file), fits=lambda cells: bool(_image_columns(cells)))
    except ValueError as error:
        raise DataError(f"{file} cannot be read {error}") from None
    for row in best:
        if any(
            line.lower().count(suffix) for cell in row.cells for line in cell.splitlines()[1:] for suffix in _SUFFIXES
        ):
            raise DataError(f"a quote that is left open in {file} swallows the rows up to line {row.line}; close it")
    return best


def _find_paths(file: Path, rows: list[CsvRow]) -> tuple[int, Path]:
    """The column of paths, and the folder that they start from: the pair that finds the most files."""
    named = [(column, row.cell(column)) for row in rows for column in _image_columns(row.cells)]
    if not named:
        raise DataError(f"{file} has no column of image files; give each row a path such as cats/1.jpg, and a label")
    bases = (file.parent, file.with_suffix(""), file.parent / "images")
    tried = named[:: len(named) // 200 * 2 + 1]
    found = Counter((column, base) for base in bases for column, cell in tried if _locate(base, cell).is_file())
    if not found:
        raise DataError(f"{file} names {named[0][1]}, which is not there; paths start from {file.resolve().parent}")
    return found.most_common(1)[0][0]


def _find_labels(file: Path, above: list[CsvRow], body: list[CsvRow], paths: int) -> tuple[int, _SplitOf]:
    """The column of labels, by its heading or else by what it holds, and what tells each row's split."""
    filled = {column for row in body for column, cell in enumerate(row.cells) if cell} - {paths}
    headings = {heading_key(row.cell(column)): column for row in above for column in filled}
    labels = next((headings[name] for name in LABEL_HEADINGS if name in headings), None)
    split_columns, split_of = _find_splits(headings, body, sorted(filled - {labels}))
    if labels is not None:
        return labels, split_of
    # Row numbers and remarks differ on every row; labels repeat.
    others = sorted(filled - split_columns)
    repeating = [column for column in others if len({row.cell(column) for row in body}) < len(body)]
    if len(candidates := repeating or others) != 1:
        found = some([body[0].cell(column) for column in candidates]) or "nothing"
        raise DataError(f"{file} has {found} beside the path on line {body[0].line}; head the labels' column 'label'")
    return candidates[0], split_of


def _find_splits(headings: dict[str, int], body: list[CsvRow], columns: list[int]) -> tuple[set[int], _SplitOf]:
    """One column that names the splits, or a column of yes and no for each of some of them."""

    def names_splits(column: int) -> bool:
        known = [bool(split_called(row.cell(column))) for row in body]
        # Two or three codes, such as 0, 1 and 2, are splits too. Which is which, the user has to say.
        coded = column in map(headings.get, _SURE_SPLIT_HEADINGS) and len({row.cell(column) for row in body}) in (2, 3)
        return all(known) or coded or (any(known) and column in map(headings.get, SPLIT_HEADINGS))

    if (named := next(filter(names_splits, columns), None)) is not None:
        return {named}, lambda row: split_called(row.cell(named))
    flags = {
        split: column
        for heading, column in headings.items()
        if column in columns
        and (match := _FLAG_HEADING.fullmatch(heading))
        and (split := split_called((match[1] or match[2]).removesuffix("image")))
        and (match[1] or all(row.cell(column).lower() in _FLAGS for row in body))
    }
    if flags.get("val", -1) == headings.get("valid"):
        if len({_FLAGS[row.cell(flags["val"]).lower()] for row in body}) > 1:
            raise DataError(
                "the column 'valid' may mark the validation split, or the rows that are in order; "
                "head it is_valid for the split, or remove it with the rows that are not"
            )
        del flags["val"]
    unmarked = UNSPLIT if not flags else "train" if "train" not in flags else "val" if "test" in flags else "test"

    def flagged(row: CsvRow) -> str | None:
        marks = {split: _FLAGS.get(row.cell(column).lower()) for split, column in flags.items()}
        marked = [split for split, mark in marks.items() if mark] or [unmarked]
        return marked[0] if len(marked) == 1 and None not in marks.values() else None

    return set(flags.values()), flagged


def _usual_spellings(labels: list[str]) -> dict[str, str]:
    """Spreadsheets and people capitalise at will, so Cat is cat. Single letters keep their case: A is not a."""
    usual: dict[str, str] = {}
    return {
        label: usual.setdefault(" ".join(label.casefold().split()) if len(label) > 1 else label, label)
        for label, _ in Counter(labels).most_common()
    }


def _locate(base: Path, cell: str) -> Path:
    return base / cell.replace("\\", "/")

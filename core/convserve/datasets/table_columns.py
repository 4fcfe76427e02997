"""What the columns of a table mean, by their headings or else by what they hold."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from convserve.datasets.samples import UNSPLIT, UnlabelledError, some, split_called
from convserve.errors import DataError
from convserve.text import CsvRow, heading_key

# Headings, without case, spaces and punctuation. Where several are present, the earlier one wins.
LABEL_HEADINGS = (
    *("label", "labels", "labelname", "class", "classname", "category", "target", "tag"),
    *("tags", "classes", "categories", "classid", "categoryid", "choice", "choices"),
)
SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition", "phase", "usage")
GROUP_HEADINGS = ("group", "groupid")
ANNOTATOR_HEADINGS = ("annotator", "annotatorid", "labeler", "worker", "workerid", "rater")
_LIKELY_HEADINGS = ("breed", "species", "diagnosis", "dx")  # labels, where several columns could be
# These are the labels only in a table that has nothing else.
_BOOKKEEPING = (
    *("id", "annotationid", "createdat", "updatedat", "leadtime", "width", "height", "fold", "kfold"),
    *("remark", "remarks", "note", "notes", "comment", "comments"),
)

_SURE_SPLIT_HEADINGS = ("split", "partition")  # the others may mean something else
_FLAG_PREFIX = re.compile(r"^(is|in(?!valid$)|for|usefor)")  # of a column of yes and no, such as fastai's is_valid
_FLAGS = {
    **dict.fromkeys(("true", "yes", "y", "t", "x", "1", "+1"), True),
    **dict.fromkeys(("false", "no", "n", "f", "", "0", "-1"), False),
}
_MISSING = re.compile(r"(?i)nan|n/?a|<na>|null|none|#.+")  # as pandas, R, databases and failed formulas write it
_ZERO_DECIMALS = re.compile(r"(?<=\d)([.,]0*)?(e\+?0+)?$")  # 1.0, 1,00 and NumPy's 1.000e+00
_SplitOf = Callable[[CsvRow], str | None]


class Columns(NamedTuple):
    labels: int | None  # the column of names, if there are no `flags`
    flags: dict[str, int]  # label -> its column of yes and no
    split_of: _SplitOf  # None where the cell names no split
    group: int | None
    unused: Sequence[str] = ()  # the headings beside `flags` that could have been the labels
    writes_noes: bool = False  # under `flags`, so that a row of blanks has not been labelled


@functools.lru_cache
def flag(cell: str) -> bool | None:
    """Yes, no, or neither."""
    return _FLAGS.get(_ZERO_DECIMALS.sub("", cell.lower()))


def find_columns(file: Path, heading: CsvRow, body: list[CsvRow], paths: int, multi_label: bool | None) -> Columns:
    filled = {column for row in body for column, cell in enumerate(row.cells) if cell} - {paths}
    headings = {key: column for column in sorted(filled) if (key := heading_key(heading.cell(column)))}
    labels = next((headings[name] for name in LABEL_HEADINGS if name in headings), None)
    if labels is None and heading_key(heading.cell(paths)) != "label" and "label" in map(heading_key, heading.cells):
        raise UnlabelledError(f"the column 'label' in {file} is empty; fill it in, or remove it")
    routine = {
        column for key, column in headings.items() if key in (*_BOOKKEEPING, *ANNOTATOR_HEADINGS, *GROUP_HEADINGS)
    }
    flags = [column for column in sorted(filled - routine) if heading.cell(column) and _is_flag(body, column)]
    if labels in flags and len(flags) > 2 and _is_one_hot(body, flags):  # one of the classes is called "target"
        labels = None
    taken = _surely_labels(headings, body, flags) if labels is None else {labels}
    split_columns, split_of = _find_splits(headings, body, sorted(filled - taken))
    free = filled - split_columns - {labels}
    group = next((headings[name] for name in GROUP_HEADINGS if headings.get(name) in free), None)
    if labels is not None:
        return Columns(labels, {}, split_of, group)

    others = sorted(free - routine or (free if len(free) == 1 else ()))
    flags = [column for column in flags if column in others]
    # Row numbers and remarks differ on every row; labels repeat.
    repeating = [column for column in others if len({row.cell(column) for row in body}) < len(body)]
    if len(flags) > (0 if multi_label else 1):
        unused = [heading.cell(column) or f"column {column + 1}" for column in repeating if column not in flags]
        marks = {heading.cell(column): column for column in flags}
        if unused and not multi_label and not _is_one_hot(body, flags):
            raise UnlabelledError(
                f"the labels in {file} could be under {some(unused)}, or be {some(list(marks))}; "
                "head the labels' column 'label', or add --multi-label if each 0/1 column is a label"
            )
        noes = any(row.cell(column) and not flag(row.cell(column)) for row in body for column in flags)
        return Columns(None, marks, split_of, group, unused, noes)
    candidates = repeating or others
    candidates = [headings[key] for key in _LIKELY_HEADINGS if headings.get(key) in candidates][:1] or candidates
    words = [column for column in others if 2 * sum(row.cell(column)[:1].isdecimal() for row in body) < len(body)]
    if not headings and len(words) == 1 and len(others) == 5:  # a class and its box, as in Tiny-ImageNet
        candidates = words
    if len(candidates) != 1:
        found = some([body[0].cell(column) for column in candidates]) or "nothing"
        raise UnlabelledError(
            f"{file} has {found} beside the path on line {body[0].line}; head the labels' column 'label'"
        )
    return Columns(candidates[0], {}, split_of, None if group in candidates else group)


def _is_flag(body: list[CsvRow], column: int) -> bool:
    """Missing values, and a few others, do not make it something else: they are slips, to be reported."""
    cells = [cell for row in body if (cell := row.cell(column)) and not _MISSING.fullmatch(cell)]
    return bool(cells) and sum(flag(cell) is not None for cell in cells) >= 0.9 * len(cells)


def _is_one_hot(body: list[CsvRow], columns: list[int]) -> bool:
    return all(sum(bool(flag(row.cell(column))) for column in columns) == 1 for row in body)


def _surely_labels(headings: dict[str, int], body: list[CsvRow], flags: list[int]) -> set[int]:
    """The 0/1 columns that are labels whatever they are called: valid beside invalid, or train among bus and car."""
    plain = [column for key, column in headings.items() if column in flags and not _split_flagged(key)]
    if plain and _is_one_hot(body, flags):
        return set(flags)
    train = set(flags) - set(plain)
    return train if train == {headings.get("train")} and len(plain) > 1 and not _is_one_hot(body, plain) else set()


def _split_flagged(heading: str) -> str | None:
    return split_called(_FLAG_PREFIX.sub("", heading).removesuffix("image"))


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
        and (split := _split_flagged(heading))
        and (_FLAG_PREFIX.match(heading) or all(flag(row.cell(column)) is not None for row in body))
    }
    if flags.get("val", -1) == headings.get("valid"):
        if len({flag(row.cell(flags["val"])) for row in body}) > 1:
            raise DataError(
                "the column 'valid' may mark the validation split, or the rows that are in order; "
                "head it is_valid for the split, or remove it with the rows that are not"
            )
        del flags["val"]
    unmarked = UNSPLIT if not flags else "train" if "train" not in flags else "val" if "test" in flags else "test"

    def flagged(row: CsvRow) -> str | None:
        marks = {split: flag(row.cell(column)) for split, column in flags.items()}
        marked = [split for split, mark in marks.items() if mark] or [unmarked]
        return marked[0] if len(marked) == 1 and None not in marks.values() else None

    return set(flags.values()), flagged

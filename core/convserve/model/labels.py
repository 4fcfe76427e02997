"""Label files as people save them: lines, a JSON list or map, or a table.

Export checks the count against the model's output, so a line that was wrongly kept or dropped cannot go unseen.
"""

import ast
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from convserve.errors import DataError
from convserve.text import csv_rows, heading_key, read_text

# Column headings and JSON keys, without case, spaces or punctuation. Those for names are in order of preference.
_NAME_WORDS = (
    *("displayname", "classname", "classnames", "labelname", "categoryname", "name", "names"),
    *("id2label", "idxtoclass", "label2id", "classtoidx"),
    *("label", "labels", "class", "classes", "category", "categories", "description"),
)
_NUMBER_WORDS = ("index", "idx", "id", "classid", "classindex", "labelid", "number")
_WORDNET_ID = re.compile(r"n\d{8}")
_NUMBERED = re.compile(r"(\d+|n\d{8})(?:\s*[:=)]\s*|\.?\s+)(\S.*)")
_REMARK = re.compile(r"^(# |// |```)[^\r\n]*", re.MULTILINE)


class Labels(NamedTuple):
    names: list[str]  # in the order of the model's outputs
    ids: list[str] | None = None  # such as n01443537


def read_labels(path: Path) -> Labels:
    try:
        return parse_labels(read_text(path), path.suffix.lower())
    except ValueError as error:
        raise DataError(f"cannot read the labels in {path}: {error}") from None


def parse_labels(text: str, suffix: str = "") -> Labels:
    """Raises ValueError with the cause. Whatever the file's `suffix`, text with a column of numbers is a table."""
    text = _REMARK.sub("", text).strip()
    if suffix == ".json" or re.match(r"\{|\[\s*[\[\]{\"'\d]", text):
        return _from_table(*_table_of(_literal(text)))
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    rows = [row.cells for row in csv_rows(text, fits=any)]
    if len(lines) == len(rows) == 1 and not _is_heading(rows[0]):  # cat, dog, bird
        return _from_table([], [[cell] for cell in rows[0] if cell])
    # In plain lines a comma is part of the name, as in "tench, Tinca tinca".
    keyed = sum(len(row) > 1 and any(map(_is_key, (row[0], row[-1]))) for row in rows)
    if suffix in (".csv", ".tsv") or keyed > len(rows) / 2:
        return _from_table(*_split_heading(rows))
    return _from_table([], _split_numbered(lines))


def _literal(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(text)  # as Python prints a list or a dictionary
        except (ValueError, SyntaxError, TypeError):
            raise ValueError(f"it is not valid JSON: {error}") from None


def _table_of(found: Any) -> tuple[list[str], list[list[str]]]:
    """A list or a map, as a heading and rows."""
    if isinstance(found, dict):
        inner = {heading_key(key): value for key, value in found.items() if isinstance(value, list | dict)}
        if key := next((word for word in _NAME_WORDS if word in inner), None):
            return _table_of(inner[key])
        if _maps_names_to_numbers(found):
            found = [{"index": number, "name": name} for name, number in found.items()]
        else:
            found = [{"index": key} | _record(value) for key, value in found.items()]
    if not isinstance(found, list):
        raise ValueError("it holds neither a list nor a map")
    records = [_record(entry) for entry in found]
    keys = list(dict.fromkeys(key for record in records for key in record))
    return list(map(str, keys)), [[_cell(record.get(key)) for key in keys] for record in records]


def _maps_names_to_numbers(found: dict[Any, Any]) -> bool:
    """As `class_to_idx` does. Where the names are numbers too, the side that counts from 0 is the index."""
    keys, values = list(map(_cell, found)), list(map(_cell, found.values()))
    are_integers = all(isinstance(value, int) for value in found.values())
    if _counts(keys):
        return _counts(values) and are_integers
    return _counts(values) or are_integers or (None in map(_number, keys) and None not in map(_number, values))


def _record(entry: Any) -> dict[str, Any]:
    if isinstance(entry, dict):
        return entry
    if isinstance(entry, list | tuple) and len(entry) == 2:  # ["n01440764", "tench"]
        return dict(zip(("id", "name") if _is_key(str(entry[0])) else ("name", "id"), entry, strict=True))
    return {"name": entry}


def _cell(value: Any) -> str:
    if value is None or isinstance(value, list | tuple | dict):
        return ""
    return str(value).strip()


def _split_numbered(lines: list[str]) -> list[list[str]]:
    """Take the number off "0 cat" and the id off "n01440764 tench", but leave "1 euro" and "2 euro" whole."""
    rows = [list(match.groups()) for line in lines if (match := _NUMBERED.fullmatch(line))]
    keys = [key for key, _ in rows]
    distinct = len({name for _, name in rows}) > 0.9 * len(rows)
    if len(rows) == len(lines) and distinct and (_counts(keys) or all(map(_WORDNET_ID.fullmatch, keys))):
        return rows
    return [[line] for line in lines]


def _from_table(heading: list[str], rows: list[list[str]]) -> Labels:
    if not rows:
        raise ValueError("there are none")
    width = max(map(len, rows))
    columns = [[" ".join(row[at].split()) if at < len(row) else "" for row in rows] for at in range(width)]
    headings = [heading_key(heading[at]) if at < len(heading) else "" for at in range(width)]
    numbers = [at for at, column in enumerate(columns) if None not in map(_number, column)]
    ids = [at for at, column in enumerate(columns) if all(map(_WORDNET_ID.fullmatch, column))]
    texts = [at for at, column in enumerate(columns) if at not in numbers + ids and any(column)]

    # Digits and ids are names where the heading says so, or where there is nothing else.
    candidates = texts or ids or [at for at in numbers if headings[at] not in _NUMBER_WORDS]
    unheaded = not texts and len(candidates) == 2 and not any(headings[at] in _NAME_WORDS for at in candidates)
    if unheaded and (counter := _counter(columns, candidates)) is not None:
        candidates.remove(counter)
    headed = [at for at in numbers if "name" in headings[at] and not any("name" in headings[text] for text in texts)]
    named = [at for word in _NAME_WORDS for at in candidates + headed if headings[at] == word]
    if not named and len(candidates) != 1:
        raise ValueError("it is unclear which column holds the class names; head that column 'label'")
    chosen = (named or candidates)[0]
    if "" in columns[chosen]:
        raise ValueError(f"entry {columns[chosen].index('') + 1} has no name")
    if broken := [at for at in texts if at != chosen and _mostly_numbers(columns[at]) and numbers in ([], [chosen])]:
        cell = next(cell for cell in columns[broken[0]] if _number(cell) is None)
        raise ValueError(f"{cell!r} stands in a column of class numbers")

    # A known heading goes before the row numbers that pandas adds. Under another, large numbers are some other figure.
    known = [at for at in numbers if headings[at] in _NUMBER_WORDS + _NAME_WORDS]
    others = [at for at in numbers if not headings[at] or {0, 1} & set(map(_number, columns[at]))]
    index = next((columns[at] for at in known + others if at != chosen), None)
    order = _order([_number(cell) or 0 for cell in index]) if index else range(len(rows))
    return Labels([columns[chosen][at] for at in order], [columns[ids[0]][at] for at in order] if ids else None)


def _counter(columns: list[list[str]], among: list[int]) -> int | None:
    """Which column of numbers counts the classes, where another holds their names."""
    in_order = [
        at
        for first in (0, 1)
        for at in among
        if list(map(_number, columns[at])) == [*range(first, first + len(columns[at]))]
    ]
    from_0 = [at for at in among if _counts(columns[at])]
    return from_0[0] if len({tuple(columns[at]) for at in from_0}) == 1 else next(iter(in_order), None)


def _split_heading(rows: list[list[str]]) -> tuple[list[str], list[list[str]]]:
    """The heading row, if any, and the rows below it. Titles above it are dropped."""
    filled = [sum(map(bool, row)) for row in rows]
    start = next((at for at, count in enumerate(filled) if count > 1), 0)
    if start < len(rows) - 1 and all(count > 1 for count in filled[start:]):
        rows = rows[start:]
    if not rows:
        return [], []
    first, *rest = rows
    above_numbers = len(first) > 1 and any(
        not re.search(r"\d", top) and all(map(_is_key, below)) for top, *below in zip(*rows, strict=False)
    )
    return (first, rest) if _is_heading(first) or above_numbers else ([], rows)


def _is_heading(row: list[str]) -> bool:
    return any(heading_key(cell) in _NAME_WORDS + _NUMBER_WORDS for cell in row) and not any(map(_is_key, row))


def _order(numbers: list[int]) -> list[int]:
    """The rows in the order of the model's outputs."""
    if numbers == list(range(1, len(numbers) + 1)):
        return list(range(len(numbers)))
    if sorted(numbers) == list(range(1, len(numbers) + 1)):
        raise ValueError(
            "its classes are numbered from 1 and listed out of order, so the numbers may be folder names, which "
            "sort as 1, 10, 2; number the classes from 0, in the order of the model's outputs"
        )
    if missing := sorted(set(range(len(numbers))) - set(numbers)):
        raise ValueError(f"no class has the number {missing[0]}; {len(numbers)} classes need 0 to {len(numbers) - 1}")
    return sorted(range(len(numbers)), key=numbers.__getitem__)


def _number(cell: str) -> int | None:
    match = re.fullmatch(r"(\d{1,9})(?:\.0*)?", cell)
    return int(match[1]) if match else None


def _counts(cells: list[str]) -> bool:
    """Whether they are the numbers from 0 up, in any order."""
    return set(map(_number, cells)) == set(range(len(cells)))


def _mostly_numbers(column: list[str]) -> bool:
    return sum(_number(cell) is not None for cell in column) >= len(column) / 2


def _is_key(cell: str) -> bool:
    return _number(cell) is not None or bool(_WORDNET_ID.fullmatch(cell))

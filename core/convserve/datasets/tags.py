"""Whether the cells of a column are class names, such as "sea lion", or lists of tags, such as "cat animal outdoor"."""

import ast
import contextlib
import json
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from convserve.datasets.samples import loosely
from convserve.errors import DataError

_TAG_HEADINGS = ("tags", "taglist", "keywords", "genres", "attributes", "attributeids")
_PLURAL_HEADINGS = (*_TAG_HEADINGS, "tag", "labels", "classes", "categories", "choices")
_LIST_SEPARATORS = ("|", ";", ",", "\n")
_WORD_SEPARATORS = ("+", "/", " ")  # as usual inside a name as between names


def split_cells(
    file: Path, heading: str, cells: set[str], classes: Collection[str], multi_label: bool | None, row_for_each: bool
) -> dict[str, list[str]]:
    """The labels in each cell. With `row_for_each`, images have a row for each tag, so a cell is less likely a list."""
    lists = {cell: tags for cell in cells if (tags := _written_list(cell)) is not None}
    known = set(map(loosely, classes))
    plain = {cell for cell in cells - lists.keys() if cell}
    whole = {cell for cell in plain if loosely(cell) in known}
    cuts = {
        each: sum(len(_cut(cell, each)) > 1 for cell in plain - whole) for each in _LIST_SEPARATORS + _WORD_SEPARATORS
    }
    if cuts["\n"] < min(2, cuts[" "]):
        cuts["\n"] = 0  # a stray line break is one more space
    # One cell with a comma may be a slip, in a column whose tags have spaces between them.
    by_words = max(map(cuts.__getitem__, _LIST_SEPARATORS)) < 2 and not (lists or row_for_each or " " in "".join(whole))
    separators = [each for each, count in cuts.items() if count and (by_words or each in _LIST_SEPARATORS)]
    readings = {each: {cell: [cell] if cell in whole else _cut(cell, each) for cell in plain} for each in separators}
    chosen = {cell: [cell] for cell in plain}
    if readings and multi_label is not False:
        # The true separator leaves the fewest names.
        separator = min(readings, key=lambda each: len(set().union(*readings[each].values())))
        verdict = _are_tags(list(readings[separator].values()), separator, heading)
        if multi_label:  # which may have been asked for only because some images have no label
            verdict = verdict is not False or separator in _LIST_SEPARATORS or "" not in cells or bool(known)
        if verdict is None:
            example = max(sorted(plain), key=lambda cell: len(readings[separator][cell]))
            raise DataError(
                f"{example!r} in {file} could be one class or {len(readings[separator][example])} tags; "
                "add --multi-label for tags, or --single-label for one class"
            )
        chosen = readings[separator] if verdict else chosen
    return {"": [], **lists, **chosen}


def _cut(cell: str, separator: str) -> list[str]:
    return [tag for part in cell.split(None if separator == " " else separator) if (tag := part.strip())] or [cell]


def _written_list(cell: str) -> list[str] | None:
    """A list as pandas and JSON write it, or Label Studio's {"choices": [...]}."""
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()"):
        return None
    if cell[0] == "[" and "," not in cell:  # NumPy writes no commas
        cell = cell.replace("' '", "', '") if "'" in cell or '"' in cell else f"[{', '.join(cell[1:-1].split())}]"
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            found = parse(cell)
            found = found.get("choices") if isinstance(found, dict) else found
            if isinstance(found, list | tuple | set) and all(isinstance(tag, str | int) for tag in found):
                return [str(tag).strip() for tag in found]
    return None


def _are_tags(cells: list[list[str]], separator: str, heading: str) -> bool | None:
    """None where it could be either. Tags come back in many combinations, while most words of names are used once."""
    lists = {tuple(map(loosely, tags)) for tags in cells}
    uses = Counter(tag for tags in lists for tag in set(tags))
    recurring = sum(count > 1 for count in uses.values()) / len(uses)
    also_alone = any(uses[tags[0]] > 1 for tags in lists if len(tags) == 1)
    plural = heading in _PLURAL_HEADINGS
    if separator in _LIST_SEPARATORS:
        expected = separator != "," or plural  # names have commas too: "tench, Tinca tinca"
        several = sum(len(tags) > 1 for tags in lists) > 1 or plural
        if heading in _TAG_HEADINGS or (several and recurring >= 1 / 5 and (expected or also_alone)):
            return True
        return None if expected or recurring > (1 / 5 if also_alone else 2 / 3) else False
    long = recurring > 0 and uses.total() > 2.5 * len(lists)
    if heading in _TAG_HEADINGS:
        return True if recurring >= 1 / 3 or long else None
    if plural and (recurring >= 1 / 2 or long):
        return True if also_alone and len(lists) > len(uses) else None
    if {len(tags) for tags in lists} == {2} and not {tags[0] for tags in lists} & {tags[1] for tags in lists}:
        return False  # "fresh apple", "rotten apple", "fresh pear" and so on
    return None if recurring > 2 / 3 or len(lists) > len(uses) else False

"""An answer as one line of CSV or JSON, and back. A line never holds a line break, so a torn one is easy to find."""

import csv
import functools
import json
import types
from collections.abc import Mapping, Sequence

import orjson

from convserve.runtime.answer import Answer
from convserve.terminal import FORMULA_STARTS, inert, printable

Stamp = Mapping[str, str]  # the same in every row: the model, and the options that change its answers


class JsonLines:
    heading = b""

    def __init__(self, stamp: Stamp) -> None:
        self.stamp = stamp

    def line(self, answer: Answer) -> bytes:
        path = orjson.Fragment(json.dumps(answer.path))  # orjson refuses what is not UTF-8
        fields = {**answer.fields(), "path": path, **self.stamp}
        return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)

    def parse(self, line: str) -> dict[str, str]:
        """Raises ValueError if it is no row."""
        if not isinstance(row := json.loads(line), dict) or "path" not in row:
            raise ValueError("it has no path")
        return row | {"path": printable(row["path"])}


class CsvLines:
    def __init__(self, stamp: Stamp, columns: Sequence[str]) -> None:
        self.stamp, self._columns = stamp, [*columns, *stamp]
        self._text = csv.writer(types.SimpleNamespace(write=str), lineterminator="\n").writerow  # gives the line back
        self.heading = self._text(self._columns).encode()

    def line(self, answer: Answer) -> bytes:
        row = {**answer.to_row(), **self.stamp}
        if answer.labels is not None:
            row["labels"] = ";".join(answer.labels)
        path = printable(row.pop("path"))
        cells = [_cell(cell) if isinstance(cell := row.get(name), str) else cell for name in self._columns[1:]]
        # Unlike an apostrophe, this keeps a spreadsheet from running the name and leaves it a path.
        line: str = self._text([f"./{path}" if path.lstrip().startswith(FORMULA_STARTS) else path, *cells])
        return line.encode()

    def parse(self, line: str) -> dict[str, str]:
        """Raises ValueError if it is no row."""
        try:
            cells = next(csv.reader([line]))
        except csv.Error as error:
            raise ValueError(error) from None
        if len(cells) != len(self._columns):
            raise ValueError(f"it has {len(cells)} cells under {len(self._columns)} headings")
        return dict(zip(self._columns, cells, strict=True))


_cell = functools.lru_cache(4096)(inert)  # labels recur

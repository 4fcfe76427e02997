"""Text files and tables that users supply."""

import csv
import io
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from convserve.errors import DataError


class CsvRow(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_text(path: Path) -> str:
    """UTF-8, or the Unicode encoding that a byte order mark names. Older code pages cannot be told apart."""
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f'line {line} of {path} is not UTF-8; save it as UTF-8 ("CSV UTF-8" in Excel)') from None


def csv_rows(text: str, fits: Callable[[list[str]], bool]) -> list[CsvRow]:
    """The rows that are not blank, cut at the separator that gives the most rows of several cells that `fits`.

    Raises ValueError with the cause.
    """
    readings = []
    for separator in "\t;,|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            rows = [CsvRow(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise ValueError(f"at line {reader.line_num}, {error}; look for an open quote") from None
        readings.append([row for row in rows if any(row.cells)])
    return max(readings, key=lambda rows: sum(len(row.cells) > 1 and fits(row.cells) for row in rows))


def heading_key(heading: object) -> str:
    """Without case, spaces and punctuation."""
    return "".join(filter(str.isalnum, str(heading).lower()))

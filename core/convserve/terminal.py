"""What commands show on a terminal. Results go to stdout; progress and notes go to stderr."""

import csv
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO, TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table

T = TypeVar("T")

FORMULA_STARTS = ("=", "+", "-", "@")
_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(0x20), *range(0x7F, 0xA0), *range(0xD800, 0xE000))}


def console(stderr: bool = False) -> Console:
    """A console that never takes users' text for markup, and does not wrap lines that go into a pipe."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def printable(text: object) -> str:
    """A label or a file name with its control characters and undecodable bytes spelled out."""
    spelled = str(text)
    return spelled if spelled.isprintable() else spelled.translate(_ESCAPES)


def note(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    """The first column names each row, and the others hold figures."""
    name, *figures = headings
    columns = Column(name, overflow="fold"), *(Column(each, justify="right", overflow="fold") for each in figures)
    table = Table(*columns, title=title, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(printable, row))
    console().print(table)


def write_csv(header: Sequence[str], rows: Iterable[Sequence[object]], file: TextIO | None = None) -> None:
    """CSV, on stdout by default. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    writer = csv.writer(file or sys.stdout, lineterminator="\n")
    writer.writerow(header)
    for row in rows:
        writer.writerow(inert(cell) if isinstance(cell, str) else cell for cell in row)


def inert(text: str) -> str:
    """A cell of CSV that is one line, and that no spreadsheet runs."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


def progress(items: Iterable[T], total: int, description: str) -> Iterator[T]:
    """Yield `items` under a progress bar, which shows only on a terminal and leaves nothing behind."""
    if sys.stderr.isatty():
        items = track(items, description, total, console=console(stderr=True), transient=True)
    return iter(items)

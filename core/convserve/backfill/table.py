"""The file of `predict --out`. It is its own journal: an image is done if, and only if, a whole line names it."""

import codecs
import contextlib
import hashlib
import io
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from convserve.backfill.formats import CsvLines, JsonLines, Stamp
from convserve.datasets.file_lists import FileList
from convserve.errors import DataError
from convserve.files import full_disk
from convserve.runtime.answer import Answer

FLUSH_S = 0.2  # about as much finished work as a kill can cost
_STAMPED = ("model", "top_k", "min_confidence")
_SAVE = 'save it as "CSV UTF-8" with one comma between columns'
_AFRESH = "choose another --out, or remove the file to start again"


class _ResavedError(DataError):
    """Another program saved the table, which may hold a person's edits or an unfinished run."""


def run_stamp(model: Path, top_k: int, min_confidence: float | None) -> Stamp:
    with model.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    values = (f"sha256:{digest}", top_k, min_confidence)
    return {name: str(value) for name, value in zip(_STAMPED, values, strict=True) if value is not None}


class Table:
    def __init__(self, path: Path, file: io.BufferedRandom, lines: CsvLines | JsonLines) -> None:
        self._path, self._file, self._lines = path, file, lines
        self._flush_at = 0.0
        self.earlier_failures = 0

    def resume(self, files: FileList) -> None:
        """Cross off the images that have a row, and drop what a kill left of the last line."""
        rows, end = self._cross_off(files)
        if rows and len(files) == files.total:
            raise DataError(
                f"none of the {rows:,} rows of {self._path} is about these images; "
                f"give the same paths from the same folder as before, {_AFRESH}"
            )
        self._cut(end)

    def restart(self, files: FileList) -> None:
        """Empty the table, unless that would throw away an unfinished run."""
        try:
            self._cross_off(files)
        except _ResavedError:
            raise
        except DataError:  # it is that of another model
            pass
        if 0 < len(files) < files.total:
            raise DataError(
                f"{self._path} has rows for {files.total - len(files):,} of these {files.total:,} images; "
                f"add --resume to do the rest, {_AFRESH}"
            )
        files.restore()
        self.earlier_failures = 0
        self._cut(0)

    def append(self, answer: Answer) -> None:
        self._file.write(self._lines.line(answer))
        if (now := time.monotonic()) >= self._flush_at:
            self._file.flush()
            self._flush_at = now + FLUSH_S

    def _cross_off(self, files: FileList) -> tuple[int, int]:
        """The number of whole rows, and where they end."""
        rows = end = 0
        self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if b"\r" in line.rstrip():  # the whole file would pass for one torn line
                raise _ResavedError(f"{self._path} has the line ends of old Macs; {_SAVE}, {_AFRESH}")
            if not line.endswith(b"\n") or b"\0" in line:  # a power cut can leave blocks of zeros
                break
            end += len(line)
            line = line.removeprefix(codecs.BOM_UTF8)
            if number == 1 and self._lines.heading:
                self._check_heading(line.strip().replace(b'"', b""))
            elif line.strip(b'," \t\r\n'):  # a spreadsheet leaves the commas of a row that was cleared
                row = self._parse(line, number)
                rows += 1
                self.earlier_failures += files.cross_off(row["path"]) and bool(row.get("error"))
        return rows, end

    def _check_heading(self, found: bytes) -> None:
        if found.startswith(b"path"):  # and not JSON
            if not found.startswith(b"path,label,"):
                raise _ResavedError(f"{self._path} was saved with other separators; {_SAVE}, {_AFRESH}")
            if (last := found.rpartition(b",")[2].decode(errors="replace")) not in _STAMPED:
                raise _ResavedError(f"the column {last!r} was added to {self._path}; remove it, {_AFRESH}")
        if found != self._lines.heading.strip():
            raise DataError(f"{self._path} has other columns; give the model and options of before, {_AFRESH}")

    def _parse(self, line: bytes, number: int) -> dict[str, str]:
        try:
            row = self._lines.parse(line.decode())
        except ValueError as error:
            raise DataError(f"line {number} of {self._path} is no row ({error}); delete that line, {_AFRESH}") from None
        for name in _STAMPED:
            if (then := row.get(name)) != (now := self._lines.stamp.get(name)):
                raise DataError(
                    f"{self._path} was written with {name} {then}, and this run has {now}, so its rows would not "
                    f"match; give the model and options of before, {_AFRESH}"
                )
        return row

    def _cut(self, end: int) -> None:
        self._file.seek(end)
        self._file.truncate()
        if not end:
            self._file.write(self._lines.heading)
            self._file.flush()


@contextlib.contextmanager
def open_table(path: Path, lines: CsvLines | JsonLines) -> Iterator[Table]:
    """For this process alone, as two runs would give each image two rows."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("a+b") as file:
            _lock(file, path)
            yield Table(path, file, lines)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise full_disk(error, path) or error from None


def _lock(file: io.BufferedRandom, path: Path) -> None:
    """The system lets go of it however the process ends."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DataError(f"another run is writing {path}; wait for it, or choose another --out") from None

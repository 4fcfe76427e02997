"""The images that files, folders, archives and lists of them name, in memory that does not grow with their number."""

import codecs
import io
import itertools
import os
import re
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from convserve.datasets.archives import is_archive, unpacked
from convserve.datasets.folders import image_names
from convserve.datasets.samples import IMAGE_SUFFIXES
from convserve.errors import DataError
from convserve.terminal import printable

NamedFile = tuple[str, str]  # what to call an image, and where to read it; they differ for a member of an archive

_SURELY_IMAGES = tuple(IMAGE_SUFFIXES - {""})
_CHUNK_CHARACTERS = 1 << 16
_CHUNK_ROWS = 4096  # SQLite gives up the GIL for each row, which is slow while other threads want it


def holds_images(path: str) -> bool:
    """Whether it is a folder or an archive."""
    return os.path.isdir(path) or (not path.lower().endswith(_SURELY_IMAGES) and is_archive(Path(path)))  # noqa: PTH112


def files_of(path: str) -> Iterator[NamedFile]:
    """The images at any depth of a folder or an archive, in name order. Any other path is taken for an image."""
    if not holds_images(path):
        yield path, path
        return
    given = Path(path)
    folder = given if given.is_dir() else unpacked(given)
    shown, real = (str(each / "_")[:-1] for each in (given, folder))  # each with its separator, or none for "."
    for name in image_names(folder):
        yield shown + name, real + name


def read_paths(stream: io.BufferedReader) -> Iterator[str]:
    """One on each line, or with a NUL after each as `find -print0` writes them."""
    head = stream.peek()[:4096]
    encoding, errors = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()  # as for arguments
    if head.startswith(codecs.BOM_UTF8):
        stream.read(len(codecs.BOM_UTF8))
    elif head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell saves text
        encoding, errors = "utf-16", "replace"
    elif re.search(rb"[\x01-\x08]", head[:256]):
        raise DataError("stdin holds an image or other binary data; give it a list of paths, one on each line")
    text = io.TextIOWrapper(stream, encoding, errors, newline="")
    rest = text.read(_CHUNK_CHARACTERS)
    separator = re.compile("\0" if "\0" in rest else "[\r\n\0]")
    for chunk in itertools.chain(iter(lambda: text.read(_CHUNK_CHARACTERS), ""), "\0"):
        *lines, rest = separator.split(rest + chunk)
        yield from filter(None, map(_as_meant, lines))
    text.detach()


def _as_meant(line: str) -> str:
    """Spaces and quotes around a path, and Windows' separators, belong to it only if such a file exists."""
    tidy = line.strip().removeprefix('"').removesuffix('"').replace("\\", os.sep)
    return line if tidy == line or os.path.lexists(line) else tidy


class FileList:
    """Images in the order given. Its length, and iteration, are of those that have not been crossed off."""

    def __init__(self, database: sqlite3.Connection, paths: Iterable[str], unique: bool) -> None:
        """With `unique`, a path that comes again, relative or absolute, is dropped."""
        self._database, self._here = database, os.getcwd()  # noqa: PTH109
        self.longest_name = self._offered = 0
        # `key` is as a table spells the path. `odd` tells apart the rare names that it spells alike.
        database.execute("CREATE TABLE files (key TEXT, odd BLOB, name BLOB, file BLOB, done INTEGER DEFAULT 0)")
        if unique:
            database.execute("CREATE UNIQUE INDEX keys ON files (key, odd)")
        rows = (self._row(*file) for path in paths for file in files_of(path))
        added = database.executemany("INSERT OR IGNORE INTO files (key, odd, name, file) VALUES (?, ?, ?, ?)", rows)
        self.total = self._left = added.rowcount
        self.repeats = self._offered - self.total

    def __len__(self) -> int:
        return self._left

    def __iter__(self) -> Iterator[str]:
        """Where to read each."""
        return self._column("coalesce(file, name)")

    def names(self) -> Iterator[str]:
        return self._column("name")

    def cross_off(self, name: str) -> bool:
        """`name` is as `printable` spells it. False if no image of that name is left."""
        first = "SELECT min(rowid) FROM files WHERE key = ? AND NOT done"
        found = self._database.execute(f"UPDATE files SET done = 1 WHERE rowid = ({first})", [self._key(name)]).rowcount
        self._left -= found
        return bool(found)

    def restore(self) -> None:
        """Undo every `cross_off`."""
        self._database.execute("UPDATE files SET done = 0 WHERE done")
        self._left = self.total

    def _row(self, name: str, file: str) -> tuple[str, bytes, bytes, bytes | None]:
        shown, stored = printable(name), os.fsencode(name)
        self.longest_name = max(self.longest_name, len(shown))
        self._offered += 1
        return self._key(shown), b"" if shown == name else stored, stored, None if file == name else os.fsencode(file)

    def _key(self, name: str) -> str:
        return printable(os.path.normpath(os.path.join(self._here, name)))  # noqa: PTH118  # pathlib is too slow

    def _column(self, column: str) -> Iterator[str]:
        cursor = self._database.execute(f"SELECT {column} FROM files WHERE NOT done ORDER BY rowid")
        while rows := cursor.fetchmany(_CHUNK_ROWS):
            yield from [os.fsdecode(value) for (value,) in rows]

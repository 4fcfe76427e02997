"""Room on disk for lists that may be too long for memory, such as the names of a million files."""

import contextlib
import sqlite3
from collections.abc import Iterator

from convserve.errors import DataError


@contextlib.contextmanager
def scratch_database() -> Iterator[sqlite3.Connection]:
    """SQLite keeps it in a cache of 2 MB. What outgrows that goes to a file with no name, which no kill can leave."""
    try:
        with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise DataError(f"cannot hold the list of files ({error}); set TMPDIR to a folder with free space") from None

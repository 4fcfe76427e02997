"""Writing the capture folder, within its limit. convserve.datasets.captures has the layout, and reads it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import filelock
import orjson

from convserve.datasets.captures import FULL_NAME, GUESSED, LOG, REVIEWED, digest_in, file_name, is_guess, shortened

MOST_GUESSES = 10_000  # however small they are; each process keeps their digests, and making room lists them all
LOW_WATER = 0.9  # of the limits, once room has been made
BLOCK_BYTES = 4096  # the least that a file or a folder takes on disk
FOLDER_BYTES = 4 * BLOCK_BYTES  # for a class: its folders under `guessed` and `reviewed`, and a FULL_NAME in each

Line = dict[str, Any]


class CaptureFolder:
    """The oldest guesses make room for new ones. What a person has moved is never deleted, and does not count.

    Any number of processes may share the folder. They take turns, and learn from the log what the others have kept.
    """

    def __init__(self, root: Path, limit_bytes: float) -> None:
        self._root, self._limit_bytes = root, limit_bytes
        self._log: IO[bytes] | None = None  # held open, so that no later log can have its inode
        self.close()

    def close(self) -> None:
        """Forget what is known of the folder. The next turn reads it again."""
        log, self._log = self._log, None
        self._digests: set[str | None] = set()
        self._classes: set[str] = set()
        self._guesses, self._bytes = 0, 0
        if log:
            log.close()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """For calls of `keep`. Raises OSError."""
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self._root / ".lock", mode=0o600):
            try:
                self._catch_up()
            except (OSError, ValueError, LookupError, TypeError):  # the log is missing, or was cut short or edited
                self._tidy(0)
            yield

    def keep(self, content: bytes, suffix: str, model: str, guess: str, facts: Line) -> bool:
        """False if the folder has the image already. `model` and `guess` are spelled names. Raises OSError."""
        name = file_name(content, shortened(guess), suffix)
        if digest_in(name) in self._digests:
            return False
        file = Path(shortened(model), GUESSED, shortened(guess), name)
        line = {"file": file.as_posix(), "bytes": len(content), **facts}
        if (needed := _cost(line) + FOLDER_BYTES) > self._limit_bytes:
            raise OSError(f"an image takes {needed / 1e6:.3g} MB, which is more than --capture-mb")
        if self._bytes + needed > self._limit_bytes or self._guesses >= MOST_GUESSES:
            self._tidy(needed)
        for place in GUESSED, REVIEWED:  # the second for a person to move images into
            folder = self._root
            for part in shortened(model), place, shortened(guess):
                (folder := folder / part).mkdir(0o700, exist_ok=True)
            if folder.name != guess and not (folder / FULL_NAME).exists():
                self._write(folder / FULL_NAME, guess.encode())
        # The line comes first, so that a kill cannot leave an image that nobody counts.
        with _private(self._root / LOG, "ab") as log:
            end = log.tell()
            try:
                _write_all(log, _text(line))
                self._write(self._root / file, content)
            except OSError:
                log.truncate(end)
                raise
        self._catch_up()
        return True

    def _catch_up(self) -> None:
        status = (self._root / LOG).stat()
        log = self._log
        if not (log and os.path.samestat(status, os.fstat(log.fileno())) and log.tell() <= status.st_size):
            self.close()
            log = self._log = (self._root / LOG).open("rb")
        for text in log:
            if not text.endswith(b"\n"):
                raise ValueError("the last line is not whole")
            line = orjson.loads(text)
            file = Path(line["file"])
            self._digests.add(digest_in(file.name))
            if _is_ours(file):
                self._guesses += 1
                self._bytes += _cost(line) + FOLDER_BYTES * (str(file.parent) not in self._classes)
                self._classes.add(str(file.parent))

    def _tidy(self, needed: int) -> None:
        """Write the log anew from the files that are there, less the oldest guesses if `needed` bytes would not fit."""
        self.close()
        most_bytes, most_guesses = self._limit_bytes * LOW_WATER, MOST_GUESSES * LOW_WATER
        kept, classes, guesses = list[Line](), set[Path](), 0
        for line in reversed(self._lines()):
            if _is_ours(file := Path(line["file"])):
                guesses += 1
                needed += _cost(line) + FOLDER_BYTES * (file.parent not in classes)
                if needed > most_bytes or guesses > most_guesses:
                    (self._root / file).unlink(missing_ok=True)
                    continue
                classes.add(file.parent)
            kept.append(line)
        for folder in list(self._root.glob(f"*/{GUESSED}/*/")):
            if _remove_if_empty(folder):
                _remove_if_empty(folder.parent.with_name(REVIEWED) / folder.name)
        text = bytearray()  # not a join, as each of orjson's results holds a buffer of several kB
        while kept:
            text += _text(kept.pop())
        self._write(self._root / LOG, bytes(text))
        self._catch_up()

    def _lines(self) -> list[Line]:
        """One for each capture that is in the folder, with its present place. Oldest first."""
        logged: dict[str | None, Line] = {}
        with contextlib.suppress(FileNotFoundError), (self._root / LOG).open("rb") as log:
            for text in log:
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    line = orjson.loads(text)
                    logged[digest_in(Path(line["file"]).name)] = line
        order = {digest: place for place, digest in enumerate(logged)}
        found = []
        for folder, _, names in os.walk(self._root):
            place = Path(folder).relative_to(self._root)
            for name in filter(digest_in, names):
                with contextlib.suppress(FileNotFoundError):  # a person is moving it
                    status, digest = Path(folder, name).stat(), digest_in(name)
                    file = (place / name).as_posix().encode(errors="replace").decode()
                    line = logged.get(digest, {}) | {"file": file, "bytes": status.st_size}
                    logged[digest] = line  # which frees the old one
                    found.append(((order.get(digest, -1), status.st_mtime), line))
        return [line for _, line in sorted(found, key=lambda each: each[0])]

    def _write(self, path: Path, content: bytes) -> None:
        """Whole or not at all. There is one draft for all, so that kills cannot pile them up."""
        draft = self._root / ".draft"
        try:
            with _private(draft, "wb") as file:
                _write_all(file, content)
            draft.replace(path)
        except OSError:
            draft.unlink(missing_ok=True)
            raise


def _is_ours(file: Path) -> bool:
    """Whether it is still where a server put it."""
    return len(file.parts) == 4 and file.parts[1] == GUESSED and is_guess(file)


def _text(line: Line) -> bytes:
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def _cost(line: Line) -> int:
    """What an image and its line take on disk. The line counts twice, as the log is copied when it is rewritten."""
    return -(-int(line["bytes"]) // BLOCK_BYTES) * BLOCK_BYTES + 2 * len(_text(line))


def _private(path: Path, mode: str) -> IO[bytes]:
    return open(path, mode, buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))


def _write_all(file: IO[bytes], content: bytes) -> None:
    """On a disk that is nearly full, a write takes what fits, and only the next one fails."""
    left = memoryview(content)
    while left:
        left = left[file.write(left) :]


def _remove_if_empty(folder: Path) -> bool:
    with contextlib.suppress(OSError):  # it is not there, or a person has just moved an image into it
        if all(entry.name == FULL_NAME for entry in folder.iterdir()):
            (folder / FULL_NAME).unlink(missing_ok=True)
            folder.rmdir()
            return True
    return False

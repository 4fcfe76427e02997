"""Which model files a folder holds: `name.onnx`, `name/model.onnx` and `name/VERSION/model.onnx`.

`name/live` may hold the version that is to answer. In the folder of a training run, `fp32.onnx` is passed over: it is
the source of `model.onnx`, and would answer in its place as the first by name.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from convserve.errors import DataError
from convserve.files import Stamp, stamp_of
from convserve.model.paths import RUN_FLOAT_MODEL, is_run
from convserve.terminal import printable
from convserve.text import read_text

FIRST_VERSION = "1"
LIVE_FILE = "live"
_LONGEST_PIN = 1000  # bytes
_VERSION = re.compile(r"[vV]?([0-9]{1,20}(?:[._-][0-9]{1,20})*)")

Rank = tuple[int, ...]


class ModelFile(NamedTuple):
    """Two are equal only if they are the same contents at the same place."""

    name: str
    version: str
    path: Path
    stamp: Stamp | None

    @classmethod
    def at(cls, path: Path, name: str, version: str = FIRST_VERSION) -> "ModelFile":
        return cls(printable(name), printable(version), path, stamp_of(path))

    @property
    def size(self) -> int:
        return self.stamp[1] if self.stamp else 0


class Pin(NamedTuple):
    """A model's `live` file. Two are equal only if it has not been written in between."""

    version: str  # as written, which may be anything
    path: Path
    stamp: Stamp | None


def rank_of(version: str) -> Rank | None:
    """For ordering: 10 comes after 9, and 1.0 is 1. None if it is not a version."""
    if not (match := _VERSION.fullmatch(version)):
        return None
    numbers = [int(part) for part in re.split(r"[._-]", match[1])]
    while len(numbers) > 1 and not numbers[-1]:
        numbers.pop()
    return tuple(numbers)


def model_files(folder: Path) -> list[ModelFile]:
    """In name order. Links are followed. Raises OSError if a folder cannot be listed."""
    found = []
    for entry in _visible(folder):
        if entry.is_dir():
            found.append(ModelFile.at(entry / "model.onnx", entry.name))
            found += [ModelFile.at(child / "model.onnx", entry.name, child.name) for child in _visible(entry)]
        elif entry.suffix.lower() == ".onnx" and not (entry.name == RUN_FLOAT_MODEL and is_run(folder)):
            found.append(ModelFile.at(entry, entry.stem))
    return [file for file in found if file.stamp]


def read_pins(folder: Path) -> dict[str, Pin]:
    """By the model's name. Raises OSError if one cannot be read."""
    found = {}
    for entry in filter(Path.is_dir, _visible(folder)):
        if (path := entry / LIVE_FILE) in _visible(entry):  # by the listing, as a failure to stat it is no removal
            stamp, text = stamp_of(path), ""
            with contextlib.suppress(DataError):
                text = read_text(path) if stamp and stamp[1] <= _LONGEST_PIN and path.is_file() else ""
            found[printable(entry.name)] = Pin(text.strip(), path, stamp)
    return found


def _visible(folder: Path) -> Iterator[Path]:
    """Hidden names include Kubernetes' `..data` and rsync's drafts. A volume's `lost+found` is not readable."""
    return (entry for entry in sorted(folder.iterdir()) if entry.name[0] != "." and entry.name != "lost+found")

"""Which model files a folder holds: `name.onnx`, `name/model.onnx` and `name/VERSION/model.onnx`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from convserve.files import Stamp, stamp_of
from convserve.terminal import printable

FIRST_VERSION = "1"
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
        elif entry.suffix.lower() == ".onnx":
            found.append(ModelFile.at(entry, entry.stem))
    return [file for file in found if file.stamp]


def _visible(folder: Path) -> Iterator[Path]:
    """Hidden names include Kubernetes' `..data` and rsync's drafts. A volume's `lost+found` is not readable."""
    return (entry for entry in sorted(folder.iterdir()) if entry.name[0] != "." and entry.name != "lost+found")

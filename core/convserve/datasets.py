"""Pictures on disk: plain folders, class folders, and train/val/test splits of class folders."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from convserve.card import ModelCard
from convserve.errors import DataError

# Only used to choose files inside folders; the content decides how each is read. "" is a name with no suffix.
IMAGE_SUFFIXES = {
    *("", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".avifs"),
    *(".heic", ".heif", ".hif", ".gif", ".bmp", ".tif", ".tiff"),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Sample(NamedTuple):
    path: Path
    name: str  # of its class folder


def image_files(folder: Path) -> Iterator[Path]:
    """Picture files at any depth, in name order, without hidden files and folders. Links are followed."""
    yield from _walk(folder, above=frozenset())


def class_samples(folder: Path) -> list[Sample]:
    """The pictures in `folder/CLASS/`, in name order."""
    samples = [Sample(path, _normal(child.name)) for child in _subfolders(folder) for path in image_files(child)]
    if not samples:
        raise DataError(f"{folder} has no class folders with pictures; lay it out as {folder / 'CLASS' / 'one.jpg'}")
    return samples


def split_folders(folder: Path) -> dict[str, Path]:
    """The "train", "val" and "test" folders inside `folder`. Empty if it holds class folders itself."""
    children = _subfolders(folder)
    splits: dict[str, Path] = {}
    for child in children:
        split = _SPLITS.get(child.name.lower())
        if split and _subfolders(child):  # a folder of pictures called "train" is the class of that name
            if split in splits:
                raise DataError(f"{splits[split]} and {child} are both the {split} split; keep one")
            splits[split] = child
    return splits


def scoring_folder(folder: Path) -> Path:
    """Where the class folders to score on are: the test split, else the validation split, else all there is."""
    splits = split_folders(folder)
    return splits.get("test") or splits.get("val") or splits.get("train") or folder


def class_indices(samples: Sequence[Sample], card: ModelCard) -> list[int]:
    """Each sample's output index, found by its folder's name among the model's class ids, then its labels."""
    known: dict[str, list[int]] = {}
    for index, label in enumerate(card.labels):
        known.setdefault(_normal(label), []).append(index)
    known |= {class_id: [index] for index, class_id in enumerate(card.class_ids or ())}
    names = sorted({sample.name for sample in samples})
    if unknown := [name for name in names if name not in known]:
        raise DataError(
            f"the model has no class called {_some(unknown)}; "
            f"name each folder after one of its classes: {_some(card.class_ids or card.labels)}"
        )
    if ambiguous := [name for name in names if len(known[name]) > 1]:
        raise DataError(f"the model has several classes called {_some(ambiguous)}; name the folder by its class id")
    return [known[sample.name][0] for sample in samples]


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    for entry in _visible(folder):
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, above | {real})
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path


def _subfolders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    return [folder / entry.name for entry in _visible(folder) if entry.is_dir()]


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if entry.name[0] != "." and entry.name not in ("__MACOSX", "@eaDir")]
    return sorted(shown, key=lambda entry: entry.name)


def _normal(name: str) -> str:
    """macOS stores é as e and an accent; other systems as one character."""
    return unicodedata.normalize("NFC", name)


def _some(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")

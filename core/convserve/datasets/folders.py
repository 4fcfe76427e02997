"""Images on disk: plain folders, class folders, and train/val/test splits of class folders."""

import os
from collections.abc import Iterator
from pathlib import Path

from convserve.datasets.samples import (
    IMAGE_SUFFIXES,
    SCORING_ORDER,
    UNSPLIT,
    Sample,
    Splits,
    composed,
    some,
    split_called,
)
from convserve.errors import DataError
from convserve.terminal import note

_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def image_files(folder: Path, skipped: list[Path] | None = None) -> Iterator[Path]:
    """Image files at any depth, in name order. Links are followed. Hidden and other files go into `skipped`."""
    yield from _walk(folder, frozenset(), [] if skipped is None else skipped)


def class_samples(folder: Path, skipped: list[Path] | None = None) -> list[Sample]:
    """The images in `folder/CLASS/`, in name order. Whatever else `folder` holds goes into `skipped`."""
    skipped = [] if skipped is None else skipped
    samples: list[Sample] = []
    for child in _subfolders(folder, skipped):
        name = composed(child.name)
        found = [Sample(path, name) for path in image_files(child, skipped)]
        samples += found
        if not found:
            skipped.append(child)
    if not samples:
        raise DataError(f"{folder} has no class folders with images; lay it out as {folder / 'CLASS' / 'one.jpg'}")
    return samples


def split_folders(folder: Path) -> dict[str, Path]:
    """The "train", "val" and "test" folders inside `folder`. Empty if it holds class folders itself."""
    children = _subfolders(folder, [])
    splits: dict[str, Path] = {}
    for child in children:
        split = split_called(child.name)
        if split and _subfolders(child, []):  # a folder of images called "train" is the class of that name
            if split in splits:
                raise DataError(f"{splits[split]} and {child} are both the {split} split; keep one")
            splits[split] = child
    if len(splits) == 1:
        (only,) = splits.values()
        if others := [child.name for child in children if not split_called(child.name) and any(image_files(child))]:
            raise DataError(
                f"{only} may be a split, or a class like {some(others, 3)}. For a split, give that folder itself; "
                "for a class, move its images out of its subfolders"
            )
    return {split: _unwrapped(path) for split, path in splits.items()}


def scoring_folder(folder: Path) -> Path:
    """Where the class folders to score on are: the test split, else the validation split, else all there is."""
    splits = split_folders(folder)
    return next((splits[split] for split in SCORING_ORDER if split in splits), folder)


def read_folders(folder: Path) -> Splits:
    """Every split's samples. Says what it passes over."""
    skipped: list[Path] = []
    folder = _unwrapped(folder)
    folders = split_folders(folder)
    for child in _subfolders(folder, skipped) if folders else ():
        if _unwrapped(child) not in folders.values() and any(image_files(child)):
            note(f"Ignored {child}: it is not a train, val or test folder of class folders")
    splits = {split: class_samples(path, skipped) for split, path in (folders or {UNSPLIT: folder}).items()}
    names = sorted({sample.name for sample in splits.get(UNSPLIT, ())})
    if len(names) > 1 and all(map(split_called, names)):
        raise DataError(f"{some(names)} in {folder} have no class folders; sort their images, or give a CSV of labels")
    if skipped:
        examples = some([path.relative_to(folder) for path in skipped], 3)
        note(f"Skipped {len(skipped):,} that are hidden, empty, no images or in no class folder: {examples}")
    return splits


def _unwrapped(folder: Path) -> Path:
    """Unpacking train.zip often leaves train/train/CLASS."""
    inner = folder / folder.name
    return inner if _subfolders(folder, []) == [inner] and _subfolders(inner, []) else folder


def _walk(folder: Path, above: frozenset[Path], skipped: list[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    for entry in _visible(folder, skipped):
        path = folder / entry.name
        if entry.is_dir():
            yield from _walk(path, above | {real}, skipped)
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path
        else:
            skipped.append(path)


def _subfolders(folder: Path, skipped: list[Path]) -> list[Path]:
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    entries = _visible(folder, skipped)
    skipped += [folder / entry.name for entry in entries if not entry.is_dir()]
    return [folder / entry.name for entry in entries if entry.is_dir()]


def _visible(folder: Path, skipped: list[Path]) -> list[os.DirEntry[str]]:
    shown = []
    with os.scandir(folder) as entries:
        for entry in sorted(entries, key=lambda entry: entry.name):
            if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                skipped.append(folder / entry.name)
            else:
                shown.append(entry)
    return shown

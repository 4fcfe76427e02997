"""Images on disk: plain folders, class folders, and train/val/test splits of class folders."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from convserve.datasets.archives import is_archive, unpacked
from convserve.datasets.samples import (
    IMAGE_SUFFIXES,
    UNSPLIT,
    Sample,
    Splits,
    UnlabelledError,
    composed,
    loosely,
    means_no_label,
    some,
    split_called,
)
from convserve.datasets.scratch import scratch_database
from convserve.errors import DataError
from convserve.terminal import note

SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
_STORAGE = re.compile(r"(?i)(?:images?|imgs?|pics?|pictures|photos|files|data|jpe?g|png)(?:part|batch|[\W\d_])*")


def image_files(folder: Path, skipped: list[Path] | None = None, strict: bool = True) -> Iterator[Path]:
    """The image files at any depth of a folder or an archive, in name order.

    Links are followed. Hidden and other files go into `skipped`. If `strict`, a locked folder is an error.
    """
    folder = unpacked(folder) if is_archive(folder) else folder
    yield from map(folder.joinpath, image_names(folder, skipped, strict))


def image_names(folder: Path, skipped: list[Path] | None = None, strict: bool = True) -> Iterator[str]:
    """As `image_files`, but relative to the folder, and as text. Memory does not grow with their number."""
    return _walk(folder, "", frozenset(), skipped, strict)


def subfolders(folder: Path) -> list[Path]:
    return _subfolders(folder, [])


def class_folders(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The outermost folders of images that are named for neither a split nor storage, as train/ and images_01/ are."""
    if (real := folder.resolve()) not in above:
        for child in subfolders(folder):
            if _is_storage(child.name):
                yield from class_folders(child, above | {real})
            elif any(image_files(child)):
                yield child


def read_folders(folder: Path, classes: Collection[str] = (), class_depth: int | None = None) -> Splits:
    """Every split's samples. Says what it passes over.

    The folders `class_depth` levels inside a split name the classes. Without it, that is the first level that has one
    of a model's `classes`, or else the first, unless the second is as likely.
    """
    skipped: list[Path] = []
    known = set(map(loosely, classes))
    folder = folder if class_depth else _unwrapped(folder, known)
    folders = _split_folders(folder)
    for child in _subfolders(folder, skipped) if folders else ():
        if child not in folders.values() and any(image_files(child)):
            note(f"Ignored {child}: it is not a train, val or test folder of class folders")
    splits: Splits = {}
    for split, path in sorted((folders or {UNSPLIT: folder}).items(), key=lambda each: each[0] != "train"):
        path = path if class_depth else _unwrapped(path, known)
        for part, samples in _class_samples(path, known, class_depth, not folders, skipped).items():
            found = set(map(loosely, {sample.name for sample in samples}))
            if splits and split != UNSPLIT and not found & known and all(map(_is_storage, found)):
                note(f"Ignored {path}: its images have no labels")
            else:
                splits[part if split == UNSPLIT else split] = samples
                known |= found  # a later split may have only one of the classes
    names = sorted({sample.name for sample in splits.get(UNSPLIT, ())})
    if len(names) > 1 and all(map(split_called, names)):
        raise UnlabelledError(
            f"{some(names)} in {folder} have no class folders; sort their images, or give a CSV of labels"
        )
    if skipped:
        examples = some([path.relative_to(folder) for path in skipped], 3)
        note(f"Skipped {len(skipped):,} that are hidden, empty, no images or in no class folder: {examples}")
    return splits


def _class_samples(folder: Path, known: set[str], depth: int | None, may_split: bool, skipped: list[Path]) -> Splits:
    """The images in `folder/CLASS/`, in name order. With `may_split`, `folder/CLASS/train/` and so on are splits."""
    places: dict[Path, tuple[str, ...]] = {}  # the folders between `folder` and each image
    for child in _subfolders(folder, skipped):
        found = {path: path.parts[len(folder.parts) : -1] for path in image_files(child, skipped)}
        places |= found
        if not found:
            skipped.append(child)
    names = {place: tuple(map(composed, place)) for place in set(places.values())}
    depth = depth or _class_depth(folder, set(names.values()), known, may_split)
    parts = {place: split_called(place[depth]) if len(place) > depth else None for place in names}
    is_split = may_split and None not in parts.values() and len(set(parts.values())) > 1
    unsorted = {name for place in names for name in place if means_no_label(name) and loosely(name) not in known}
    splits: Splits = {}
    for path, place in places.items():
        if len(place) < depth or place[depth - 1] in unsorted:
            skipped.append(path)
        else:
            split = parts[place] if is_split else None
            splits.setdefault(split or UNSPLIT, []).append(Sample(path, names[place][depth - 1]))
    if not splits:
        example = folder.joinpath(*["ANY"] * (depth - 1), "CLASS", "one.jpg")
        raise UnlabelledError(f"{folder} has no class folders with images; lay it out as {example}")
    return splits


def _class_depth(folder: Path, places: set[tuple[str, ...]], known: set[str], may_split: bool) -> int:
    if known:
        return min((at + 1 for place in places for at, name in enumerate(place) if loosely(name) in known), default=1)
    if not all(len(place) > 1 for place in places):
        return 1
    outer, pairs = sorted({place[0] for place in places}), {place[:2] for place in places}
    inner = Counter(name for _, name in pairs)
    shared = sorted(name for name, count in inner.items() if count > max(1, len(outer) / 2))
    if len(shared) > max(1, len(inner) / 2) and not (may_split and all(map(split_called, inner))):
        raise DataError(
            f"{folder} holds {some(outer, 3)}, and these hold {some(shared, 3)} alike, so either could be the classes. "
            f"Add --class-depth 1 for the outer names or --class-depth 2 for the inner, or give {folder / outer[0]}"
        )
    return 1


def _split_folders(folder: Path) -> dict[str, Path]:
    """The "train", "val" and "test" folders inside `folder`. Empty if it holds class folders itself."""
    children = subfolders(folder)
    splits: dict[str, Path] = {}
    for child in children:
        split = split_called(child.name)
        if split and subfolders(child):  # a folder of images called "train" is the class of that name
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
    return splits


def _unwrapped(folder: Path, known: set[str]) -> Path:
    """Unpacking an archive often leaves a folder or two around the data, as in train/train/CLASS."""
    match subfolders(folder):
        case [inner] if (
            (inner.name == folder.name or not (split_called(inner.name) or loosely(inner.name) in known))
            and not folder.resolve().is_relative_to(inner.resolve())  # a link back up the tree
            and subfolders(inner)
            and not any(
                is_file and _suffix(name) in IMAGE_SUFFIXES - {""} for name, _, is_file in _visible(inner, None)
            )
        ):
            return _unwrapped(inner, known)
    return folder


def _is_storage(name: str) -> bool:
    return bool(_STORAGE.fullmatch(name) or split_called(name))


def _walk(folder: Path, prefix: str, above: frozenset[Path], skipped: list[Path] | None, strict: bool) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # a link back up the tree
        return
    if not strict and not os.access(folder, os.R_OK | os.X_OK):
        return
    for name, is_dir, is_file in _visible(folder, skipped):
        if is_dir:
            yield from _walk(folder / name, prefix + name + os.sep, above | {real}, skipped, strict)
        # Reading a FIFO would never end. A broken link is kept, to be reported as an image that cannot be read.
        elif _suffix(name) in IMAGE_SUFFIXES and (is_file or not (folder / name).exists()):
            yield prefix + name
        elif skipped is not None:
            skipped.append(folder / name)


def _suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower().rstrip(".")  # noqa: PTH122  # pathlib is too slow for a million


def _subfolders(folder: Path, skipped: list[Path]) -> list[Path]:
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    entries = list(_visible(folder, skipped))
    skipped += [folder / name for name, is_dir, _ in entries if not is_dir]
    return [folder / name for name, is_dir, _ in entries if is_dir]


def _visible(folder: Path, skipped: list[Path] | None) -> Iterator[tuple[str, bool, bool]]:
    """Each entry's name, whether it is a folder and whether it is a file, in name order. They are sorted on disk."""
    with scratch_database() as database:
        database.execute("CREATE TABLE entries (name BLOB, is_dir, is_file)")
        with os.scandir(folder) as entries:
            rows = ((os.fsencode(entry.name), entry.is_dir(), entry.is_file()) for entry in entries)
            database.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows)
        for stored, is_dir, is_file in database.execute("SELECT * FROM entries ORDER BY name"):
            if not (name := os.fsdecode(stored)).startswith(".") and name not in SYSTEM_FOLDERS:
                yield name, is_dir, is_file
            elif skipped is not None:
                skipped.append(folder / name)

"""Several sources of labelled images as one data set, such as the old data and a folder of corrected captures."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from convserve.datasets.samples import UNSPLIT, Dataset, Sample, Splits, label_names, loosely, some
from convserve.model.fingerprints import of_file
from convserve.terminal import note

_Row = tuple[str, Sample]  # with its split


def merged(datasets: Sequence[Dataset], classes: Sequence[str] = ()) -> Dataset:
    """A source without splits is for training. A file in several sources, or a copy of it, has the label of the last.

    It keeps its split and its group, unless the last gives others. A class that differs only in case or separators from
    one of `classes`, or of an earlier source, is that class.
    """
    known, multi_label = list(classes), any(dataset.multi_label for dataset in datasets)
    rows: list[_Row] = []
    for dataset in datasets:
        spelling = _spellings(label_names(each for part in dataset.splits.values() for each in part), known)
        known += sorted(set(spelling.values()) - set(known))
        later = [
            (split, each.tagged(map(spelling.__getitem__, each.labels)))
            if multi_label
            else (split, each._replace(name=spelling[each.name]))
            for split, part in dataset.splits.items()
            for each in part
        ]
        rows = _updated(rows, later, dataset.name) if rows else later
    unsplit = UNSPLIT if all(split == UNSPLIT for split, _ in rows) else "train"
    splits: Splits = {}
    for split, sample in rows:
        splits.setdefault(unsplit if split == UNSPLIT else split, []).append(sample)
    return Dataset(" + ".join(dataset.name for dataset in datasets), splits)


def _updated(earlier: list[_Row], later: list[_Row], source: str) -> list[_Row]:
    """The rows of both, where a later one takes the place of those with the same image."""
    sizes = [[_size(sample) for _, sample in rows] for rows in (earlier, later)]
    shared = set(sizes[0]) & set(sizes[1]) - {None}  # only such files can be copies, so the others are not read
    old_keys, new_keys = (
        [_identity(sample, by_content=size in shared) for (_, sample), size in zip(rows, own, strict=True)]
        for rows, own in zip((earlier, later), sizes, strict=True)
    )
    old, again = dict(zip(old_keys, earlier, strict=True)), set(new_keys)
    rows, relabelled = [row for key, row in zip(old_keys, earlier, strict=True) if key not in again], []
    for key, (split, sample) in zip(new_keys, later, strict=True):
        old_split, before = old.get(key, (split, sample))
        rows.append((old_split if split == UNSPLIT else split, sample._replace(group=sample.group or before.group)))
        if sample.name != before.name:
            relabelled.append(before.path)
    if relabelled:
        note(f"{source} gives other labels to {len(relabelled):,} images of an earlier source: {some(relabelled, 3)}")
    return rows


def _size(sample: Sample) -> int | None:
    try:
        return sample.path.stat().st_size
    except OSError:  # it is inside a larger file, or is named as unreadable when the images are decoded
        return None


def _identity(sample: Sample, by_content: bool) -> bytes | Path:
    with contextlib.suppress(OSError):
        if by_content:
            return of_file(sample.path.read_bytes())
    return sample.path.resolve()


def _spellings(names: list[str], known: list[str]) -> dict[str, str]:
    """Single letters are left alone, as A and a may well be two classes."""
    alike: dict[str, list[str]] = {}
    for label in sorted(set(known) - set(names)):
        alike.setdefault(loosely(label), []).append(label)
    new = set(names) - set(known)
    found = {name: alike.get(loosely(name), []) for name in new if len(name) > 1}
    return {name: found[name][0] if len(found.get(name, ())) == 1 else name for name in names}

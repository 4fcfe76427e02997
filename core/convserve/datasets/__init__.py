"""Labelled images: class folders, tables of labels, archives of either, or the original files of a public data set."""

from collections.abc import Collection
from pathlib import Path

from convserve.datasets import originals
from convserve.datasets.archives import is_archive, unpacked
from convserve.datasets.captures import holds_captures, read_captures, without_guesses
from convserve.datasets.downloads import fetch, public_name
from convserve.datasets.folders import image_files
from convserve.datasets.label_tables import table_samples
from convserve.datasets.layouts import read_layout
from convserve.datasets.samples import Dataset, Sample, Splits, UnlabelledError, label_names
from convserve.datasets.sources import merged
from convserve.datasets.table_rows import read_rows
from convserve.datasets.truths import class_indices, known_samples, missing_classes, truth_matrix
from convserve.errors import DataError

__all__ = [
    "Dataset",
    "Sample",
    "UnlabelledError",
    "class_indices",
    "image_files",
    "is_archive",
    "known_samples",
    "label_names",
    "merged",
    "missing_classes",
    "read_dataset",
    "truth_matrix",
]


def read_dataset(
    data: Path, classes: Collection[str] = (), class_depth: int | None = None, multi_label: bool | None = None
) -> Dataset:
    """Whatever a command's DATA argument names. A path that exists wins over a public data set of that name.

    Where folders are nested, `class_depth`, or else a model's `classes`, tells which level names the classes.
    `multi_label` settles whether an image may have several labels; None leaves that to the data.
    """
    if data.exists():
        name = data.resolve().name
    elif name := public_name(str(data)) or "":
        data = fetch(name)
    else:
        raise DataError(
            f"{data} does not exist; give a folder, a CSV file, a zip or tar archive, or cifar10 or fashion-mnist"
        )
    return Dataset(name, _read(data, classes, class_depth, multi_label))


def _read(data: Path, classes: Collection[str], class_depth: int | None, multi_label: bool | None) -> Splits:
    if splits := originals.read(data):
        return (
            {split: [each.tagged(each.labels) for each in splits[split]] for split in splits} if multi_label else splits
        )
    if is_archive(data):
        return _read(unpacked(data), classes, class_depth, multi_label)
    if data.is_dir():
        if holds_captures(data):
            return read_captures(data, multi_label)
        return without_guesses(read_layout(data, classes, class_depth, multi_label), data)
    try:
        return table_samples([read_rows(data, multi_label)], classes, multi_label)
    except UnlabelledError as error:  # on that one, callers go on to use a folder's images without labels
        raise DataError(str(error)) from None

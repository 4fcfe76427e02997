"""Labelled images: class folders, a CSV of paths and labels, or the original files of a public data set."""

from collections.abc import Collection
from pathlib import Path

from convserve.datasets import originals
from convserve.datasets.downloads import fetch, public_name
from convserve.datasets.folders import UnlabelledError, image_files, read_folders
from convserve.datasets.label_tables import read_table
from convserve.datasets.samples import Dataset, Sample, label_names
from convserve.datasets.truths import class_indices, known_samples, missing_classes, truth_matrix
from convserve.errors import DataError

__all__ = [
    "Dataset",
    "Sample",
    "UnlabelledError",
    "class_indices",
    "image_files",
    "known_samples",
    "label_names",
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
    if not data.exists():
        if name := public_name(str(data)):
            return Dataset(name, originals.read(fetch(name)))
        raise DataError(f"{data} does not exist; give a folder, a CSV file, or the name cifar10 or fashion-mnist")
    splits = originals.read(data) or (
        read_folders(data, classes, class_depth) if data.is_dir() else read_table(data, multi_label)
    )
    if multi_label:
        splits = {split: [each.tagged(each.labels) for each in samples] for split, samples in splits.items()}
    return Dataset(data.resolve().name, splits)

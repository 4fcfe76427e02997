"""Data for the commands that work with or without labels."""

from collections.abc import Sequence
from pathlib import Path

from convserve.datasets import Dataset, Sample, UnlabelledError, image_files, is_archive, label_names, read_dataset
from convserve.datasets.samples import UNSPLIT
from convserve.datasets.truths import label_indices
from convserve.errors import DataError
from convserve.model.card import ModelCard


def read_maybe_labelled(data: Path, cards: Sequence[ModelCard]) -> tuple[Dataset, bool]:
    """The data, and whether it is labelled. Folders are once any is named after a class of one of the models."""
    try:
        classes = [name for card in cards for name in card.class_names]
        dataset = read_dataset(data, classes, multi_label=any(card.multi_label for card in cards))
        names = label_names(dataset.scoring_samples)
        if any(label_indices(names, card) for card in cards) or not (data.is_dir() or is_archive(data)):
            return dataset, True
        if UNSPLIT not in dataset.splits:
            return dataset, False
    except UnlabelledError:
        if not (data.is_dir() or is_archive(data)):
            raise
    if not (samples := [Sample(path, "") for path in image_files(data)]):
        raise DataError(f"{data} has no images")
    return Dataset(data.resolve().name, {UNSPLIT: samples}), False

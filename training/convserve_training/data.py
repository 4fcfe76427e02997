"""A data set on disk, split for training and decoded once."""

import hashlib
import random
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from convserve.card import ModelCard
from convserve.cpus import cpu_budget
from convserve.datasets import Sample, class_indices, class_samples, split_folders
from convserve.errors import DataError, ImageError
from convserve.images import read_image
from convserve.pixels import to_pixels
from convserve.terminal import note, progress

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT_PER_CLASS = 200


@dataclass
class Splits:
    train: list[Sample]
    val: list[Sample]
    test: list[Sample]  # may be empty; it is only ever scored, once, on the finished model

    @property
    def labels(self) -> list[str]:
        return sorted({sample.name for sample in self.train})

    def fingerprint(self) -> str:
        """Changes when a training picture is added, removed, renamed or moved to another class."""
        names = [(sample.name, sample.path.name) for sample in self.train]
        return hashlib.sha256(ascii(names).encode()).hexdigest()[:16]


@dataclass
class Tensors:
    images: Tensor  # uint8 [N, H, W, C], backed by a temporary file
    classes: Tensor  # int64 [N]

    def __len__(self) -> int:
        return len(self.classes)


def find_splits(folder: Path, seed: int) -> Splits:
    """Use the folder's own splits. Without a validation split, hold out a seeded share of each class."""
    folders = split_folders(folder) or {"train": folder}
    if "train" not in folders:
        raise DataError(f"{folder} has {' and '.join(path.name for path in folders.values())} but no train folder")
    found = {split: class_samples(path) for split, path in folders.items()}
    train, val = (found["train"], found["val"]) if "val" in found else _hold_out(found["train"], seed)
    splits = Splits(train, val, found.get("test", []))
    if len(splits.labels) < 2:
        raise DataError(f"{folders['train']} has one class, {splits.labels[0]!r}; a classifier needs at least two")
    if not val:
        raise DataError(f"{folders['train']} has one picture in each class, which leaves none to validate on")
    return splits


def typical_size(samples: Sequence[Sample]) -> tuple[int, int]:
    """Median width and height of up to 25 pictures, spread over the data."""
    sizes = []
    for sample in samples[:: -(-len(samples) // 25)]:
        try:
            sizes.append(read_image(sample.path.read_bytes()).size)
        except (ImageError, OSError):
            continue  # `load` names it
    if not sizes:
        raise DataError(f"{samples[0].path} and the other files that were tried are not readable pictures")
    widths, heights = zip(*sizes, strict=True)
    return statistics.median_low(widths), statistics.median_low(heights)


def load(samples: Sequence[Sample], card: ModelCard, scratch: Path) -> Tensors:
    """Decode as the server will. An unreadable file is named and left out."""
    classes = torch.tensor(class_indices(samples, card))
    with tempfile.TemporaryFile(dir=scratch) as file:  # the mapping outlives the file's name
        images = np.memmap(file, np.uint8, "w+", shape=(len(samples), *card.resize.shape))

    def decode(sample: Sample) -> np.ndarray | ImageError:
        try:
            return to_pixels(sample.path, card.resize)
        except ImageError as error:
            return error

    kept: list[int] = []
    with ThreadPoolExecutor(cpu_budget()) as pool:
        for position, outcome in enumerate(progress(pool.map(decode, samples), len(samples), "Reading pictures")):
            if isinstance(outcome, ImageError):
                note(f"Left out {samples[position].path}: {outcome}")
            else:
                images[len(kept)] = outcome
                kept.append(position)
    if lost := {sample.name for sample in samples} - {samples[position].name for position in kept}:
        example = next(sample for sample in samples if sample.name in lost)
        raise DataError(f"class {example.name!r} has no readable picture in this split; mend or remove {example.path}")
    return Tensors(torch.from_numpy(images[: len(kept)]), classes[kept])


def _hold_out(samples: list[Sample], seed: int) -> tuple[list[Sample], list[Sample]]:
    by_class: dict[str, list[Sample]] = {}
    for sample in samples:
        by_class.setdefault(sample.name, []).append(sample)
    shuffler = random.Random(seed)
    held: set[Sample] = set()
    for members in by_class.values():
        count = min(max(1, round(HELD_OUT_SHARE * len(members))), MAX_HELD_OUT_PER_CLASS, len(members) - 1)
        held.update(shuffler.sample(members, count))
    return [sample for sample in samples if sample not in held], [sample for sample in samples if sample in held]

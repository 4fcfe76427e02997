"""What every kind of data set is read into, and how its class names meet a model's."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from convserve.errors import DataError
from convserve.imaging.decode import Pixels
from convserve.model.card import ModelCard

# Only used to choose files inside folders; the content decides how each is read. "" is a name with no suffix.
IMAGE_SUFFIXES = {
    *("", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".avifs"),
    *(".heic", ".heif", ".hif", ".gif", ".bmp", ".tif", ".tiff"),
}
UNSPLIT = "all"  # the one split of data that has none
SCORING_ORDER = ("test", "val", "train", UNSPLIT)

_SPLITS = {
    "train": "train|training",
    "val": "val|valid|validation|validate|dev|eval",
    "test": "test|testing|holdout|heldout",
}
_FILLER = r"(?:set|data|split|images|imgs|seg|[\W\d_])*"


class Sample(NamedTuple):
    path: Path  # for an image inside a larger file: `file#position`
    name: str  # of its class
    pixels: Pixels | None = None  # uint8 [H, W, C], for an image inside a larger file

    @property
    def source(self) -> Path | Pixels:
        """What to give to `to_pixels`."""
        return self.path if self.pixels is None else self.pixels


Splits = dict[str, list[Sample]]  # keyed by some of SCORING_ORDER; no list is empty


class Dataset(NamedTuple):
    name: str
    splits: Splits

    @property
    def scoring_split(self) -> str:
        """The split furthest from training."""
        return next(split for split in SCORING_ORDER if split in self.splits)

    @property
    def scoring_samples(self) -> list[Sample]:
        return self.splits[self.scoring_split]

    def describe(self, split: str) -> str:
        return self.name if split == UNSPLIT else f"{self.name}, {split} split"


def split_called(name: str) -> str | None:
    """Which of train, val and test is meant by a name such as Training, valid or test_set."""
    spelled = name.lower()
    return next((key for key, words in _SPLITS.items() if re.fullmatch(f"{_FILLER}({words}){_FILLER}", spelled)), None)


def class_indices(samples: Sequence[Sample], card: ModelCard) -> list[int]:
    """Each sample's output index, found by its class name among the model's class ids, then its labels."""
    known: dict[str, list[int]] = {}
    for index, label in enumerate(card.labels):
        known.setdefault(composed(label), []).append(index)
    known |= {class_id: [index] for index, class_id in enumerate(card.class_ids or ())}
    names = sorted({sample.name for sample in samples})
    if unknown := [name for name in names if name not in known]:
        raise DataError(
            f"the model has no class called {some(unknown)}; "
            f"name each folder or label after one of its classes: {some(card.class_ids or card.labels)}"
        )
    if ambiguous := [name for name in names if len(known[name]) > 1]:
        raise DataError(f"the model has several classes called {some(ambiguous)}; name the folder by its class id")
    return [known[sample.name][0] for sample in samples]


def composed(name: str) -> str:
    """macOS stores é as e and an accent; other systems as one character."""
    return unicodedata.normalize("NFC", name)


def some(names: Sequence[object], most: int = 10) -> str:
    shown = ", ".join(repr(str(name)) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")

"""What every kind of data set is read into."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from convserve.errors import DataError
from convserve.imaging.decode import Pixels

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


class UnlabelledError(DataError):
    """There are no class folders, and no table that gives labels."""


class Sample(NamedTuple):
    path: Path  # for an image inside a larger file: `file#position`
    name: str  # of its class; in multi-label data, its tags joined for display
    pixels: Pixels | None = None  # uint8 [H, W, C], for an image inside a larger file
    group: str | None = None  # shared by shots of one thing, which belong on one side of any split
    tags: tuple[str, ...] | None = None  # in multi-label data only, where an image has any number of labels

    @property
    def labels(self) -> tuple[str, ...]:
        return (self.name,) if self.tags is None else self.tags

    def tagged(self, tags: Iterable[str]) -> Self:
        """This image as a sample of multi-label data."""
        ordered = tuple(sorted(set(tags)))
        return self._replace(name=", ".join(ordered), tags=ordered)

    @property
    def source(self) -> Path | Pixels:
        """What to give to `to_pixels`."""
        return self.path if self.pixels is None else self.pixels


Splits = dict[str, list[Sample]]  # keyed by some of SCORING_ORDER; no list is empty


class Dataset(NamedTuple):
    name: str
    splits: Splits

    @property
    def multi_label(self) -> bool:
        return self.scoring_samples[0].tags is not None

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


def means_no_label(name: str) -> bool:
    """What Roboflow and CVAT call the images that nobody has labelled yet."""
    return loosely(name) in ("unlabeled", "unlabelled", "no label")


def label_names(samples: Iterable[Sample]) -> list[str]:
    return sorted({label for sample in samples for label in sample.labels})


def composed(name: str) -> str:
    """macOS stores é as e and an accent; other systems as one character."""
    return unicodedata.normalize("NFC", name)


def loosely(name: str) -> str:
    """The same for Sea_Lion, sea-lion and sea lion. Signs stay, as A+, A- and -1 are classes of their own."""
    return " ".join(re.sub(r"(?<=\w)[-_](?=\w)", " ", composed(name).casefold()).split())


def some(names: Sequence[object], most: int = 10) -> str:
    shown = ", ".join(repr(str(name)) for name in names[:most])
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")

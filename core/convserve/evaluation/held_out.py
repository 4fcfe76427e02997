"""Keeping the images that a model was trained on out of its score. It has learnt their answers by heart."""

from pathlib import Path

from convserve.datasets import Dataset
from convserve.datasets.samples import UNSPLIT
from convserve.errors import ImageError
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import ImageSource, to_pixels
from convserve.model.card import ModelCard
from convserve.model.fingerprints import Fingerprints, of_file, of_pixels
from convserve.terminal import printable

FEWEST_IMAGES = 300  # that can tell one accuracy from another


class TrainingImageError(ImageError):
    """The image is sound, but the model was trained on it."""


class HeldOut:
    """Reads images as the model of `card` takes them, unless it was trained on them."""

    def __init__(self, card: ModelCard, include_training: bool = False) -> None:
        self._rule = card.resize
        self._known = Fingerprints(card.trained_on) if card.trained_on and not include_training else None

    def pixels(self, source: ImageSource) -> Pixels:
        """As `to_pixels`, but raises TrainingImageError too."""
        if self._known is None:
            return to_pixels(source, self._rule)
        if isinstance(source, Path):
            try:
                source = source.read_bytes()
            except OSError as error:
                raise ImageError(f"the file cannot be read: {error.strerror}") from None
            if of_file(source) in self._known:
                raise TrainingImageError
        pixels = to_pixels(source, self._rule)
        if of_pixels(pixels) in self._known:
            raise TrainingImageError
        return pixels


def left_out_note(count: int) -> str:
    return f"Left out {count:,} images that the model was trained on; --include-training scores them too"


def may_be_training_data(card: ModelCard, dataset: Dataset) -> bool:
    """For a file from `train` that has no fingerprints. All that it knows of its data is the name."""
    same_name = printable(dataset.name) == card.provenance.get("data") or dataset.name.lower() == "train"
    trained_here = card.provenance.get("source") == "convserve train" and not card.trained_on
    return trained_here and same_name and dataset.scoring_split in ("train", UNSPLIT)

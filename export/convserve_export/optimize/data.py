"""Which images calibrate and which score. No image does both, whatever it is called."""

import hashlib
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convserve.datasets import class_indices, class_samples, image_files, scoring_folder, split_folders
from convserve.errors import DataError, ImageError
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ModelCard, ResizeRule
from convserve.terminal import note
from convserve_export.optimize.inference import in_parallel

MOST_CALIBRATION = 256


@dataclass
class OptimizeData:
    """Calibration images are held as pixels. Scoring images, of any number, are read as they are needed."""

    rule: ResizeRule
    calibration: Pixels
    calibration_folder: Path
    scoring: list[Path]
    scoring_folder: Path
    truths: list[int] | None

    def __post_init__(self) -> None:
        self._used = set(map(_fingerprint, self.calibration))

    def for_scoring(self, position: int) -> Pixels | None:
        """None for an image that is unreadable, or that calibration has seen."""
        pixels = _read(self.scoring[position], self.rule)
        return None if pixels is None or _fingerprint(pixels) in self._used else pixels


def choose_images(data: Path, calibrate: Path | None, card: ModelCard) -> OptimizeData:
    """Calibrate on `calibrate`, or the train split, or else a fifth of `data`. Score where `eval` does."""
    folder = scoring_folder(data)
    source = split_folders(calibrate or data).get("train", calibrate or folder)
    scoring, truths = _labelled(folder, card)

    pool = _files(source)
    count = max(1, len(pool) // 5) if source.samefile(folder) else len(pool)
    drawn = random.Random(0).sample(pool, min(count, MOST_CALIBRATION))
    pixels = [each for each in in_parallel(lambda path: _read(path, card.resize), drawn) if each is not None]
    if not pixels:
        raise DataError(f"none of the {len(drawn)} files drawn from {source} for calibration can be read")
    return OptimizeData(card.resize, np.array(pixels), source, scoring, folder, truths)


def _labelled(folder: Path, card: ModelCard) -> tuple[list[Path], list[int] | None]:
    """OptimizeData count as labelled once any of their folders is named after a class. Then every folder must be."""
    files = _files(folder)
    folders = {path.relative_to(folder).parts[0] for path in files if path.parent != folder}
    if folders.isdisjoint([*card.labels, *(card.class_ids or ())]):
        note(f"No folder in {folder} is named after a class, so variants are judged by agreement with the original.")
        return files, None
    samples = class_samples(folder)
    return [sample.path for sample in samples], class_indices(samples, card)


def _files(folder: Path) -> list[Path]:
    if not (files := list(image_files(folder))):
        raise DataError(f"{folder} has no images")
    return files


def _read(path: Path, rule: ResizeRule) -> Pixels | None:
    try:
        return to_pixels(path, rule)
    except ImageError as error:
        note(f"Skipped {path}: {error}")
        return None


def _fingerprint(pixels: Pixels) -> bytes:
    return hashlib.sha256(pixels.tobytes()).digest()

"""The images of a run, encoded beforehand so that sending one costs no disk read."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, Field

from convserve.datasets import Sample, UnlabelledError, class_indices, image_files, read_dataset
from convserve.errors import DataError
from convserve.model.card import ModelCard, ResizeRule
from convserve.model.labels import read_labels
from convserve.terminal import note
from convserve_loadtests.protocols import encode
from convserve_loadtests.settings import LoadSettings

TABLE_SUFFIXES = (".csv", ".tsv")


class Payload(NamedTuple):
    body: bytes
    headers: dict[str, str]
    truth: int | None  # the index of the image's class, where that is known


class Classes(BaseModel):
    """A model's classes, in the order of its outputs."""

    labels: list[str] = Field(min_length=1)
    class_ids: list[str] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        names, ids = read_labels(path)
        return cls(labels=names, class_ids=ids)


def load_payloads(settings: LoadSettings, served: Classes | None) -> list[Payload]:
    """The images of `--images` in a seeded random order, as many as fit in `--max-images-mb`, and at least one."""
    images = list(_find_images(settings, Classes.read(settings.labels) if settings.labels else served).items())
    if not images:
        raise DataError(f"{settings.images} has no images; give --images an image, a folder of them, or a CSV")
    random.Random(settings.seed).shuffle(images)
    payloads: list[Payload] = []
    room = settings.max_images_mb * 1e6
    for path, truth in images:
        body, headers = encode(settings.protocol, path.read_bytes())
        if (room := room - len(body)) < 0 and payloads:
            note(f"Using {len(payloads):,} of {len(images):,} images; --max-images-mb allows no more.")
            break
        payloads.append(Payload(body, headers | settings.headers, truth))
    return payloads


def _find_images(settings: LoadSettings, classes: Classes | None) -> Mapping[Path, int | None]:
    """Each file's class index. It is an error not to find these only where the user has asked for accuracy."""
    source, samples = settings.images, []
    is_table = source.suffix.lower() in TABLE_SUFFIXES
    try:
        if not (is_table or source.is_dir()):
            raise UnlabelledError(f"{source} is neither a folder nor a CSV, so it has no labels")
        samples = _scoring_samples(source, classes)
        if classes is None:
            raise DataError("the server does not list its classes; give them with --labels")
        card = ModelCard(labels=classes.labels, class_ids=classes.class_ids, resize=ResizeRule(height=1, width=1))
        return {sample.path: index for sample, index in zip(samples, class_indices(samples, card), strict=True)}
    except DataError as error:
        if settings.labels or any(text.startswith("top1") for text in settings.require) or (is_table and not samples):
            raise
        if not isinstance(error, UnlabelledError):
            note(f"Accuracy is not measured: {error}")
    if samples:
        return dict.fromkeys(sample.path for sample in samples)
    return dict.fromkeys([source] if source.is_file() else image_files(source))


def _scoring_samples(source: Path, classes: Classes | None) -> list[Sample]:
    """Those that `eval` scores, as training images would flatter the accuracy. Only files can be sent."""
    dataset = read_dataset(source, classes=[*classes.labels, *(classes.class_ids or ())] if classes else ())
    if len(dataset.splits) > 1:
        note(f"Sending {dataset.describe(dataset.scoring_split)}.")
    return [sample for sample in dataset.scoring_samples if sample.pixels is None]

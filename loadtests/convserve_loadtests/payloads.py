"""The images of a run, encoded beforehand so that sending one costs no disk read."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, Field

from convserve.datasets import class_indices, class_samples, image_files
from convserve.errors import DataError
from convserve.model.card import ModelCard, ResizeRule
from convserve.model.labels import read_labels
from convserve.terminal import note
from convserve_loadtests.protocols import encode
from convserve_loadtests.settings import LoadSettings


class Payload(NamedTuple):
    path: Path
    body: bytes
    headers: dict[str, str]


class Classes(BaseModel):
    """A model's classes, in the order of its outputs."""

    labels: list[str] = Field(min_length=1)
    class_ids: list[str] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        names, ids = read_labels(path)
        return cls(labels=names, class_ids=ids)


def load_payloads(settings: LoadSettings) -> list[Payload]:
    """The files under `--images` in a seeded random order, as many as fit in `--max-images-mb`, and at least one."""
    paths = [settings.images] if settings.images.is_file() else list(image_files(settings.images))
    if not paths:
        raise DataError(f"{settings.images} has no images; give --images an image or a folder that holds some")
    random.Random(settings.seed).shuffle(paths)
    payloads: list[Payload] = []
    room = settings.max_images_mb * 1e6
    for path in paths:
        body, headers = encode(settings.protocol, path.read_bytes())
        if (room := room - len(body)) < 0 and payloads:
            note(f"Using {len(payloads):,} of {len(paths):,} images; --max-images-mb allows no more.")
            break
        payloads.append(Payload(path, body, headers | settings.headers))
    return payloads


def right_answers(payloads: Sequence[Payload], folder: Path, classes: Classes) -> list[int | None]:
    """Each image's class index, or None for one that lies outside the class folders."""
    samples = class_samples(folder)
    unused = ResizeRule(height=1, width=1)
    card = ModelCard(labels=classes.labels, class_ids=classes.class_ids, resize=unused)
    indices = {sample.path: index for sample, index in zip(samples, class_indices(samples, card), strict=True)}
    return [indices.get(payload.path) for payload in payloads]

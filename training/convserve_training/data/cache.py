"""CachedImages decoded once, as the server will decode them, into a file that is mapped into memory."""

import hashlib
import itertools
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from convserve.cpus import cpu_budget
from convserve.datasets import Sample, class_indices
from convserve.errors import DataError, ImageError
from convserve.files import replacing, stamp_of
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ModelCard, ResizeRule
from convserve.terminal import note, progress

CHUNK = 32  # images for each job: a small one decodes in less time than a job takes to hand over


@dataclass
class CachedImages:
    """Readable samples and their pixels. The system keeps as much of the file in memory as there is room for."""

    samples: list[Sample]
    digests: list[str]  # of the pixels
    classes: Tensor  # int64 [N]
    file: Pixels  # uint8 [rows, H, W, C], mapped
    rows: Tensor  # int64 [N], into `file`

    def __len__(self) -> int:
        return len(self.samples)

    def images(self, positions: Tensor) -> Tensor:
        """uint8 [len(positions), H, W, C]."""
        return torch.from_numpy(self.file[self.rows[positions].numpy()])

    def subset(self, positions: list[int]) -> Self:
        samples, digests = [self.samples[at] for at in positions], [self.digests[at] for at in positions]
        return type(self)(samples, digests, self.classes[positions], self.file, self.rows[positions])


def load(samples: Sequence[Sample], card: ModelCard, folder: Path) -> CachedImages:
    """Decode into `folder`, unless it has these very files already. An unreadable file is named and left out."""
    classes, stem = torch.tensor(class_indices(samples, card)), folder / _key(samples, card.resize)
    pixel_file, index_file = stem.with_suffix(".pixels"), stem.with_suffix(".json")
    if not index_file.exists():
        index = _write(samples, card.resize, pixel_file)
        with replacing(index_file) as draft:
            draft.write_text(json.dumps(index))
    digests, causes = json.loads(index_file.read_text())
    for position, cause in causes.items():
        note(f"Left out {samples[int(position)].path}: {cause}")
    kept = [position for position in range(len(samples)) if str(position) not in causes]
    if not kept:
        raise DataError(f"none of the {len(samples):,} files from {samples[0].path} on is a readable image")
    if causes:
        note(f"Left out {len(causes):,} unreadable of {len(samples):,} files")
    file = np.memmap(pixel_file, np.uint8, "r", shape=(len(kept), *card.resize.shape))
    return CachedImages([samples[at] for at in kept], digests, classes[kept], file, torch.arange(len(kept)))


def decoded(samples: Sequence[Sample], rule: ResizeRule) -> Iterator[Pixels | ImageError]:
    """In order, on every core, with only a few chunks in memory."""

    def one(sample: Sample) -> Pixels | ImageError:
        if sample.pixels is not None and sample.pixels.shape == rule.shape and rule.crop_fraction == 1:
            return sample.pixels
        try:
            return to_pixels(sample.source, rule)
        except ImageError as error:
            return error

    cores = cpu_budget()
    chunks = (samples[at : at + CHUNK] for at in range(0, len(samples), CHUNK))
    with ThreadPoolExecutor(cores) as pool:
        while group := list(itertools.islice(chunks, 8 * cores)):
            for outcomes in pool.map(lambda chunk: list(map(one, chunk)), group):
                yield from outcomes


def _write(samples: Sequence[Sample], rule: ResizeRule, path: Path) -> tuple[list[str], dict[int, str]]:
    """The digest of each row written, and position -> cause for the unreadable samples."""
    digests, causes = [], {}
    # Plain writes: through a mapping, a full disk would be a crash instead of an error.
    with replacing(path) as draft, draft.open("wb") as file:
        for position, outcome in enumerate(progress(decoded(samples, rule), len(samples), "Reading images")):
            if isinstance(outcome, ImageError):
                causes[position] = str(outcome)
            else:
                file.write(row := outcome.tobytes())
                digests.append(hashlib.sha256(row).hexdigest()[:20])
    return digests, causes


def _key(samples: Sequence[Sample], rule: ResizeRule) -> str:
    """Changes when the rule or any file does."""
    key = hashlib.sha256(rule.model_dump_json().encode())
    for path, _, pixels in samples:
        key.update(ascii((str(path), stamp_of(path))).encode() if pixels is None else pixels.tobytes())
    return key.hexdigest()[:20]

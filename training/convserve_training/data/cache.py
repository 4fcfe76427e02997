"""Images decoded once, as the server will decode them, into a file that is mapped into memory."""

import hashlib
import json
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from convserve.cpus import cpu_budget
from convserve.datasets import Sample, class_indices, truth_matrix
from convserve.errors import DataError, ImageError
from convserve.files import replacing, stamp_of
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model import fingerprints
from convserve.model.card import ModelCard, ResizeRule
from convserve.runtime.parallel import map_in_order
from convserve.terminal import note, progress

DIGEST_BYTES = 10
INDEX_VERSION = 3  # a stopped run may have left a cache of an earlier kind
CHUNK = 32  # images for each job: a small one decodes in less time than a job takes to hand over
CHUNK_BYTES = 50_000_000


class DecodedImage(NamedTuple):
    pixels: Pixels
    digest: str  # the start of the pixels' fingerprint, in hex
    file_digest: str | None  # the same of its file, if it has one of its own


@dataclass
class CachedImages:
    """Readable samples and their pixels. The system keeps as much of the file in memory as there is room for."""

    samples: list[Sample]
    digests: list[str]  # of the pixels
    file_digests: list[str | None]
    targets: Tensor  # int64 [N] classes, or for several labels float32 [N, labels] of 0 and 1
    file: Pixels  # uint8 [rows, H, W, C], mapped
    rows: Tensor  # int64 [N], into `file`

    def __len__(self) -> int:
        return len(self.samples)

    def __add__(self, other: Self) -> Self:
        """Both must be of one file."""
        lists = self.samples + other.samples, self.digests + other.digests, self.file_digests + other.file_digests
        return type(self)(
            *lists, torch.cat([self.targets, other.targets]), self.file, torch.cat([self.rows, other.rows])
        )

    @property
    def multi_label(self) -> bool:
        return self.targets.ndim > 1

    def images(self, positions: Tensor) -> Tensor:
        """uint8 [len(positions), H, W, C]."""
        return torch.from_numpy(self.file[self.rows[positions].numpy()])

    def spread(self, most: int) -> Pixels:
        """Some images from all over."""
        return self.images(torch.linspace(0, len(self) - 1, min(most, len(self))).long()).numpy()

    def chunks(self) -> Iterator[Tensor]:
        """All positions, in runs whose pixels take little memory."""
        return iter(torch.split(torch.arange(len(self)), max(1, CHUNK_BYTES // self.file[0].size)))

    def grouped(self, groups: Sequence[Hashable]) -> Self:
        pairs = zip(self.samples, groups, strict=True)
        return replace(self, samples=[sample._replace(group=str(group)) for sample, group in pairs])

    def subset(self, positions: list[int]) -> Self:
        samples, digests = [self.samples[at] for at in positions], [self.digests[at] for at in positions]
        file_digests = [self.file_digests[at] for at in positions]
        return type(self)(samples, digests, file_digests, self.targets[positions], self.file, self.rows[positions])

    def fingerprints(self) -> set[bytes]:
        return {bytes.fromhex(digest) for digest in (*self.digests, *self.file_digests) if digest}


def load(splits: dict[str, list[Sample]], card: ModelCard, folder: Path) -> dict[str, CachedImages]:
    """Decode into `folder`, unless it has these very files already. An unreadable file is named and left out."""
    samples = [sample for part in splits.values() for sample in part]
    targets = torch.tensor(
        truth_matrix(samples, card).astype(np.float32) if card.multi_label else class_indices(samples, card)
    )
    stem = folder / _key(samples, card.resize)
    pixel_file, index_file = stem.with_suffix(".pixels"), stem.with_suffix(".json")
    if not index_file.exists():
        index = _write(samples, card.resize, pixel_file)
        with replacing(index_file) as draft:
            draft.write_text(json.dumps(index))
    digests, file_digests, causes = json.loads(index_file.read_text())
    for position, cause in causes.items():
        note(f"Left out {samples[int(position)].path}: {cause}")
    kept = [position for position in range(len(samples)) if str(position) not in causes]
    split_of = [split for split, part in splits.items() for _ in part]
    rows = {split: [row for row, at in enumerate(kept) if split_of[at] == split] for split in splits}
    for split, part in splits.items():
        if not rows[split]:
            raise DataError(f"none of the {len(part):,} files from {part[0].path} on is a readable image")
    if causes:
        note(f"Left out {len(causes):,} unreadable of {len(samples):,} files")
    file = np.memmap(pixel_file, np.uint8, "r", shape=(len(kept), *card.resize.shape))
    whole = CachedImages(
        [samples[at] for at in kept], digests, file_digests, targets[kept], file, torch.arange(len(kept))
    )
    return {split: whole.subset(rows[split]) for split in splits}


def decoded(samples: Sequence[Sample], rule: ResizeRule) -> Iterator[DecodedImage | ImageError]:
    """In order, on every core, with only a few chunks in memory."""
    chunks = (samples[at : at + CHUNK] for at in range(0, len(samples), CHUNK))
    for outcomes in map_in_order(lambda chunk: [_decode(sample, rule) for sample in chunk], chunks, cpu_budget()):
        yield from outcomes


def _decode(sample: Sample, rule: ResizeRule) -> DecodedImage | ImageError:
    pixels, file_digest = sample.pixels, None
    try:
        if pixels is None:
            data = sample.path.read_bytes()
            pixels, file_digest = to_pixels(data, rule), fingerprints.of_file(data)[:DIGEST_BYTES].hex()
        elif pixels.shape != rule.shape or rule.crop_fraction != 1:
            pixels = to_pixels(pixels, rule)
    except OSError as error:
        return ImageError(f"the file cannot be read: {error.strerror}")
    except ImageError as error:
        return error
    return DecodedImage(pixels, fingerprints.of_pixels(pixels)[:DIGEST_BYTES].hex(), file_digest)


def _write(
    samples: Sequence[Sample], rule: ResizeRule, path: Path
) -> tuple[list[str], list[str | None], dict[int, str]]:
    """The two digests of each row written, and position -> cause for the unreadable samples."""
    digests, file_digests, causes = [], [], {}
    # Plain writes: through a mapping, a full disk would be a crash instead of an error.
    with replacing(path) as draft, draft.open("wb") as file:
        for position, outcome in enumerate(progress(decoded(samples, rule), len(samples), "Reading images")):
            if isinstance(outcome, ImageError):
                causes[position] = str(outcome)
            else:
                file.write(outcome.pixels.tobytes())
                digests.append(outcome.digest)
                file_digests.append(outcome.file_digest)
    return digests, file_digests, causes


def _key(samples: Sequence[Sample], rule: ResizeRule) -> str:
    """Changes when the rule or any file does."""
    key = hashlib.sha256(f"{INDEX_VERSION} {rule.model_dump_json()}".encode())
    for path, _, pixels, *_ in samples:
        key.update(ascii((str(path), stamp_of(path))).encode() if pixels is None else pixels.tobytes())
    return key.hexdigest()[:20]

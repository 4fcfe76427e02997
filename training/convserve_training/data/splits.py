"""Which images train, which steer choices, and which are only scored at the end."""

import hashlib
import random
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from convserve.datasets import Dataset, Sample, class_indices
from convserve.datasets.samples import UNSPLIT, some
from convserve.errors import DataError
from convserve.model.card import ModelCard
from convserve.terminal import note
from convserve_training.data import cache
from convserve_training.data.cache import CachedImages

HELD_OUT_SHARE = 0.15
ENOUGH_HELD_OUT, ENOUGH_FOR_A_CLASS = 2000, 20  # beyond the greater of these, images do more good in training
MOST_CLASSES_SHOWN = 20
IMBALANCE = 3  # the largest class over the smallest
_HELD_BACK: list[str] = ["val", "test"]


@dataclass
class TrainingSplits:
    train: CachedImages
    val: CachedImages
    scored: list[Sample]  # by the finished model, unreadable ones included
    scored_name: str
    findings: list[str]  # what the user should know about the data
    trained_on: set[bytes]  # fingerprints of the images that no later score may count

    def fingerprint(self) -> str:
        """Changes with anything that could change the weights."""
        facts = [(part.digests, part.classes.tolist()) for part in (self.train, self.val)]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def training_samples(dataset: Dataset) -> list[Sample]:
    samples = dataset.splits.get("train") or dataset.splits.get(UNSPLIT)
    if not samples:
        raise DataError(f"{dataset.name} has a {' and a '.join(dataset.splits)} split, but no train split")
    if all(sample.name == samples[0].name for sample in samples):
        raise DataError(
            f"{dataset.name} has one class to train on, {samples[0].name!r}; "
            "give a folder with two or more class folders, or a CSV file of labels"
        )
    return samples


def describe_classes(dataset: Dataset) -> str:
    """A wrong folder shows at once in the names."""
    counts = sorted(Counter(sample.name for sample in training_samples(dataset)).items())
    shown = ", ".join(f"{name} ({count:,})" for name, count in counts[:MOST_CLASSES_SHOWN])
    more = f" and {len(counts) - MOST_CLASSES_SHOWN:,} more" * (len(counts) > MOST_CLASSES_SHOWN)
    return f"{len(counts):,} classes: {shown}{more}"


def prepare(dataset: Dataset, card: ModelCard, seed: int, folder: Path) -> TrainingSplits:
    """Decode every split into `folder`.

    The split that is scored at the end plays no part in any choice. So unless the data has both a val and a test
    split, validation images come out of the training split.
    """
    others = {split: dataset.splits[split] for split in _HELD_BACK if split in dataset.splits}
    for samples in others.values():  # an unknown class should stop the run before the decoding, not after it
        class_indices(samples, card)
    given = training_samples(dataset)
    train = cache.load(given, card, folder)
    if lost := sorted(set(card.labels) - {sample.name for sample in train.samples}):
        example = next(sample.path for sample in given if sample.name == lost[0])
        raise DataError(f"class {lost[0]!r} has no readable image to train on; mend or remove {example}")
    parts = {"train": train} | {split: cache.load(samples, card, folder) for split, samples in others.items()}
    findings = [*_imbalance(train), *_conflicts(train), *_duplicates(parts)]
    usable, known = list(others), set(train.digests)
    while usable and known.issuperset(parts[usable[-1]].digests):
        findings.append(f"The {usable.pop()} split is not used, as all of its images are copies of training images.")
    for finding in findings:
        note(finding)
    train, val = (train, parts["val"]) if len(usable) == 2 else _hold_out(train, seed)
    if not usable:
        name = f"{dataset.name}, held out for validation"
        return TrainingSplits(train, val, val.samples, name, findings, train.fingerprints())
    scored = usable[-1]
    return TrainingSplits(train, val, others[scored], dataset.describe(scored), findings, parts["train"].fingerprints())


def _hold_out(cached: CachedImages, seed: int) -> tuple[CachedImages, CachedImages]:
    """The same share of each class. Copies of an image stay together, or validation would reward memory."""
    by_class: dict[str, list[str]] = {}
    for digest, sample in dict(zip(cached.digests, cached.samples, strict=True)).items():
        by_class.setdefault(sample.name, []).append(digest)
    share = min(HELD_OUT_SHARE, max(ENOUGH_HELD_OUT, ENOUGH_FOR_A_CLASS * len(by_class)) / len(cached))
    chooser, held = random.Random(seed), set[str]()
    for digests in by_class.values():
        held.update(chooser.sample(digests, min(max(1, round(share * len(digests))), len(digests) - 1)))
    if not held:
        raise DataError("every class has only one distinct image, which leaves none to validate on; add more")
    train = [position for position, digest in enumerate(cached.digests) if digest not in held]
    val = [position for position, digest in enumerate(cached.digests) if digest in held]
    return cached.subset(train), cached.subset(val)


def _imbalance(train: CachedImages) -> list[str]:
    (largest, most), *_, (smallest, fewest) = Counter(sample.name for sample in train.samples).most_common()
    if most < IMBALANCE * fewest:
        return []
    return [
        f"The classes are imbalanced: {largest!r} has {most:,} training images and {smallest!r} has {fewest:,}. "
        "Judge the model by each class's recall, not by top-1 alone."
    ]


def _conflicts(train: CachedImages) -> list[str]:
    first: dict[str, Sample] = {}
    pairs = [
        (first.setdefault(digest, sample), sample) for digest, sample in zip(train.digests, train.samples, strict=True)
    ]
    clashes = [f"{one.path} = {other.path}" for one, other in pairs if one.name != other.name]
    return [f"{len(clashes):,} training images are also in another class: {some(clashes, 3)}."] if clashes else []


def _duplicates(parts: dict[str, CachedImages]) -> list[str]:
    """Images with the same pixels, at the model's input size, as one in an earlier split."""
    findings, earlier = [], dict[str, Sample]()
    for split, cached in parts.items():
        own = list(zip(cached.digests, cached.samples, strict=True))
        if copies := [f"{sample.path} = {earlier[digest].path}" for digest, sample in own if digest in earlier]:
            findings.append(
                f"{len(copies):,} of {len(own):,} {split} images are exact duplicates of images in another split: "
                f"{some(copies, 3)}."
            )
        earlier.update(own)
    return findings

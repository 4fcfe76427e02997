"""Which images train, which steer choices, and which are only scored at the end."""

import contextlib
import hashlib
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from convserve.datasets import Dataset, Sample, label_names, truth_matrix
from convserve.datasets.samples import UNSPLIT, some
from convserve.errors import DataError
from convserve.model.card import ModelCard
from convserve.terminal import note
from convserve_training.data import cache, findings
from convserve_training.data.cache import CachedImages

HELD_OUT_SHARE = 0.15
ENOUGH_HELD_OUT, ENOUGH_FOR_A_CLASS = 2000, 20  # beyond the greater of these, images do more good in training
FEWEST_NEW_IMAGES = 100  # of a split that shares near-duplicates with train; fewer say less than held-out images do
FOLDS = 10
_HELD_BACK: list[str] = ["val", "test"]

Grouping = Callable[[CachedImages], list[int]]  # a number for each image, which its near-duplicates share


@dataclass
class TrainingSplits:
    """Every image has a `group`, which its near-duplicates share."""

    train: CachedImages
    val: CachedImages  # it may be empty under cross-validation
    folds: list[int] | None  # under cross-validation, the fold of each training image
    scored: list[Sample] | None  # by the finished model, unreadable ones included; None: the held-out answers count
    scored_name: str
    trained_on: set[bytes]  # fingerprints of the images that no later score may count
    findings: list[str] = field(default_factory=list)

    @property
    def held_out(self) -> CachedImages:
        """The images that get an answer from weights that have not learnt them."""
        return self.val if self.folds is None else self.train + self.val

    def fingerprint(self) -> str:
        """Changes with anything that could change the weights."""
        facts = [(part.digests, part.targets.tolist()) for part in (self.train, self.val)]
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


def decode(dataset: Dataset, card: ModelCard, folder: Path) -> dict[str, CachedImages]:
    """The readable images of train, and of val and test if the data has them."""
    given = {"train": training_samples(dataset)}
    given |= {split: dataset.splits[split] for split in _HELD_BACK if split in dataset.splits}
    for samples in given.values():  # an unknown class should stop the run before the decoding, not after it
        truth_matrix(samples, card)
    parts = cache.load(given, card, folder)
    if lost := sorted(set(label_names(given["train"])) - set(label_names(parts["train"].samples))):
        example = next(sample.path for sample in given["train"] if lost[0] in sample.labels)
        raise DataError(f"class {lost[0]!r} has no readable image to train on; mend or remove {example}")
    return parts


def divide(
    dataset: Dataset,
    parts: dict[str, CachedImages],
    groups: Sequence[Hashable],
    grouping: Grouping,
    seed: int,
    *,
    cross_validate: bool = False,
    picks_an_epoch: bool = False,
) -> TrainingSplits:
    """Give each image its role. `groups` are those of the train split.

    The images that are scored at the end play no part in any choice. So unless the data has both a val and a test
    split, the images that steer come out of the train split.
    """
    whole = train = parts["train"].grouped(groups)
    said = [*findings.imbalance(train), *findings.conflicts(train), *findings.duplicates(parts)]
    said += findings.repeated_shots(groups)
    usable, known = list(parts)[1:], set(train.digests)
    while usable and known.issuperset(parts[usable[-1]].digests):
        said.append(f"The {usable.pop()} split is not used, as all of its images are copies of training images.")
    new = {split: _new_images(whole, parts[split], split, grouping, said) for split in usable}

    folds, val = None, train.subset([])
    if len(usable) == 2:
        val = new["val"][0] if cross_validate else parts["val"]
    if cross_validate:
        folds = deal(train, seed)
    elif not val:
        train, val = _hold_out(train, seed)
    name = f"{dataset.name}, {'cross-validated' if cross_validate else 'held out for validation'}"
    splits = TrainingSplits(train, val, folds, None, name, (whole if usable else train).fingerprints(), said)

    if usable:
        scored, (images, shares) = usable[-1], new[usable[-1]]
        if shares and len(images) < FEWEST_NEW_IMAGES:
            said.append(f"Too few images of the {scored} split are new, so it does not give the stated accuracy.")
        else:
            readable = {sample.path for sample in parts[scored].samples}
            splits.scored = images.samples + [each for each in dataset.splits[scored] if each.path not in readable]
            splits.scored_name = dataset.describe(scored) + " without near-duplicates of training images" * shares
    elif picks_an_epoch:
        with contextlib.suppress(DataError):  # two images of each class cannot fill three roles
            splits.train, test = _hold_out(train, seed)
            splits.scored, splits.scored_name = test.samples, f"{dataset.name}, held out for testing"
            splits.trained_on = splits.train.fingerprints()
    note(*said)
    return splits


def deal(images: CachedImages, seed: int) -> list[int]:
    """A fold for each image. Groups stay whole, and each class is spread evenly."""
    chooser, strata = random.Random(seed), _strata(images).values()
    dealt = [group for groups in strata for group in chooser.sample(groups, len(groups))]
    fold_of = {group: place % FOLDS for place, group in enumerate(dealt)}
    return [fold_of[sample.group] for sample in images.samples]


def _new_images(
    train: CachedImages, other: CachedImages, split: str, grouping: Grouping, said: list[str]
) -> tuple[CachedImages, bool]:
    """`other` with its groups, and whether so many were near-duplicates of training images that those are left out."""
    groups, known = grouping(train + other), set(train.digests)
    twin_of = dict(zip(groups, train.samples, strict=False))
    other, groups = other.grouped([(split, group) for group in groups[len(train) :]]), groups[len(train) :]
    near = [at for at, group in enumerate(groups) if group in twin_of and other.digests[at] not in known]
    if len(near) <= findings.NOTABLE_SHARE * len(other):
        return other, False
    pairs = [f"{other.samples[at].path} ~ {twin_of[groups[at]].path}" for at in near]
    said.append(
        f"{len(near):,} of {len(other):,} {split} images are near-duplicates of training images, which would flatter "
        f"the score: {some(pairs, 3)}."
    )
    return other.subset([at for at, group in enumerate(groups) if group not in twin_of]), True


def _hold_out(images: CachedImages, seed: int) -> tuple[CachedImages, CachedImages]:
    """The same share of each class. Groups stay whole, or validation would reward memory."""
    strata = _strata(images)
    share = min(HELD_OUT_SHARE, max(ENOUGH_HELD_OUT, ENOUGH_FOR_A_CLASS * len(strata)) / len(images))
    chooser, held = random.Random(seed), set[str | None]()
    for groups in strata.values():
        held.update(chooser.sample(groups, min(max(1, round(share * len(groups))), len(groups) - 1)))
    train = [position for position, sample in enumerate(images.samples) if sample.group not in held]
    val = [position for position, sample in enumerate(images.samples) if sample.group in held]
    return images.subset(train), images.subset(val)


def _strata(images: CachedImages) -> dict[str, list[str | None]]:
    """The groups under each label. One with several labels goes under its rarest."""
    counts, rarest = findings.label_counts(images.samples), dict[str | None, list[str]]()
    for sample in images.samples:
        rarest.setdefault(sample.group, []).extend(sample.labels)
    strata: dict[str, list[str | None]] = {}
    for group, labels in rarest.items():
        strata.setdefault(min(reversed(labels), key=counts.__getitem__, default=""), []).append(group)
    if all(len(groups) == 1 for groups in strata.values()):
        raise DataError("every class has only one distinct image or group, which leaves none to validate on; add more")
    return strata

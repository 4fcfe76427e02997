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

Roles = dict[str, str]  # "train", "val" or "test", by each digest of an image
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
    roles: Roles = field(default_factory=dict)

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
    earlier: Roles | None = None,
) -> TrainingSplits:
    """Give each image its role. `groups` are those of the train split.

    The images that are scored at the end play no part in any choice. So unless the data has both a val and a test
    split, the images that steer come out of the train split. What an `earlier` run held out stays out of training.
    """
    whole = train = parts["train"].grouped(groups)
    said = [*findings.imbalance(train), *findings.conflicts(train), *findings.duplicates(parts)]
    said += findings.repeated_shots(groups)
    usable, known = list(parts)[1:], set(train.digests)
    while usable and known.issuperset(parts[usable[-1]].digests):
        said.append(f"The {usable.pop()} split is not used, as all of its images are copies of training images.")
    new = {split: _new_images(whole, parts[split], split, grouping, said) for split in usable}

    earlier, given = earlier or {}, {split: parts[split] for split in usable}
    train, val, test = _as_before(train, earlier, set(_roles(given)), said)
    if len(train) < len(whole):
        whole = train + val
    # Where the earlier run held images out, only new ones join them, as its network may have learnt the others.
    learnt = earlier if "val" in earlier.values() else {}
    folds, cross_validate = None, cross_validate and not (test and not usable)
    if len(usable) == 2:
        val += new["val"][0] if cross_validate else parts["val"]
    if cross_validate:
        folds = deal(train, seed)
    elif len(usable) < 2:
        train, val = _hold_out(train, val, seed, learnt)
    if not val and folds is None:
        raise DataError("none of the images that the earlier run validated on is in the data; give its data too")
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
            said += findings.unscored(train, images, scored)
    elif picks_an_epoch or test:
        with contextlib.suppress(DataError):  # two images of each class cannot fill three roles
            splits.train, test = _hold_out(train, test, seed, learnt)
        if test:
            splits.scored, splits.scored_name = test.samples, f"{dataset.name}, held out for testing"
            splits.trained_on = splits.train.fingerprints()
    splits.roles = _roles(given) | _roles({"test": test, "val": val, "train": splits.train})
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


def _roles(parts: dict[str, CachedImages]) -> Roles:
    """An image that is in several parts has the role of the last."""
    return {digest.hex(): role for role, images in parts.items() for digest in sorted(images.fingerprints())}


def _role_of(images: CachedImages, roles: Roles) -> list[str | None]:
    pairs = zip(images.digests, images.file_digests, strict=True)
    return [roles.get(pixels) or roles.get(file or "") for pixels, file in pairs]


def _as_before(
    images: CachedImages, earlier: Roles, elsewhere: set[str], said: list[str]
) -> tuple[CachedImages, CachedImages, CachedImages]:
    """Train, val and test. A new image goes with a held-out near-duplicate. Those held `elsewhere` are left out."""
    pairs = list(zip(images.samples, _role_of(images, earlier), strict=True))
    held = {sample.group: role for sample, role in pairs if role in _HELD_BACK}
    roles = [role or held.get(sample.group, "train") for sample, role in pairs]
    if count := len(roles) - roles.count("train"):
        said.append(f"{count:,} images stay out of training, as the earlier run held out them or a near-duplicate.")
    roles = [role if role == "train" or images.digests[at] not in elsewhere else "" for at, role in enumerate(roles)]
    train, val, test = (
        images.subset([at for at, role in enumerate(roles) if role == wanted]) for wanted in ("train", *_HELD_BACK)
    )
    return train, val, test


def _hold_out(images: CachedImages, start: CachedImages, seed: int, learnt: Roles) -> tuple[CachedImages, CachedImages]:
    """Add the same share of each class to `start`. Groups stay whole, or validation would reward memory."""
    strata = _strata(images)
    share = min(HELD_OUT_SHARE, max(ENOUGH_HELD_OUT, ENOUGH_FOR_A_CLASS * len(strata)) / len(images))
    old = {sample.group for sample, role in zip(images.samples, _role_of(images, learnt), strict=True) if role}
    chooser, held = random.Random(seed), set[str | None]()
    for groups in strata.values():
        free = [group for group in groups if group not in old]
        held.update(chooser.sample(free, min(max(free == groups, round(share * len(free))), len(groups) - 1)))
    train = [position for position, sample in enumerate(images.samples) if sample.group not in held]
    val = [position for position, sample in enumerate(images.samples) if sample.group in held]
    return images.subset(train), start + images.subset(val)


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

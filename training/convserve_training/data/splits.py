"""Which images train, which steer choices, and which are only scored at the end."""

import contextlib
import hashlib
import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from convserve.datasets import Dataset, Sample, label_names, truth_matrix
from convserve.datasets.samples import UNSPLIT
from convserve.errors import DataError
from convserve.model.card import ModelCard
from convserve.terminal import note
from convserve_training.data import cache, findings
from convserve_training.data.cache import CachedImages
from convserve_training.data.given_splits import GivenSplit, Grouping, usable_splits
from convserve_training.data.roles import HELD_BACK, Roles, as_before, look_up, roles_of

HELD_OUT_SHARE = 0.15
ENOUGH_HELD_OUT, ENOUGH_FOR_A_CLASS = 2000, 20  # beyond the greater of these, images do more good in training
FEWEST_NEW_IMAGES = 100  # of a split that shares near-duplicates with train; fewer say less than held-out images do
FOLDS = 10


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
    given |= {split: dataset.splits[split] for split in HELD_BACK if split in dataset.splits}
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
    warm: bool = False,
) -> TrainingSplits:
    """Give each image its role. `groups` are those of the train split.

    The images that are scored at the end play no part in any choice. So unless the data has both a val and a test
    split, the images that steer come out of the train split. What an `earlier` run held out stays out of training, and
    a `warm` network, which has that run's weights, is not scored on what that run trained on.
    """
    earlier, whole = earlier or {}, parts["train"].grouped(groups)
    inherited = {digest: role for digest, role in earlier.items() if warm and role == "train"}
    learnt = roles_of({"train": whole}) | inherited
    said = [*findings.imbalance(whole), *findings.conflicts(whole), *findings.duplicates(parts)]
    said += findings.repeated_shots(groups)
    given = usable_splits(parts, groups, grouping, learnt, said)
    given_roles = roles_of({split.name: split.whole for split in given})
    train, val, test = as_before(whole, earlier, given_roles, said)
    # Beside a given split, later scores are on that alone, so the images that steer need not count as new.
    seen = train + val if given else None

    def hold_out(images: CachedImages, start: CachedImages) -> tuple[CachedImages, CachedImages]:
        """Only new images join those that an earlier run held out, as its network may have learnt the others."""
        return _hold_out(images, start, seed, earlier if start or warm else {})

    folds = None
    if cross_validate and (given or not test):
        folds = deal(train, seed)
        if len(given) == 2:  # the final head answers these, so they must not be copies of what it learns
            new = given[0].new
            val += new.subset([at for at, role in enumerate(look_up(new, learnt)) if not role])
    elif len(given) == 2:
        val += given[0].whole
    else:
        train, val = hold_out(train, val)
    if not val and folds is None:
        raise DataError("none of the images that the earlier run validated on is in the data; give its data too")
    if not given and (picks_an_epoch or test):
        with contextlib.suppress(DataError):  # two images of each class cannot fill three roles
            train, test = hold_out(train, test)

    how = "held out for validation" if folds is None else "cross-validated"
    scored, name = _scored(dataset, given, train, test, said) or (None, f"{dataset.name}, {how}")
    trained_on = (seen or train).fingerprints() | set(map(bytes.fromhex, inherited))
    roles = earlier | given_roles | roles_of({"test": test, "val": val, "train": train}) | inherited
    note(*said)
    return TrainingSplits(train, val, folds, scored, name, trained_on, said, roles)


def _scored(
    dataset: Dataset, given: list[GivenSplit], train: CachedImages, test: CachedImages, said: list[str]
) -> tuple[list[Sample], str] | None:
    """The images that give the stated accuracy, and their name. `test` was held out of the train split."""
    if not given:
        said += findings.unscored(train, test, "test") if test else []
        return (test.samples, f"{dataset.name}, held out for testing") if test else None
    name, whole, new, is_pruned = given[-1]
    if is_pruned and len(new) < FEWEST_NEW_IMAGES:
        said.append(f"Too few images of the {name} split are new, so it does not give the stated accuracy.")
        return None
    said += findings.unscored(train, new, name)
    readable = {sample.path for sample in whole.samples}
    unreadable = [sample for sample in dataset.splits[name] if sample.path not in readable]
    return new.samples + unreadable, dataset.describe(name) + " without near-duplicates of training images" * is_pruned


def deal(images: CachedImages, seed: int) -> list[int]:
    """A fold for each image. Groups stay whole, and each class is spread evenly."""
    chooser, strata = random.Random(seed), _strata(images).values()
    dealt = [group for groups in strata for group in chooser.sample(groups, len(groups))]
    fold_of = {group: place % FOLDS for place, group in enumerate(dealt)}
    return [fold_of[sample.group] for sample in images.samples]


def _hold_out(
    images: CachedImages, start: CachedImages, seed: int, earlier: Roles
) -> tuple[CachedImages, CachedImages]:
    """Add the same share of each class to `start`, from the groups that have no `earlier` role.

    Groups stay whole, or validation would reward memory.
    """
    strata = _strata(images)
    share = min(HELD_OUT_SHARE, max(ENOUGH_HELD_OUT, ENOUGH_FOR_A_CLASS * len(strata)) / len(images))
    old = {sample.group for sample, role in zip(images.samples, look_up(images, earlier), strict=True) if role}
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

"""The val and test splits that come with the data, and how much of them is new to the network."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from convserve.datasets.samples import some
from convserve_training.data.cache import CachedImages
from convserve_training.data.findings import NOTABLE_SHARE
from convserve_training.data.roles import Roles, look_up

Grouping = Callable[[CachedImages], list[int]]  # a number for each image, which its near-duplicates share


class GivenSplit(NamedTuple):
    name: str
    whole: CachedImages
    new: CachedImages  # with their groups
    is_pruned: bool  # so many were near-duplicates of training images that `new` lacks those


def usable_splits(
    parts: dict[str, CachedImages], groups: Sequence[Hashable], grouping: Grouping, learnt: Roles, said: list[str]
) -> list[GivenSplit]:
    """Val and test, or fewer. `groups` are those of train, and `learnt` has every image that the network will know."""
    names = list(parts)[1:]
    while names and all(look_up(parts[names[-1]], learnt)):
        said.append(f"The {names.pop()} split is not used, as all of its images are copies of training images.")
    return [_compared(parts["train"], groups, name, parts[name], grouping, said) for name in names]


def _compared(
    train: CachedImages, groups: Sequence[Hashable], name: str, whole: CachedImages, grouping: Grouping, said: list[str]
) -> GivenSplit:
    # Train's groups have taken in those of the `group` column, whose own names may be numbers too.
    joined = {sample.group: group for sample, group in zip(train.samples, groups, strict=True)}
    named = [
        (name, at) if sample.group is None else joined.get(sample.group, (name, sample.group))
        for at, sample in enumerate(whole.samples)
    ]
    found, known = grouping(train.grouped(groups) + whole.grouped(named)), set(train.digests)
    twin_of, own = dict(zip(found, train.samples, strict=False)), found[len(train) :]
    images = whole.grouped([(name, group) for group in own])
    near = [at for at, group in enumerate(own) if group in twin_of and whole.digests[at] not in known]
    if len(near) <= NOTABLE_SHARE * len(whole):
        return GivenSplit(name, whole, images, is_pruned=False)
    pairs = [f"{whole.samples[at].path} ~ {twin_of[own[at]].path}" for at in near]
    said.append(
        f"{len(near):,} of {len(whole):,} {name} images are near-duplicates of training images, which would flatter "
        f"the score: {some(pairs, 3)}."
    )
    new = images.subset([at for at, group in enumerate(own) if group not in twin_of])
    return GivenSplit(name, whole, new, is_pruned=True)

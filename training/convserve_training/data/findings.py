"""What the user should know about the data, in sentences."""

from collections import Counter
from collections.abc import Hashable, Sequence

from convserve.datasets import Sample
from convserve.datasets.samples import some
from convserve_training.data.cache import CachedImages

MOST_CLASSES_SHOWN = 20
IMBALANCE = 3  # the largest class over the smallest
NOTABLE_SHARE = 0.1  # of images that have a near-duplicate; look-alikes of that many occur in any data


def label_counts(samples: Sequence[Sample]) -> Counter[str]:
    return Counter(label for sample in samples for label in sample.labels)


def describe_classes(samples: Sequence[Sample]) -> str:
    """A wrong folder shows at once in the names."""
    counts = sorted(label_counts(samples).items())
    shown = ", ".join(f"{name} ({count:,})" for name, count in counts[:MOST_CLASSES_SHOWN])
    more = f" and {len(counts) - MOST_CLASSES_SHOWN:,} more" * (len(counts) > MOST_CLASSES_SHOWN)
    kind = "classes" if samples[0].tags is None else "labels, of which an image may have several"
    return f"{len(counts):,} {kind}: {shown}{more}"


def imbalance(train: CachedImages) -> list[str]:
    (largest, most), *_, (smallest, fewest) = label_counts(train.samples).most_common() * 2
    if most < IMBALANCE * fewest or train.multi_label:
        return []
    return [
        f"The classes are imbalanced: {largest!r} has {most:,} training images and {smallest!r} has {fewest:,}. "
        "Training makes up for that, which gives up a little top-1 for a higher mean recall."
    ]


def conflicts(train: CachedImages) -> list[str]:
    first: dict[str, Sample] = {}
    pairs = [
        (first.setdefault(digest, sample), sample) for digest, sample in zip(train.digests, train.samples, strict=True)
    ]
    clashes = [f"{one.path} = {other.path}" for one, other in pairs if one.name != other.name]
    return [f"{len(clashes):,} training images are also in another class: {some(clashes, 3)}."] if clashes else []


def duplicates(parts: dict[str, CachedImages]) -> list[str]:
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


def repeated_shots(groups: Sequence[Hashable]) -> list[str]:
    if (distinct := len(set(groups))) > (1 - NOTABLE_SHARE) * len(groups):
        return []
    return [
        f"The {len(groups):,} training images form {distinct:,} groups of near-duplicates, and each group stays on "
        "one side of every split. A `group` column finds more of them than their looks can."
    ]


def unscored(train: CachedImages, scored: CachedImages, split: str) -> list[str]:
    if not (absent := sorted(label_counts(train.samples).keys() - label_counts(scored.samples).keys())):
        return []
    return [f"The {split} split has no image of {some(absent, 5)}, so the stated accuracy says nothing of those."]

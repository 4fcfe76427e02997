"""What a comparison finds. `compare --json` prints exactly these fields. Shares run from 0 to 1."""

from dataclasses import dataclass
from typing import Literal

from convserve.evaluation.shares import Interval


@dataclass
class Paired:
    """One figure of both models, on the same images."""

    old: float
    new: float
    change: float  # new less old
    interval: Interval | None  # 95%, of `change`; None if the images are too few to tell
    images: int


@dataclass
class ModelSummary:
    path: str
    classes: int
    megabytes: float
    device: str
    engine: str
    ms_per_image: float  # in batches on one core or on the GPU, without decoding
    decisions: dict[str, int]  # images for each of accept, review and unknown; empty without thresholds


@dataclass
class ClassChange:
    label: str
    old_index: int | None  # None if that model lacks the class
    new_index: int | None
    old_answers: int  # the images that were given this class
    new_answers: int
    accuracy: Paired | None  # recall, or average precision; None if no scored image has the class


@dataclass
class ChangedImage:
    path: str
    old: list[str]  # the top class, or the labels of a multi-label model
    new: list[str]
    old_probability: float  # of the top class
    new_probability: float
    truth: list[str] | None  # None if the image was not scored
    effect: Literal["broken", "fixed"] | None  # None if both answers are wrong, or the image was not scored


@dataclass
class Comparison:
    old: ModelSummary
    new: ModelSummary
    data: str
    images: int  # that both models answered
    changed: int  # top answers that differ
    changed_labels: int | None  # multi-label only: images whose sets of labels differ
    metric: Literal["top1", "map"]
    accuracy: Paired | None  # None without labels. A model is wrong about a class that it lacks.
    shared: Paired | None  # the same for the classes that both have, if that leaves any out
    speedup: float  # above 1 if the new model is faster
    classes: list[ClassChange]  # the worst change first
    changes: list[ChangedImage]  # broken, then fixed, then the rest; in each, the new model's surest first
    trained_on: int  # images that are not scored, as either model was trained on them
    missing: dict[str, int]  # a class that neither model has -> its images
    unreadable: dict[str, str]  # path -> cause
    failures: list[str]  # the thresholds that were crossed, in words
    passed: bool

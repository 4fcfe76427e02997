"""What a user may ask of a run."""

import re
from dataclasses import dataclass
from typing import Literal

from convserve.errors import ConvserveError

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Size = tuple[int, int]  # width, height


@dataclass
class TrainOptions:
    """None leaves a setting to the data or, on resuming, to the checkpoint. `Recipe` has fields of the same names."""

    arch: str | None = None
    pretrained: bool | None = None
    size: Size | None = None
    epochs: int | None = None
    minutes: float | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    flip: bool | None = None
    precision: Precision | None = None
    seed: int | None = None
    mean: list[float] | None = None  # for each channel, on a 0 to 1 scale
    std: list[float] | None = None


def parse_size(text: str) -> Size:
    """`224`, or `320x240` with the width first."""
    if not (match := re.fullmatch(r"([1-9]\d{0,3})(?:x([1-9]\d{0,3}))?", text.strip().lower())):
        raise ConvserveError(f"--size is {text!r}; give a side such as 224, or a width and height such as 320x240")
    return int(match[1]), int(match[2] or match[1])

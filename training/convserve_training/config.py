"""What a user may ask of a run."""

from dataclasses import dataclass
from typing import Literal

from convserve_export.size import Size

Precision = Literal["auto", "fp32", "bf16", "fp16"]
Preference = Literal["speed", "accuracy"]
Resize = Literal["crop", "stretch", "pad"]
TorchDevice = Literal["auto", "cpu", "cuda", "mps"]


@dataclass(frozen=True)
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
    resize: Resize | None = None
    prefer: Preference | None = None
    target: float | None = None

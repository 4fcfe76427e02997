"""What a kind of network decides for itself. These are the usual ways, and each family's module overrides some."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from convserve.errors import ModelError
from convserve.model.card import ResizeRule
from convserve_export.size import Size, format_size
from convserve_training.config import Resize
from convserve_training.data.augmentation import augment
from convserve_training.data.preview import SMALL_IMAGE_PX, Preview
from convserve_training.optim.optimisers import learned
from convserve_training.recipe import Recipe


class Defaults(NamedTuple):
    epochs: int
    batch_size: int
    learning_rate: float  # what `Family.learning_rate` starts from
    shift: float
    zoom: float = 1.0
    lighting: float = 0.0
    erase: float = 0.0


class NetworkInput(NamedTuple):
    rule: ResizeRule
    mean: list[float]  # for each channel, on a 0 to 1 scale
    std: list[float]


class Family(abc.ABC):
    defaults: Defaults
    starts_from_features = False  # the backbone is of use as it is: the head is fitted first, and epochs must beat that
    prints_layers = False
    warm_up, label_smoothing = 0.1, 0.1  # the former is a share of the schedule
    smallest_px = 8  # of a side that --size may ask for
    usual_px = 16, SMALL_IMAGE_PX  # the range of sides that are chosen from the images

    def __init__(self, arch: str) -> None:
        self.arch = arch

    @abc.abstractmethod
    def build(self, rule: ResizeRule, classes: int) -> nn.Sequential:
        """The network as a run starts. Its last module is the Linear `head`."""

    def input(self, size: Size | None, mode: Resize, preview: Preview) -> NetworkInput:
        """One channel if the images are grey, and their own mean and deviation."""
        size = size or self.input_size(preview.typical_size)
        if min(size) < self.smallest_px:
            raise ModelError(
                f"--size is {format_size(size)}; this network needs at least {self.smallest_px} pixels a side"
            )
        seen = preview.pixels(size, mode)
        rule = ResizeRule(width=size[0], height=size[1], channels=1 if seen.shape[-1] == 1 else 3, mode=mode)
        mean, std = seen.mean(axis=(0, 1, 2)) / 255, seen.std(axis=(0, 1, 2)).clip(min=1) / 255
        return NetworkInput(rule, mean.round(4).tolist(), std.round(4).tolist())

    def input_size(self, typical: Size) -> Size:
        least, most = self.usual_px
        shrink = max(1, max(typical) / most)
        return max(least, round(typical[0] / shrink)), max(least, round(typical[1] / shrink))

    def learning_rate(self, batch_size: int, steps: float) -> float:
        """The peak rate for a run of so many steps."""
        return self.defaults.learning_rate * math.sqrt(batch_size / self.defaults.batch_size)

    def initialise(self, network: nn.Sequential, sample: Callable[[int], Tensor]) -> None:  # noqa: B027 - optional
        """Set weights from the data. `sample(n)` gives normalised training images with about n pixels in all."""

    def optimisers(
        self, network: nn.Sequential, rate: float, dtype: torch.dtype, images: int
    ) -> list[torch.optim.Optimizer]:
        groups: list[dict[str, Any]] = [
            {"params": learned(network, 2, 3, 4)},
            {"params": learned(network, 0, 1), "weight_decay": 0},
        ]
        return [torch.optim.AdamW(groups, rate, weight_decay=0.05, fused=True)]

    def set_training_mode(self, network: nn.Module) -> None:
        network.train()

    def augment(self, images: Tensor, mirrored: Tensor, recipe: Recipe, epochs_done: float, progress: float) -> Tensor:
        return augment(images, mirrored, recipe.shift, recipe.zoom)

"""What an export starts from."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import torch
from pydantic import JsonValue
from torch import Tensor, nn

from convserve.model.card import ModelCard
from convserve_export.spec import ExportSpec


@dataclass
class TorchSource:
    """A network from normalised float32 [N, C, H, W] to scores, with all that is needed to feed and read it."""

    network: nn.Module
    mean: list[float]  # for each channel, on a 0 to 1 scale
    std: list[float]
    card: ModelCard
    bgr: bool = False  # the network takes blue first; `mean` and `std` are red first all the same
    taken: Collection[str] = tuple(vars(ExportSpec()))  # the fields that the source stated, and no option

    @classmethod
    def of(
        cls, network: nn.Module, given: ExportSpec, published: ExportSpec, name: str, provenance: dict[str, JsonValue]
    ) -> Self:
        spec = given.merge(published)
        card, mean, std = spec.resolve(name, provenance)
        return cls(network, mean, std, card, bool(spec.bgr), given.taken_from(published))


class Normalise(nn.Module):
    """uint8 [N, H, W, C] to normalised float32 [N, C, H, W]. Training and the exported graph share it."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("scale", 1 / (255 * torch.tensor(std).view(1, -1, 1, 1)))

    def forward(self, image: Tensor) -> Tensor:
        return (image.permute(0, 3, 1, 2).float() - self.mean) * self.scale

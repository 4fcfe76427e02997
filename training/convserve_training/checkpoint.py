"""A run's `checkpoint.pt`: all that is needed to export the run, or to go on with it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel
from torch import nn

from convserve.card import ModelCard
from convserve.errors import DataError
from convserve.files import replacing
from convserve_export.source import Source
from convserve_training.architectures import untrained

FILE_NAME = "checkpoint.pt"
FORMAT_VERSION = 1


class Recipe(BaseModel):
    """The settings of a run, fixed when it starts."""

    arch: str
    epochs: int
    batch_size: int
    flip: bool
    seed: int
    mean: list[float]
    std: list[float]
    data_fingerprint: str


@dataclass
class Checkpoint:
    recipe: Recipe
    card: ModelCard
    network: nn.Module
    optimiser: dict[str, Any] | None = None  # its state dict
    history: list[dict[str, float]] = field(default_factory=list)  # an entry for each finished epoch

    def source(self) -> Source:
        provenance = {**self.card.provenance, "epochs": len(self.history)}
        card = self.card.model_copy(update={"provenance": provenance})
        return Source(self.network, self.recipe.mean, self.recipe.std, card)

    def save(self, run: Path) -> None:
        contents = {
            "format_version": FORMAT_VERSION,
            "recipe": self.recipe.model_dump(),
            "card": self.card.model_dump(),
            "network": self.network.state_dict(),
            "optimiser": self.optimiser,
            "history": self.history,
        }
        with replacing(run / FILE_NAME) as draft:
            torch.save(contents, draft)

    @classmethod
    def load(cls, run: Path) -> Self:
        path = run / FILE_NAME
        if not path.is_file():
            raise DataError(f"{run} has no {FILE_NAME}; give a folder that `convserve train --out` made")
        try:
            contents = torch.load(path, map_location="cpu", weights_only=True)  # never runs code from the file
            version = contents["format_version"]
        except Exception as error:  # zip, pickle and lookup errors
            raise DataError(f"{path} is damaged, or is not a convserve checkpoint") from error
        if version != FORMAT_VERSION:
            raise DataError(f"{path} has format version {version}, not {FORMAT_VERSION}; upgrade convserve")
        recipe, card = Recipe(**contents["recipe"]), ModelCard(**contents["card"])
        network = untrained(recipe.arch, len(card.labels))
        network.load_state_dict(contents["network"])
        return cls(recipe, card, network, contents["optimiser"], contents["history"])

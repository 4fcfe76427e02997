"""A run's `checkpoint.pt`: all that is needed to export the run, or to go on with it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from convserve.errors import ConvserveError, DataError, one_line
from convserve.files import replacing
from convserve.model.card import ModelCard
from convserve_export.from_torch.source import TorchSource
from convserve_training.data.roles import Roles
from convserve_training.networks import family_of
from convserve_training.networks.family import Family
from convserve_training.optim.temperature import Score
from convserve_training.recipe import Recipe

FILE_NAME = "checkpoint.pt"
FORMAT_VERSION = 2  # 1 lacks `groups`, the roles, `second` and some of the recipe

Weights = dict[str, Tensor]


class Epoch(BaseModel, frozen=True):
    number: int  # 0 is the head alone, fitted on features
    loss: float | None
    val_top1: float
    val_loss: float  # at the temperature where it is least
    temperature: float
    seconds: float

    @classmethod
    def of(cls, number: int, loss: float | None, result: Score, seconds: float) -> Self:
        scores = {"val_top1": result.top1, "val_loss": result.loss, "temperature": result.temperature}
        return cls(number=number, loss=loss, seconds=seconds, **scores)


@dataclass(frozen=True)
class Checkpoint:
    """A run as it stood between two epochs."""

    recipe: Recipe
    card: ModelCard
    weights: Weights
    history: tuple[Epoch, ...] = ()
    progress: float = 0.0  # the share of the schedule that is done
    optimisers: list[dict[str, Any]] = field(default_factory=list)  # state dicts, the loss scaler's last
    kept: int = -1  # the entry of `history` that is exported
    kept_weights: Weights | None = None  # its weights, once `weights` have moved on from them
    groups: list[int] | None = None  # of near-duplicates, for each image of the train split
    roles: Roles | None = None  # what this run, or else those before it, did with each image
    earlier_roles: Roles | None = None  # what the run did that this one started from
    second: "Checkpoint | None" = None  # the larger network that answers where this one is unsure

    @property
    def epochs_done(self) -> int:
        return self.history[-1].number if self.history else 0

    @property
    def family(self) -> Family:
        return family_of(self.recipe.arch, self.recipe.pretrained, self.recipe.depths)

    def network(self, weights: Weights | None = None) -> nn.Sequential:
        """A new network, with these weights or else the latest."""
        network = family_of(self.recipe.arch, depths=self.recipe.depths).build(self.card.resize, len(self.card.labels))
        try:
            network.load_state_dict(weights or self.weights)
        except RuntimeError as error:
            raise DataError(f"the weights in {FILE_NAME} do not fit {self.recipe.arch}: {one_line(error)}") from None
        return network

    def source(self) -> TorchSource:
        """The kept epoch's network, with its temperature folded into the head."""
        kept, network = self.history[self.kept], self.network(self.kept_weights)
        for parameter in network[-1].parameters():
            parameter.data /= kept.temperature
        provenance = self.card.provenance | {"epochs": kept.number, "temperature": round(kept.temperature, 4)}
        card = self.card.model_copy(update={"provenance": provenance})
        return TorchSource(network.eval(), self.recipe.mean, self.recipe.std, card)

    def contents(self) -> dict[str, Any]:
        """Only tensors and plain values, which load without running code."""
        return {
            "format_version": FORMAT_VERSION,
            "recipe": self.recipe.model_dump(),
            "card": self.card.model_dump(),
            "network": self.weights,
            "history": [epoch.model_dump() for epoch in self.history],
            "progress": self.progress,
            "optimisers": self.optimisers,
            "kept": self.kept,
            "kept_weights": self.kept_weights,
            "groups": self.groups,
            "roles": self.roles,
            "earlier_roles": self.earlier_roles,
            "second": self.second and self.second.contents(),
        }

    @classmethod
    def of(cls, contents: dict[str, Any]) -> Self:
        recipe, card = Recipe(**contents["recipe"]), ModelCard(**contents["card"])
        history = tuple(Epoch(**epoch) for epoch in contents["history"])
        rest = {name: contents[name] for name in ("progress", "optimisers", "kept", "kept_weights")}
        rest |= {name: contents.get(name) for name in ("groups", "roles", "earlier_roles")}
        second = cls.of(contents["second"]) if contents.get("second") else None
        return cls(recipe, card, contents["network"], history, **rest, second=second)

    def save(self, run: Path) -> None:
        # Through a file object, a full disk is an OSError that names its cause.
        with replacing(run / FILE_NAME) as draft, draft.open("wb") as file:
            torch.save(self.contents(), file)

    @classmethod
    def load(cls, run: Path) -> Self:
        path = run / FILE_NAME
        if not path.is_file():
            raise DataError(f"{run} has no {FILE_NAME}; give a folder that `convserve train --out` made")
        try:
            contents = torch.load(path, map_location="cpu", weights_only=True)
            if (version := contents["format_version"]) not in range(1, FORMAT_VERSION + 1):
                raise DataError(f"{path} has format version {version}, not {FORMAT_VERSION}; upgrade convserve")
            return cls.of(contents)
        except ConvserveError:
            raise
        except Exception as error:  # zip, pickle and lookup errors
            raise DataError(f"{path} is damaged, or is not a convserve checkpoint") from error


def weights_of(network: nn.Module) -> Weights:
    """A copy on the CPU, which further training leaves alone."""
    return {name: value.to("cpu", copy=True) for name, value in network.state_dict().items()}


def load_source(run: Path) -> TorchSource:
    """What `convserve export RUN` calls, through an entry point. Of two networks it gives the larger."""
    checkpoint = Checkpoint.load(run)
    return (checkpoint.second or checkpoint).source()

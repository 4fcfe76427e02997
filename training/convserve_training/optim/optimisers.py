"""Which weights move, by which rule, and how fast at each point of the schedule."""

from typing import Any

import torch
from torch import Tensor, nn

from convserve_training.device_model import DeviceModel
from convserve_training.networks import family, head_of
from convserve_training.optim.muon import Muon

WARM_UP_SHARE = 0.1
FEW_IMAGES = 5000  # below this, fine-tuning leaves the first half of the backbone alone


class Optimisers:
    """The optimisers of a run and its loss scaler, as one."""

    def __init__(self, device_model: DeviceModel, images: int) -> None:
        recipe, network = device_model.recipe, device_model.network
        dtype, rate = device_model.distributed.number_type(recipe.precision), recipe.learning_rate
        if recipe.pretrained and images < FEW_IMAGES:  # early features suit any image; this halves a step too
            for weight in (weights := list(network[0].parameters()))[: len(weights) // 2]:
                weight.requires_grad_(False)
        self._all: list[torch.optim.Optimizer]
        if family(recipe.arch) == "whitened":
            # Muon's steps have a fixed size, so it needs no warm-up.
            self._warm_up, self.label_smoothing = 0.0, 0.2
            groups = [{"params": _learned(network, 1), "lr": 0.01}, {"params": [head_of(network).weight], "lr": 0.003}]
            muon = Muon(_learned(network, 4), rate, 0.85, dtype if dtype == torch.bfloat16 else torch.float32)
            self._all = [muon, torch.optim.AdamW(groups, betas=(0.85, 0.95), weight_decay=0.01, fused=True)]
        else:
            self._warm_up, self.label_smoothing = WARM_UP_SHARE, 0.1
            groups = [{"params": _learned(network, 2, 3, 4)}, {"params": _learned(network, 0, 1), "weight_decay": 0}]
            self._all = [torch.optim.AdamW(groups, rate, weight_decay=0.05, fused=True)]
        self._peaks = [[group["lr"] for group in optimiser.param_groups] for optimiser in self._all]
        # Small gradients vanish in fp16, which has less range than bf16.
        self._scaler = torch.GradScaler(device_model.distributed.device.type, enabled=dtype == torch.float16)

    def step(self, loss: Tensor, done: float) -> None:
        """Learn from `loss`, when `done` (0 to 1) of the schedule has passed: a linear rise, then a linear fall."""
        share = done / self._warm_up if done < self._warm_up else (1 - done) / (1 - self._warm_up)
        self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
        for optimiser, peaks in zip(self._all, self._peaks, strict=True):
            for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                group["lr"] = peak * share
            self._scaler.step(optimiser)
            optimiser.zero_grad()
        self._scaler.update()

    def states(self) -> list[dict[str, Any]]:
        return [*(optimiser.state_dict() for optimiser in self._all), self._scaler.state_dict()]

    def restore(self, states: list[dict[str, Any]]) -> None:
        for optimiser, state in zip(self._all, states, strict=False):
            optimiser.load_state_dict(state)
        if states and states[-1]:
            self._scaler.load_state_dict(states[-1])


def _learned(network: nn.Module, *dimensions: int) -> list[Tensor]:
    return [weight for weight in network.parameters() if weight.requires_grad and weight.ndim in dimensions]

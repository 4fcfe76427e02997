"""A run's optimisers and its loss scaler as one, and how fast they move at each point of the schedule."""

from typing import Any

import torch
from torch import Tensor, nn


class Optimisers:
    def __init__(
        self, optimisers: list[torch.optim.Optimizer], warm_up: float, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._all, self._warm_up = optimisers, warm_up
        self._peaks = [[group["lr"] for group in optimiser.param_groups] for optimiser in optimisers]
        # Small gradients vanish in fp16, which has less range than bf16.
        self._scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)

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


def learned(network: nn.Module, *dimensions: int) -> list[Tensor]:
    return [weight for weight in network.parameters() if weight.requires_grad and weight.ndim in dimensions]

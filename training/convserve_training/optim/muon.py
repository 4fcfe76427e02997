"""Muon, for convolutions that are followed by batch normalisation. torch.optim.Muon takes only 2-D weights."""

from collections.abc import Iterable

import torch
from torch import Tensor

# Keller Jordan's quintic. It is steep at 0, so a few rounds bring small singular values near to 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
ROUNDS = 3


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, with each layer's step made orthogonal, so that rare directions are learned as fast as common.

    Weights are held at a mean length of 1 for each filter. Batch normalisation hides their scale, so this takes the
    place of weight decay, and makes `lr` the relative size of a step.
    """

    def __init__(self, filters: Iterable[Tensor], lr: float, momentum: float, dtype: torch.dtype) -> None:
        super().__init__(filters, {"lr": lr, "momentum": momentum})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(group["momentum"]).add_(weight.grad)
                ahead = weight.grad.add(velocity, alpha=group["momentum"]).permute(0, 2, 3, 1)  # the order in memory
                direction = orthogonalised(ahead.flatten(1), self._dtype).view(ahead.shape).permute(0, 3, 1, 2)
                weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(direction, alpha=group["lr"])


def orthogonalised(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The same singular vectors, with singular values near 1, by Newton-Schulz iteration."""
    matrix = (matrix / (matrix.norm() + 1e-7)).to(dtype)
    for _ in range(ROUNDS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), matrix, beta=_A)
    return matrix

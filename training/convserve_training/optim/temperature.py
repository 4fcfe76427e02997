"""Temperature scaling: one number that makes a network's probabilities as high as its accuracy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from convserve_training.optim.objective import loss_of

LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.05, 20


class Score(NamedTuple):
    top1: float  # for several labels, the share of images with every label right
    loss: float  # cross-entropy at the temperature where it is least, so it judges the network and not its boldness
    temperature: float
    least_loss_at: float = 1.0


def score(logits: Tensor, targets: Tensor) -> Score:
    """Of float [N, classes] and their targets."""
    if targets.ndim == 1:
        return _of_classes(logits, targets)
    yes_or_no = _of_classes(torch.stack([0 * logits, logits], dim=2).flatten(0, 1), targets.long().flatten())
    exact = ((logits > 0) == targets.bool()).all(dim=1).float().mean().item()
    return yes_or_no._replace(top1=exact, loss=yes_or_no.loss * targets.shape[1])


def _of_classes(logits: Tensor, classes: Tensor) -> Score:
    """At the temperature, the top class's mean probability equals top-1.

    The usual choice, the temperature of least loss, leaves these networks over a point too confident.
    """
    # As if one more image had been a guess. A few images that are all right would otherwise ask for certainty.
    doubt = 1 / (len(classes) + 2)
    top1 = int((logits.argmax(dim=1) == classes).sum()) / len(classes)
    temperature = _solve(logits, lambda chances: chances.amax(dim=1), (1 - doubt) * top1 + doubt / logits.shape[1])
    # The loss is convex in 1/T, and least where the expected logit is the true class's.
    true_logit = (1 - doubt) * logits.gather(1, classes[:, None]).mean() + doubt * logits.mean()
    least_at = _solve(logits, lambda chances: (chances * logits).sum(dim=1), true_logit.item())
    return Score(top1, loss_of(logits / least_at, classes, doubt).item(), temperature, least_at)


def _solve(logits: Tensor, measure: Callable[[Tensor], Tensor], wanted: float) -> float:
    """The temperature at which the mean of `measure`, which falls as it rises, is `wanted`."""
    low, high = math.log(LOWEST_TEMPERATURE), math.log(HIGHEST_TEMPERATURE)
    for _ in range(16):
        middle = (low + high) / 2
        too_bold = measure((logits / math.exp(middle)).softmax(dim=1)).mean() > wanted
        low, high = (middle, high) if too_bold else (low, middle)
    return math.exp((low + high) / 2)

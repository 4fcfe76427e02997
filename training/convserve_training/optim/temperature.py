"""Temperature scaling: one number that makes a network's probabilities as high as its accuracy."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.05, 20


class Score(NamedTuple):
    top1: float
    loss: float  # cross-entropy at the temperature where it is least, so it judges the network and not its boldness
    temperature: float


def score(logits: Tensor, classes: Tensor) -> Score:
    """Of float [N, classes] and int64 [N]. At the temperature, the top class's mean probability equals top-1.

    The usual choice, the temperature of least loss, leaves these networks over a point too confident.
    """
    # As if one more image had been a guess. A few images that are all right would otherwise ask for certainty.
    doubt = 1 / (len(classes) + 2)
    top1 = int((logits.argmax(dim=1) == classes).sum()) / len(classes)
    temperature = _solve(logits, lambda chances: chances.amax(dim=1), (1 - doubt) * top1 + doubt / logits.shape[1])
    # The loss is convex in 1/T, and least where the expected logit is the true class's.
    true_logit = (1 - doubt) * logits.gather(1, classes[:, None]).mean() + doubt * logits.mean()
    least_at = _solve(logits, lambda chances: (chances * logits).sum(dim=1), true_logit.item())
    return Score(top1, cross_entropy(logits / least_at, classes, label_smoothing=doubt).item(), temperature)


def _solve(logits: Tensor, measure: Callable[[Tensor], Tensor], wanted: float) -> float:
    """The temperature at which the mean of `measure`, which falls as it rises, is `wanted`."""
    low, high = math.log(LOWEST_TEMPERATURE), math.log(HIGHEST_TEMPERATURE)
    for _ in range(16):
        middle = (low + high) / 2
        too_bold = measure((logits / math.exp(middle)).softmax(dim=1)).mean() > wanted
        low, high = (middle, high) if too_bold else (low, middle)
    return math.exp((low + high) / 2)

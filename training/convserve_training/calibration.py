"""Temperature scaling: one number that makes a network's probabilities as high as its accuracy."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import cross_entropy

LOWEST_TEMPERATURE, HIGHEST_TEMPERATURE = 0.05, 20


class Score(NamedTuple):
    top1: float
    loss: float  # cross-entropy at `temperature`, so it judges the network and not its boldness
    temperature: float


def score(logits: Tensor, classes: Tensor) -> Score:
    """Fit the temperature to float [N, classes] and int64 [N]."""
    # As if one more picture had been wrong. A few pictures that are all right would otherwise ask for certainty.
    doubt = 1 / (len(classes) + 2)
    wanted = (1 - doubt) * logits.gather(1, classes[:, None]).mean() + doubt * logits.mean()
    low, high = math.log(LOWEST_TEMPERATURE), math.log(HIGHEST_TEMPERATURE)
    for _ in range(16):  # the loss is convex in 1/T, and least where the expected logit is the true class's
        middle = (low + high) / 2
        too_bold = ((logits / math.exp(middle)).softmax(dim=1) * logits).sum(dim=1).mean() > wanted
        low, high = (middle, high) if too_bold else (low, middle)
    temperature = math.exp((low + high) / 2)
    loss = cross_entropy(logits / temperature, classes, label_smoothing=doubt).item()
    return Score(int((logits.argmax(dim=1) == classes).sum()) / len(classes), loss, temperature)

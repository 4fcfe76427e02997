"""A cascade whose stages run as sessions of their own, for an engine that is fastest on fixed shapes."""

import numpy as np

from convserve.imaging.decode import Pixels
from convserve.model.subgraphs import CascadeRule
from convserve.runtime.outputs import Floats, Outputs, Probabilities, Want
from convserve.runtime.session import Session


class CascadeSession(Session):
    """It answers as the cascade's graph does. The distance and the embedding are the first stage's."""

    def __init__(self, first: Session, rule: CascadeRule, second: Session) -> None:
        self._first, self._rule, self._second = first, rule, second
        self.group = first.group
        self.precision = "+".join(dict.fromkeys((first.precision, second.precision)))

    def infer(self, pixels: Pixels, want: Want = Want.ANSWER) -> Outputs:
        outputs, rule = self._first.infer(pixels, want), self._rule
        guesses = outputs.probabilities
        if Want.ANSWER in want and (unsure := margins(guesses, rule.multi_label) < rule.threshold).any():
            second = self._second.run(pixels[unsure])
            guesses[unsure] = (guesses[unsure] + second) / 2 if rule.averages else second
        return outputs


def margins(probabilities: Probabilities, multi_label: bool = False) -> Floats:
    """How sure each answer is: the lead of the likeliest class over the next, or the least lead of a yes or a no."""
    if multi_label:
        return np.asarray(np.abs(2 * probabilities - 1).min(axis=1))
    best = np.partition(probabilities, -2, axis=1)
    return np.asarray(best[:, -1] - best[:, -2])

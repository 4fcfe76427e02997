"""A cascade whose stages run as sessions of their own, for an engine that is fastest on fixed shapes."""

import numpy as np
from numpy.typing import NDArray

from convserve.imaging.decode import Pixels
from convserve.runtime.session import Probabilities, Session


class CascadeSession:
    """It answers as the cascade's graph does: by `second`, where the margin of `first` is under `threshold`."""

    def __init__(self, first: Session, threshold: float, second: Session) -> None:
        self._first, self._threshold, self._second = first, threshold, second
        self.precision = "+".join(dict.fromkeys((first.precision, second.precision)))

    def run(self, pixels: Pixels) -> Probabilities:
        probabilities = self._first.run(pixels)
        if (unsure := margins(probabilities) < self._threshold).any():
            probabilities[unsure] = self._second.run(pixels[unsure])
        return probabilities


def margins(probabilities: Probabilities) -> NDArray[np.float32]:
    """How sure each answer is: the lead of the likeliest class over the next."""
    best = np.partition(probabilities, -2, axis=1)
    return np.asarray(best[:, -1] - best[:, -2])

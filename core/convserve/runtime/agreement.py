"""Whether another device or engine computes a model as onnxruntime does on the CPU. Some do not, with no error."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from convserve.errors import DeviceError
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from convserve.runtime.session import Probabilities

SAMPLE_FOLDER = Path(__file__).parents[1] / "bundled" / "samples"
MOST_DIVERGENCE = 0.03  # nats
# A sure model hides wrong logits behind probabilities of 0 and 1, so they are also compared after softening.
_SOFTENING = 1 / 4


def sample_pixels(rule: ResizeRule) -> Pixels:
    """Real photos, as the model takes them. On noise a network takes paths that no user's image would."""
    return np.array([to_pixels(path, rule) for path in sorted(SAMPLE_FOLDER.glob("*.jpg"))])


def divergences(reference: Probabilities, outputs: Probabilities) -> NDArray[np.float32]:
    """Each image's Kullback-Leibler divergence, in nats. It moves long before a top-1 answer does."""
    terms = reference * np.log((reference + 1e-12) / (outputs + 1e-12))
    return np.asarray(np.maximum(terms.sum(axis=1), 0))


def check_agreement(run: Callable[[Pixels], Probabilities], pixels: Pixels, expected: Probabilities) -> None:
    """Raise DeviceError, with the cause, unless `run` gives about the `expected` output for `pixels`."""
    found = run(pixels)
    if found.shape != expected.shape or not np.isfinite(found).all() or found.min() < 0:
        raise DeviceError("it gives no finite probabilities for the sample images")
    apart = max(divergences(expected, found).mean(), divergences(_softened(expected), _softened(found)).mean())
    if not apart <= MOST_DIVERGENCE:
        raise DeviceError(
            f"its output for the sample images differs from onnxruntime's on the CPU by {apart:.2g} nats; "
            f"the limit is {MOST_DIVERGENCE:g}"
        )


def _softened(probabilities: Probabilities) -> Probabilities:
    odds = (probabilities + 1e-12) ** _SOFTENING
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))

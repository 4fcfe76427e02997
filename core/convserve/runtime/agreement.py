"""Whether another device or engine computes a model as onnxruntime does on the CPU. Some do not, with no error."""

from pathlib import Path

import numpy as np

from convserve.errors import DeviceError
from convserve.imaging.decode import Pixels
from convserve.imaging.preprocess import to_pixels
from convserve.model.card import ResizeRule
from convserve.runtime.outputs import Floats, Outputs, Probabilities

SAMPLE_FOLDER = Path(__file__).parents[1] / "bundled" / "samples"
MOST_DIVERGENCE = 0.03  # nats
MOST_DISTANCE_ERROR = 0.1  # as a share of the distance
LEAST_SIMILARITY = 0.95  # the cosine between two embeddings of one image
# A sure model hides wrong logits behind probabilities of 0 and 1, so they are also compared after softening.
_SOFTENING = 1 / 4


def sample_pixels(rule: ResizeRule) -> Pixels:
    """Real photos, as the model takes them. On noise a network takes paths that no user's image would."""
    return np.array([to_pixels(SAMPLE_FOLDER / f"{name}.jpg", rule) for name in ("cat", "coffee", "rocket")])


def divergences(reference: Probabilities, outputs: Probabilities, multi_label: bool = False) -> Floats:
    """Each image's Kullback-Leibler divergence, in nats. It moves long before a top-1 answer does.

    It is the generalised form, which holds for rows of any sum. With `multi_label` each label's "no" counts too.
    """
    if multi_label:
        reference, outputs = (np.hstack([rows, np.maximum(1 - rows, 0)]) for rows in (reference, outputs))
    terms = reference * np.log((reference + 1e-12) / (outputs + 1e-12)) - reference + outputs
    return np.asarray(np.maximum(terms.sum(axis=1), 0))


def check_agreement(found: Outputs, expected: Outputs) -> None:
    """Raise DeviceError, with the cause, unless what was `found` is about the same as each `expected` output."""
    for name, ours, theirs in zip(Outputs._fields, found, expected, strict=True):
        if theirs is not None and (ours is None or ours.shape != theirs.shape or not np.isfinite(ours).all()):
            raise DeviceError(f"it gives no finite {name} for the sample images")
    ours, theirs = found.probabilities, expected.probabilities
    if ours.min() < 0:
        raise DeviceError("it gives negative probabilities for the sample images")
    labels_given = np.maximum(theirs.sum(axis=1), 1)  # each label of a multi-label model adds rounding of its own
    apart = max(
        (divergences(theirs, ours) / labels_given).mean(), divergences(_softened(theirs), _softened(ours)).mean()
    )
    if not apart <= MOST_DIVERGENCE:
        raise _differs("output", f"by {apart:.2g} nats; the limit is {MOST_DIVERGENCE:g}")
    if found.distance is not None and expected.distance is not None:
        error, size = np.abs(found.distance - expected.distance).mean(), np.abs(expected.distance).mean()
        if error > MOST_DISTANCE_ERROR * size:
            raise _differs("distance", f"by {error:.2g} in {size:.2g}; the limit is {MOST_DISTANCE_ERROR:.0%}")
    if found.embedding is not None and expected.embedding is not None:
        # For lengths of 1 this is the cosine, and it also shows a wrong length.
        similarity = 1 - np.square(found.embedding - expected.embedding).sum(axis=1).mean() / 2
        if similarity < LEAST_SIMILARITY:
            raise _differs("embedding", f"with a similarity of {similarity:.2f}; the least is {LEAST_SIMILARITY:g}")


def _differs(output: str, how: str) -> DeviceError:
    return DeviceError(f"its {output} for the sample images differs from onnxruntime's on the CPU {how}")


def _softened(probabilities: Probabilities) -> Probabilities:
    odds = (probabilities + 1e-12) ** _SOFTENING
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))

"""Float weights to integers that no CPU can overflow on, chosen to change the layer's output least."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from convserve_export.graph_edits import Floats
from convserve_export.optimize.passes.calibration import Moments
from convserve_export.optimize.passes.weight_layers import WeightLayer

# x86 without VNNI adds two uint8 x int8 products in 16 bits, with saturation. 2 * 255 * 64 = 32640 always fits.
WEIGHT_LIMIT = 64
# Leaves the other half of the int32 accumulator to the products and to the bias correction.
_BIAS_LIMIT = 2**30
_BLOCK = 64


@dataclass
class Rounded:
    weight: NDArray[np.int8]
    scales: Floats  # one for each output channel
    bias: Floats


def round_layer(layer: WeightLayer, moments: Moments, input_scale: float) -> Rounded:
    """Round each output channel at its own scale, and move the mean of the error that is left into the bias."""
    groups, mean = layer.groups, moments.mean()
    filters = layer.weight.reshape(len(layer.weight), -1)
    # A filter that is almost zero would otherwise get so fine a scale that its bias overflows.
    finest = np.maximum(np.abs(layer.bias) / input_scale / _BIAS_LIMIT, 1e-12)
    scales = np.maximum(np.abs(filters).max(axis=1) / WEIGHT_LIMIT, finest).astype(np.float32)

    wanted = (filters / scales[:, None]).reshape(groups, -1, filters.shape[1]).mT
    parts = np.ascontiguousarray(wanted).reshape(*mean.shape, -1)
    whole = _round_with_feedback(parts, moments.covariance(), moments.count).reshape(wanted.shape)
    shift = (mean.reshape(groups, 1, -1) @ (wanted - whole)).ravel() * scales
    return Rounded(whole.mT.astype(np.int8).reshape(layer.weight.shape), scales, layer.bias + shift)


def _round_with_feedback(wanted: Floats, covariance: Floats, samples: int) -> Floats:
    """Round [parts, inputs, outputs] one input at a time, last first, so that each makes up for the errors so far.

    Neighbouring pixels and channels move together, so one can stand in for another. Column k of the covariance's
    Cholesky factor says how much of each error input k can take over. This is the method of GPTQ and LDLQ.
    """
    width = wanted.shape[1]
    # Few samples show correlations that are not there, so the diagonal is strengthened.
    damping = (0.02 + 0.1 * width / samples) * np.abs(covariance.diagonal(0, 1, 2)).mean(axis=1) + 1e-12
    factor = np.linalg.cholesky(covariance + damping[:, None, None] * np.eye(width, dtype=np.float32))
    feedback = np.ascontiguousarray((factor / factor.diagonal(0, 1, 2)[:, None]).mT)
    error = np.zeros_like(wanted)
    for start in reversed(range(0, width, _BLOCK)):
        end = min(start + _BLOCK, width)
        targets = wanted[:, start:end] + feedback[:, start:end, end:] @ error[:, end:]
        for k in reversed(range(start, end)):
            target = targets[:, k - start] + (feedback[:, k : k + 1, k + 1 : end] @ error[:, k + 1 : end])[:, 0]
            error[:, k] = wanted[:, k] - np.rint(target).clip(-WEIGHT_LIMIT, WEIGHT_LIMIT)
    return np.asarray(np.rint(wanted - error))

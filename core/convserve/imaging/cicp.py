"""Colour that is stated by ITU-T H.273's code points (nclx in HEIF and AVIF, cICP in PNG), converted to sRGB."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]

_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408: what a sheet of white paper measures in an HDR image
_KNEE = 0.75  # of reference white. HDR light is kept as it is below this, and rolls off toward white above it
_PQ, _HLG = 16, 18
_BLOCK_PIXELS = 1 << 16  # bounds the floating-point copies of a large image

_D65 = (0.3127, 0.3290)
_BT709 = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_SMPTE_170 = ((0.630, 0.340), (0.310, 0.595), (0.155, 0.070))
_P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_PRIMARIES = {
    5: ((0.640, 0.330), (0.290, 0.600), (0.150, 0.060)),
    6: _SMPTE_170,
    7: _SMPTE_170,
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: _P3,  # the cinema's white differs from D65, but the eye adapts to it
    12: _P3,
    22: ((0.630, 0.340), (0.295, 0.605), (0.155, 0.077)),
}


class Cicp(NamedTuple):
    """Codes that are unspecified or not listed here count as sRGB's. So does BT.709's curve, as in browsers."""

    primaries: int
    transfer: int
    full_range: bool = True

    @property
    def is_srgb(self) -> bool:
        return self.primaries not in _PRIMARIES and self.transfer not in _TO_LIGHT and self.full_range

    def to_srgb(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """[H, W, 1 or 3] samples as [H, W, 3] in sRGB."""
        signal = np.arange(256) / 255 if self.full_range else np.clip((np.arange(256) - 16) / 219, 0, 1)
        to_light = _TO_LIGHT.get(self.transfer, _srgb_to_light)(signal).astype(np.float32)
        to_xyz = _to_xyz(_PRIMARIES.get(self.primaries, _BT709))
        to_bt709 = np.linalg.solve(_to_xyz(_BT709), to_xyz).astype(np.float32)
        samples = pixels.reshape(-1, pixels.shape[2])
        result = np.empty((len(samples), 3), np.uint8)
        for start in range(0, len(samples), _BLOCK_PIXELS):
            block = samples[start : start + _BLOCK_PIXELS].T
            light = to_light[np.broadcast_to(block, (3, block.shape[1])).copy()]
            if self.transfer == _HLG:  # BT.2100's system gamma of 1.2, on its reference display of 1,000 nits
                light *= 1000 / _REFERENCE_WHITE_NITS * np.einsum("c,cn->n", to_xyz[1], light) ** 0.2
            light = np.einsum("dc,cn->dn", to_bt709, light).clip(0)  # `@` would start BLAS's threads
            if self.transfer in (_PQ, _HLG):
                light = _roll_off(light)
            result[start : start + _BLOCK_PIXELS] = np.rint(255 * _light_to_srgb(light.clip(0, 1))).T
        return result.reshape(*pixels.shape[:2], 3)


def _srgb_to_light(signal: Floats) -> Floats:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _light_to_srgb(light: Floats) -> Floats:
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def _pq_to_light(signal: Floats) -> Floats:
    """SMPTE ST 2084, with reference white at 1."""
    power = signal ** (1 / 78.84375)
    share = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    return np.asarray(share * 10_000 / _REFERENCE_WHITE_NITS)


def _hlg_to_light(signal: Floats) -> Floats:
    """ITU-R BT.2100, to the light of the scene, with its peak at 1."""
    return np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)


_TO_LIGHT: dict[int, Callable[[Floats], Floats]] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    _PQ: _pq_to_light,
    17: lambda signal: signal**2.6 * 52.37 / 48,
    _HLG: _hlg_to_light,
}


def _roll_off(light: Floats) -> Floats:
    """Scale the three channels of [3, N] alike, so that a highlight keeps its hue."""
    brightest = light.max(axis=0).clip(_KNEE)
    over = brightest - _KNEE
    return np.asarray(light * (_KNEE + over / (1 + over / (1 - _KNEE))) / brightest)


@functools.cache
def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> Floats:
    """The matrix from linear RGB to CIE XYZ."""
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    return np.asarray(columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3]))

"""Uniform grids. All is float32, and gives the kernels' bits, except for the order of sums."""

import numpy as np
from numpy.typing import NDArray

from ..kernels.array_checks import Floats
from ..kernels.uniform import (
    LARGEST_VALUE,
    TERNARY_THRESHOLD,
    Uniform,
    grid_of,
    group_length,
    unusable_value,
)


def on_levels(x: Floats, scheme: Uniform, seed: int) -> Floats:
    if x.size == 0:
        return x
    if not (np.abs(x) < LARGEST_VALUE).all():
        raise unusable_value(x.reshape(-1), 0, x.shape)
    w, grid = x.reshape(-1, group_length(scheme, x.shape)), grid_of(scheme)
    if grid in ("ternary", "binary"):
        return _by_threshold(w, ternary=grid == "ternary")
    half, peak = np.float32(2 ** (scheme.bits - 1)), np.abs(w).max(1, keepdims=True)
    if grid == "symmetric":
        top = np.float32(half - 1)
        factor = top * (1 / peak)
        q = np.clip(_rounded(w * factor, scheme.rounding, seed), -top, top)
        return np.where(np.isfinite(factor), q * peak / top + np.float32(0), w)
    if grid == "full":
        step, origin, lowest = peak / half, np.zeros_like(peak), -half
    else:
        low, high = w.min(1, keepdims=True), w.max(1, keepdims=True)
        step = (high - low) / np.float32(2 * half)
        origin, lowest = np.rint(low / step) * step + np.float32(0), np.float32(0)
    highest = np.float32(lowest + 2 * half - 1)
    q = np.clip(_rounded((w - origin) / step, scheme.rounding, seed), lowest, highest)
    return np.where(step > 0, q * step + origin, w)


def _by_threshold(w: Floats, *, ternary: bool) -> Floats:
    magnitudes = np.abs(w)
    level = magnitudes.mean(1, np.float64, keepdims=True).astype(np.float32)
    above = magnitudes > (TERNARY_THRESHOLD * level if ternary else 0)
    if ternary:
        total = (magnitudes * above).sum(1, np.float64, keepdims=True)
        level = (total / np.maximum(above.sum(1, keepdims=True), 1)).astype(np.float32)
    return np.where(level > 0, np.where(above, np.copysign(level, w), np.float32(0)), w)


def _rounded(v: Floats, rounding: str, seed: int) -> Floats:
    nearest: Floats = np.rint(v)
    if rounding == "nearest_away":
        return np.where(np.abs(v - nearest) == 0.5, v + np.copysign(np.float32(0.5), v), nearest)
    if rounding == "stochastic":
        nearest = np.rint(v + _noise(seed, v.size).reshape(v.shape))
    return nearest


def _noise(seed: int, count: int) -> Floats:
    """Return noise. 8 counters give 16 values: their hashes' low, then high halves."""
    counters = np.arange(-(-count // 16) * 8, dtype=np.uint64).reshape(-1, 8)
    keys = _split_mix(_split_mix(np.array([seed], np.uint64)) + (counters >> 32))
    words = counters.astype(np.uint32) + keys.astype(np.uint32)
    words ^= words >> 16
    words *= np.uint32(0x7FEB352D)
    words ^= (keys >> 32).astype(np.uint32)
    words ^= words >> 15
    words *= np.uint32(0x846CA68B)
    words ^= words >> 16
    fields = np.stack([words & 0xFFFF, words >> 16], axis=1).reshape(-1)
    return np.asarray((fields[:count] + 0.5) / 65536 - 0.5, np.float32)


def _split_mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    z = z + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ z >> 31)

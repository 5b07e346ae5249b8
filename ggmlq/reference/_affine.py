"""The search for y = scale * code + offset: lay trial grids over the range, round, and fit both."""

from typing import NamedTuple

import numpy as np

from ._layouts import Fields
from ._search_tools import (
    F16_MAX,
    Array,
    Ladder,
    Trials,
    Weights,
    block_total,
    least,
    ratio,
    storable,
    storable_super_scale,
    total,
    values_of,
)

# Which closest multiplier of d, and then of the minimum, each neighbour takes.
_NEIGHBOURS = ((0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (3, 0), (2, 1), (0, 2), (4, 0), (1, 2))


class AffineEffort(NamedTuple):
    widths: Trials
    shifts: Trials
    refits: int
    top_margins: Trials
    neighbours: int


class _Fitter:
    def __init__(self, weights: Weights, top_code: int, positive_offsets: bool) -> None:
        self.weights, self.top_code, self.positive_offsets = weights, top_code, positive_offsets

    def mean(self, values: Array) -> Array:
        return total(self.weights.w * values) / total(self.weights.w)

    def codes_on(self, scale: Array, offset: Array) -> Array:
        return np.clip(np.rint(ratio(self.weights.x - offset, scale)), 0, self.top_code)

    def best_grid(self, codes: Array) -> tuple[Array, Array]:
        varied = codes.min(axis=-1, keepdims=True) < codes.max(axis=-1, keepdims=True)
        scale = varied * np.maximum(self.weights.best_scale(codes - self.mean(codes)), 0)
        offset = self.mean(self.weights.x - scale * codes)
        allowed = self.positive_offsets | (offset <= 0)
        return np.where(allowed, scale, self.weights.best_scale(codes)), np.where(
            allowed, offset, 0
        )

    def judged(self, codes: Array) -> tuple[Array, Array]:
        scale, offset = self.best_grid(codes)
        return self.weights.error(scale * codes + offset), codes

    def best_codes(self, effort: AffineEffort) -> Array:
        x = self.weights.x
        lo, hi = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
        lo = lo if self.positive_offsets else np.minimum(lo, 0)
        position = ratio(x - (lo + hi) / 2, hi - lo)
        best = least(
            self.judged(
                np.clip(np.rint(position * width + self.top_code / 2 + shift), 0, self.top_code)
            )
            for width in values_of(effort.widths)
            for shift in values_of(effort.shifts)
        )
        for _ in range(effort.refits):
            best = least([best, self.judged(self.codes_on(*self.best_grid(best[1])))])
        return best[1]


def search_affine(
    weights: Weights, top_code: int, ladder: Ladder | None, effort: AffineEffort
) -> Fields:
    """Without a ladder, y = d * q + m. With one, y = (d * c) * q - m * n."""
    fitter = _Fitter(weights, top_code, positive_offsets=ladder is None)
    codes = fitter.best_codes(effort)
    scales, offsets = fitter.best_grid(codes)
    if ladder is None:
        m = storable(offsets)
        d = storable(weights._replace(x=weights.x - m).best_scale(codes))
        return {"d": d, "m": m, "q": fitter.codes_on(d, m)}
    limit = F16_MAX / ladder.highest // 4 * 4

    def neighbour(d: Array, m: Array, ranks: tuple[int, int], reround: bool) -> tuple[Array, ...]:
        c = ladder.closest(ratio(scales, d), ranks[0])
        n = ladder.closest(ratio(fitter.mean(d * c * codes - weights.x), m), ranks[1])
        q = fitter.codes_on(d * c, -m * n) if reround else codes
        return weights.error(d * c * q - m * n), c, n, q

    def judged(d: Array, m: Array) -> tuple[Array, Array, Array]:
        closest = least(neighbour(d, m, ranks, False) for ranks in _NEIGHBOURS[:2])
        return block_total(closest[0]), d, m

    def trial_scales(values: Array) -> list[Array]:
        top = np.maximum(values, 0).max(axis=1, keepdims=True)
        return [
            storable_super_scale(top / (ladder.highest - k), limit)
            for k in values_of(effort.top_margins)
        ]

    minima = trial_scales(-offsets)
    d = least(judged(trial, minima[0]) for trial in trial_scales(scales))[1]
    m = least(judged(d, trial) for trial in minima)[2]
    tried = _NEIGHBOURS[: effort.neighbours or 2]
    error, c, n, codes = least(neighbour(d, m, ranks, effort.neighbours > 0) for ranks in tried)
    _, d, m = least([(block_total(error), d, m), _refit_both(weights, c * codes, n, limit)])
    return {"d": d, "m": m, "c": c, "n": n, "q": fitter.codes_on(d * c, -m * n)}


def _refit_both(
    weights: Weights, levels: Array, n: Array, limit: float
) -> tuple[Array, Array, Array]:
    """Least squares for y = d * levels - m * n."""

    def dot(a: Array, b: Array) -> Array:
        return block_total(weights.w * a * b)

    apart = levels - n * ratio(dot(levels, n), dot(n, n))
    d = storable(np.maximum(ratio(dot(apart, weights.x), dot(apart, apart)), 0), limit)
    m = storable(np.maximum(ratio(dot(d * levels - weights.x, n), dot(n, n)), 0), limit)
    return block_total(weights.error(d * levels - m * n)), d, m

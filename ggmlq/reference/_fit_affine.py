"""The fit for y = scale * code + offset: lay trial grids over the range, round, and fit both."""

from typing import TYPE_CHECKING

import numpy as np

from ._search_tools import (
    F16_MAX,
    Array,
    Fit,
    Ladder,
    Objective,
    SearchedFormat,
    block_total,
    least,
    ratio,
    storable,
    storable_super_scale,
    total,
    values_of,
)

if TYPE_CHECKING:
    from ..kernels._kernels import TrialPlan

# Which closest multiplier of d, and then of the minimum, each neighbour takes.
_NEIGHBOURS = ((0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (3, 0), (2, 1), (0, 2), (4, 0), (1, 2))


class _Fitter:
    def __init__(self, weights: Objective, top_code: int, positive_offsets: bool) -> None:
        self.weights, self.top_code, self.positive_offsets = weights, top_code, positive_offsets

    def mean(self, values: Array) -> Array:
        return total(self.weights.w * values) / total(self.weights.w)

    def codes_on(self, scale: Array, offset: Array) -> Array:
        return np.clip(np.rint(ratio(self.weights.x - offset, scale)), 0, self.top_code)

    def best_grid(self, codes: Array) -> tuple[Array, Array]:
        """Return the least-squares scale and offset for these codes."""
        varied = codes.min(axis=-1, keepdims=True) < codes.max(axis=-1, keepdims=True)
        slope = self.weights.best_scale(codes - self.mean(codes))
        scale = np.where(varied, np.maximum(slope, 0), 0)
        offset = self.mean(self.weights.x - scale * codes)
        if self.positive_offsets:
            return scale, offset
        return np.where(offset > 0, self.weights.best_scale(codes), scale), np.minimum(offset, 0)

    def storable_grid(self, codes: Array) -> tuple[Array, Array]:
        """Return a block's fp16 scale and offset. The scale makes up for the offset's rounding."""
        offset = storable(self.best_grid(codes)[1])
        return storable(self.weights._replace(x=self.weights.x - offset).best_scale(codes)), offset

    def judged(self, codes: Array) -> tuple[Array, Array]:
        scale, offset = self.best_grid(codes)
        if self.positive_offsets and self.weights.lopsided.any():
            scale, offset = np.where(
                self.weights.lopsided, self.storable_grid(codes), (scale, offset)
            )
        return self.weights.error(scale * codes + offset), codes

    def best_codes(self, plan: "TrialPlan") -> Array:
        x = self.weights.x
        lo, hi = x.min(axis=-1, keepdims=True), x.max(axis=-1, keepdims=True)
        if not self.positive_offsets:
            lo = np.minimum(lo, 0)
        from_middle = ratio(x - (lo + hi) / 2, hi - lo)

        def trial(width: float, shift: float) -> tuple[Array, Array]:
            position = from_middle * width + self.top_code / 2 + shift
            return self.judged(np.clip(np.rint(position), 0, self.top_code))

        error, codes = least(
            trial(width, shift)
            for width in values_of(plan["widths"])
            for shift in values_of(plan["shifts"])
        )
        for _ in range(plan["refits"]):
            rounded_again = self.codes_on(*self.best_grid(codes))
            error, codes = least([(error, codes), self.judged(rounded_again)])
        return codes


def fit_affine(weights: Objective, searched: SearchedFormat, plan: "TrialPlan") -> Fit:
    """Fit y = d * q + m, or y = (d * c) * q - m * n if the format has multipliers."""
    ladder = searched.multipliers
    fitter = _Fitter(weights, int(searched.levels[-1]), positive_offsets=ladder is None)
    codes = fitter.best_codes(plan)
    if ladder is not None:
        return _fit_multipliers(fitter, codes, ladder, plan)
    d, m = fitter.storable_grid(codes)
    return Fit({"d": d, "m": m}, scale=d, offset=m)


def _fit_multipliers(fitter: _Fitter, codes: Array, ladder: Ladder, plan: "TrialPlan") -> Fit:
    weights = fitter.weights
    scales, offsets = fitter.best_grid(codes)
    limit = F16_MAX / ladder.highest // 4 * 4  # GPU kernels form d * c and m * n in fp16

    def best_neighbour(d: Array, m: Array, count: int, round_again: bool) -> tuple[Array, ...]:
        """Return the error, c, n and codes of the best nearby multipliers."""
        candidates = []
        for c_rank, n_rank in _NEIGHBOURS[:count]:
            c = ladder.closest(ratio(scales, d), c_rank)
            n = ladder.closest(ratio(fitter.mean(d * c * codes - weights.x), m), n_rank)
            q = fitter.codes_on(d * c, -m * n) if round_again else codes
            candidates.append((weights.error(d * c * q - m * n), c, n, q))
        return least(candidates)

    def loss(d: Array, m: Array) -> Array:
        error, *_ = best_neighbour(d, m, count=2, round_again=False)
        return block_total(error)

    def super_scales(values: Array) -> list[Array]:
        top = np.maximum(values, 0).max(axis=1, keepdims=True)
        multipliers = [ladder.highest - margin for margin in values_of(plan["top_margins"])]
        return [storable_super_scale(top / multiplier, limit) for multiplier in multipliers]

    minima = super_scales(-offsets)
    _, d = least((loss(trial, minima[0]), trial) for trial in super_scales(scales))
    _, m = least((loss(d, trial), trial) for trial in minima)
    if plan["neighbours"]:
        error, c, n, q = best_neighbour(d, m, plan["neighbours"], round_again=True)
    else:
        error, c, n, q = best_neighbour(d, m, count=2, round_again=False)
    _, d, m = least([(block_total(error), d, m), _refit_both(weights, c * q, n, limit)])
    return Fit({"d": d, "m": m, "c": c, "n": n}, scale=d * c, offset=-m * n)


def _refit_both(
    weights: Objective, levels: Array, n: Array, limit: float
) -> tuple[Array, Array, Array]:
    """Return the error, d and m of the least-squares fit of y = d * levels - m * n."""

    def dot(a: Array, b: Array) -> Array:
        return block_total(weights.w * a * b)

    apart = levels - n * ratio(dot(levels, n), dot(n, n))
    d = storable(np.maximum(ratio(dot(apart, weights.x), dot(apart, apart)), 0), limit)
    m = storable(np.maximum(ratio(dot(d * levels - weights.x, n), dot(n, n)), 0), limit)
    return block_total(weights.error(d * levels - m * n)), d, m

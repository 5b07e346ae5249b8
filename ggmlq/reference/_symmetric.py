"""The search for y = scale * level: send the peak to each trial level, round, and fit the scale."""

from typing import NamedTuple

import numpy as np

from ._layouts import Fields
from ._search_tools import (
    Array,
    Ladder,
    Trials,
    Weights,
    least,
    pick_along,
    ratio,
    storable,
    values_of,
)


class SymmetricEffort(NamedTuple):
    peaks: Trials
    opposite_peaks: Trials
    refits: int
    top_multipliers: Trials
    rungs: int


def search_symmetric(
    weights: Weights, grid: Array, ladder: Ladder | None, effort: SymmetricEffort
) -> Fields:
    """`grid` lists the levels. Without a ladder, each sub-block has its own d."""
    x = weights.x

    def codes_near(t: Array) -> Array:
        return np.asarray(np.searchsorted((grid[1:] + grid[:-1]) / 2, t))

    def trial(inverse: Array) -> tuple[Array, Array]:
        levels = grid[codes_near(x * inverse)]
        return weights.error(weights.best_scale(levels) * levels), levels

    def anchored(stretch: float) -> tuple[Array, Array]:
        """The heaviest weight exactly on a level, unless that grid would erase the others."""
        anchor, usual = weights.heaviest(), grid[0] * per_peak
        inverse = ratio(grid[codes_near(anchor * usual * stretch)], anchor)
        error, levels = trial(np.clip(inverse, -1.5 * np.abs(usual), 1.5 * np.abs(usual)))
        return np.where(weights.dominated, error, np.inf), levels

    per_peak = ratio(1, pick_along(x, np.abs(x).argmax(axis=-1)))
    best = least(
        trial(peak * per_peak)
        for peak in values_of(effort.peaks) + values_of(effort.opposite_peaks)
    )
    if weights.dominated.any():
        best = least([best, *map(anchored, (0.7, 1.3, -0.7, -1.3))])
    for _ in range(effort.refits):
        best = least([best, trial(ratio(1, weights.best_scale(best[1])))])
    scales = weights.best_scale(best[1])
    if ladder is None:
        d = storable(scales)
        return {"d": d, "q": codes_near(ratio(x, d))}

    def on_rung(rank: int) -> tuple[Array, Array, Array]:
        c = ladder.closest(ratio(scales, d), rank)
        levels = grid[codes_near(ratio(x, d * c))]
        return weights.error(d * c * levels), c, levels

    d = weights.choose_super_scale(scales, best[1], ladder, effort.top_multipliers)
    _, c, levels = least(map(on_rung, range(max(effort.rungs, 1))))
    if effort.rungs:
        d = weights.refit_super_scale(c * levels)
    return {"d": d, "c": c, "q": codes_near(ratio(x, d * c))}

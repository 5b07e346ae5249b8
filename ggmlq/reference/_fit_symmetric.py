"""The fit for y = scale * level: send the peak to each trial level, round, and fit the scale."""

from typing import TYPE_CHECKING

import numpy as np

from ._rounding import nearest_codes
from ._search_formats import Fit, SearchedFormat
from ._search_tools import Array, Weights, least, pick_along, ratio, storable, values_of

if TYPE_CHECKING:
    from ..encoding._kernels import TrialPlan

_ANCHOR_STRETCHES = (0.7, 1.3, -0.7, -1.3)


def fit_symmetric(weights: Weights, searched: SearchedFormat, plan: "TrialPlan") -> Fit:
    grid, ladder = searched.levels, searched.multipliers
    fitted_levels = _best_levels(weights, searched, plan)
    scales = weights.best_scale(fitted_levels)
    if ladder is None:
        d = storable(scales)
        return Fit({"d": d}, scale=d)
    d = weights.choose_super_scale(scales, fitted_levels, ladder, plan["top_multipliers"])

    def on_rung(rank: int) -> tuple[Array, Array, Array]:
        c = ladder.closest(ratio(scales, d), rank)
        levels = grid[nearest_codes(weights.x, grid, d * c)]
        return weights.error(d * c * levels), c, levels

    c, levels = ladder.closest(ratio(scales, d)), fitted_levels
    if plan["rungs"]:
        _, c, levels = least(on_rung(rank) for rank in range(plan["rungs"]))
    d = weights.refit_super_scale(c * levels)
    return Fit({"d": d, "c": c}, scale=d * c)


def _best_levels(weights: Weights, searched: SearchedFormat, plan: "TrialPlan") -> Array:
    """Those with the least error at their own best scale."""
    grid = searched.levels
    peak = pick_along(weights.x, np.abs(weights.x).argmax(axis=-1))

    def trial(scale: Array) -> tuple[Array, Array]:
        levels = grid[nearest_codes(weights.x, grid, scale)]
        best = weights.best_scale(levels)
        if searched.multipliers is None:  # a lopsided block's error is mostly its scale's rounding
            best = np.where(weights.lopsided, storable(best), best)
        return weights.error(best * levels), levels

    def anchored(stretch: float) -> tuple[Array, Array]:
        """The heaviest weight exactly on a level, unless that grid would erase the others."""
        anchor, usual = weights.heaviest(), peak / grid[0]
        level = grid[nearest_codes(anchor * stretch, grid, usual)]
        finest = ratio(1.5, np.abs(usual))
        inverse = np.clip(ratio(level, anchor), -finest, finest)
        error, levels = trial(ratio(1, inverse))
        return np.where(weights.lopsided, error, np.inf), levels

    peak_levels = values_of(plan["peaks"]) + values_of(plan["opposite_peaks"])
    error, levels = least(trial(peak / level) for level in peak_levels)
    if weights.lopsided.any():
        error, levels = least([(error, levels), *map(anchored, _ANCHOR_STRETCHES)])
    for _ in range(plan["refits"]):
        error, levels = least([(error, levels), trial(weights.best_scale(levels))])
    return levels

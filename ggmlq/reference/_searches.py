"""The searches: fit the scales, then round. Their tuned constants are the kernels' own."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..kernels import _kernels
from ..kernels.array_checks import Floats
from ..qtype import QType
from ._decoding import CODEBOOK_UNITS, entries_of
from ._fit_affine import fit_affine
from ._fit_codebook import fit_codebook
from ._fit_exact import with_exact_fits
from ._layouts import Fields
from ._search_tools import (
    SEARCHED_FORMATS,
    Array,
    Fit,
    GridKind,
    Objective,
    SearchedFormat,
    least,
    nearest_codes,
    pick_along,
    ratio,
    storable,
    values_of,
)

if TYPE_CHECKING:
    from ..kernels._kernels import TrialPlan

_ANCHOR_STRETCHES = (0.7, 1.3, -0.7, -1.3)
_F16_OVERFLOW = 65520.0
_STORED_PLUS_32 = (QType.Q3_K, QType.IQ4_XS)


def fit(x: Floats, qtype: QType, importance: Floats | None, effort: int) -> Fit:
    """Fit the grids of `x`, which has a block to a row. A codebook's fit includes its entries."""
    searched, tuning = SEARCHED_FORMATS[qtype], _kernels.tuning(qtype)
    emphasis = tuning["emphasis"] if importance is None else tuning["emphasis_with_importance"]
    # Less would vanish from the float32 sums of the codebook kernels.
    least_share = 2.0**-20 if searched.kind is GridKind.CODEBOOK else 0
    weights = Objective.of(x, importance, searched.span, emphasis, least_share)
    if searched.kind is GridKind.CODEBOOK:
        return fit_codebook(weights, qtype, tuning, effort)
    fit_usually = fit_affine if searched.kind is GridKind.AFFINE else _fit_symmetric
    usual = fit_usually(weights, searched, tuning["efforts"][effort])
    plain = np.ones(x.shape) if importance is None else importance
    fitted = with_exact_fits(weights.x, plain.reshape(weights.x.shape), searched, usual)
    if qtype in _STORED_PLUS_32:
        fitted.fields["c"] = fitted.fields["c"] + 32
    return fitted


def encode(x: Floats, qtype: QType, importance: Floats | None, effort: int) -> Fields:
    searched, fitted = SEARCHED_FORMATS[qtype], fit(x, qtype, importance, effort)
    fields = dict(fitted.fields)
    if searched.kind is not GridKind.CODEBOOK:
        sub_blocks = x.reshape(len(x), -1, searched.span)
        fields["q"] = nearest_codes(sub_blocks, searched.levels, fitted.scale, fitted.offset)
    return {name: values.reshape(len(x), -1) for name, values in fields.items()}


def holds(x: Floats, qtype: QType) -> NDArray[np.bool_]:
    """Say for each block whether its weights are within the format's reach."""
    searched = SEARCHED_FORMATS[qtype]
    ladder = searched.multipliers
    if ladder is None and searched.kind is GridKind.AFFINE:
        lo, widest = x.min(axis=1), _F16_OVERFLOW * float(searched.levels[-1])
        return np.asarray((np.abs(lo) < _F16_OVERFLOW) & (x.max(axis=1) - lo < widest))
    if ladder is None:
        limit = _F16_OVERFLOW * -float(searched.levels[0])
    elif searched.kind is GridKind.AFFINE:
        limit = _F16_OVERFLOW
    elif searched.kind is GridKind.SYMMETRIC:
        limit = searched.largest_d * ladder.lowest * float(searched.levels[0])
    else:
        top_level = CODEBOOK_UNITS.get(qtype.name, 1) * float(entries_of(qtype).max())
        limit = searched.largest_d * ladder.highest * top_level
    return np.asarray(np.abs(x).max(axis=1) < np.float32(limit))


def _fit_symmetric(weights: Objective, searched: SearchedFormat, plan: "TrialPlan") -> Fit:
    """Fit y = scale * level: send the peak to each trial level, round, and fit the scale."""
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


def _best_levels(weights: Objective, searched: SearchedFormat, plan: "TrialPlan") -> Array:
    """Return the trial levels with the least error at their own best scale."""
    grid = searched.levels
    peak = pick_along(weights.x, np.abs(weights.x).argmax(axis=-1))

    def trial(scale: Array) -> tuple[Array, Array]:
        levels = grid[nearest_codes(weights.x, grid, scale)]
        best = weights.best_scale(levels)
        if searched.multipliers is None:  # a lopsided block's error is mostly its scale's rounding
            best = np.where(weights.lopsided, storable(best), best)
        return weights.error(best * levels), levels

    def anchored(stretch: float) -> tuple[Array, Array]:
        """Put the heaviest weight exactly on a level, unless that grid would erase the others."""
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

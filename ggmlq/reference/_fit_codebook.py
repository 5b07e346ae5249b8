"""The fit for groups of weights in a codebook: the exactly nearest entries at a few scales."""

from typing import TYPE_CHECKING

import numpy as np

from ..qtype import QType
from ._decoding import CODEBOOK_UNITS, IQ1_SHIFT, SHIFT_SPANS, entries_of
from ._rounding import entry_fields, nearest_entries, nearest_entries_and_shifts, take_signs
from ._search_formats import SEARCHED_FORMATS, Fit
from ._search_tools import Array, Weights, least, ratio, total, values_of

if TYPE_CHECKING:
    from ..encoding._kernels import TrialPlan, Tuning


def fit_codebook(weights: Weights, qtype: QType, tuning: "Tuning", effort: int) -> Fit:
    """The multipliers are judged on their entries, so the fields include those."""
    searched, plan = SEARCHED_FORMATS[qtype], tuning["efforts"][effort]
    ladder, unit = searched.multipliers, CODEBOOK_UNITS.get(qtype.name, 1)
    assert ladder is not None
    negative = None
    if qtype not in SHIFT_SPANS:
        weights, negative = take_signs(weights, qtype)
    fitted_levels = unit * _best_levels(weights, qtype, _guess_scale(weights, qtype, tuning), plan)
    scales = np.maximum(weights.best_scale(fitted_levels), 0)
    d = weights.choose_super_scale(scales, fitted_levels, ladder, plan["top_multipliers"])
    d = np.minimum(d, searched.largest_d)

    def on_rung(rank: int) -> tuple[Array, ...]:
        c = ladder.closest(ratio(scales, d), rank)
        entries = nearest_entries_and_shifts(weights, qtype, d * c * unit)
        return weights.error(d * c * unit * entries.levels), c, *entries

    _, c, levels, indices, lowered = least(on_rung(rank) for rank in range(plan["rungs"]))
    d = np.maximum(weights.refit_super_scale(c * unit * levels, searched.largest_d), 0)
    flags = lowered if negative is None else negative
    fields = {"d": d, "c": c // 2, **entry_fields(indices, flags, qtype)}
    scale = d * c * unit
    if qtype is QType.IQ1_S:  # the shift belongs to the sub-block, so it is part of the grid
        return Fit(fields, scale, offset=scale * np.where(lowered[..., :1], -IQ1_SHIFT, IQ1_SHIFT))
    return Fit(fields, scale)


def _guess_scale(weights: Weights, qtype: QType, tuning: "Tuning") -> Array:
    rms = np.sqrt(total(weights.w * weights.x**2) / total(weights.w))
    peak = np.abs(weights.x).max(axis=-1, keepdims=True)
    guess: Array = tuning["scale_per_rms"] * rms + tuning["scale_per_peak"] * peak
    # The kernels count the shifted formats' levels in shifts.
    return guess / IQ1_SHIFT if qtype in SHIFT_SPANS else guess


def _best_levels(weights: Weights, qtype: QType, guess: Array, plan: "TrialPlan") -> Array:
    """Those with the least error at their own best scale."""
    shifted = qtype in SHIFT_SPANS
    anchored = shifted & weights.dominated.any(axis=1, keepdims=True)

    def scale_of(levels: Array) -> Array:
        return np.maximum(weights.best_scale(levels), 0)

    def trial(scale: Array) -> tuple[Array, Array]:
        """The shift barely moves the best scale, unless one weight dominates."""
        levels = nearest_entries(weights, qtype, scale).levels
        if anchored.any():
            with_shifts = nearest_entries_and_shifts(weights, qtype, scale)
            levels = np.where(anchored, with_shifts.levels, levels)
        return weights.error(scale_of(levels) * levels), levels

    error, levels = least(trial(guess * factor) for factor in values_of(plan["scales"]))
    for _ in range(plan["refits"]):
        error, levels = least([(error, levels), trial(scale_of(levels))])
    if anchored.any():  # the heaviest weight on the smallest level
        rival_error, rival_levels = trial(np.abs(weights.heaviest()) / IQ1_SHIFT)
        levels = np.where(anchored & (rival_error < error), rival_levels, levels)
    if not shifted:  # equal magnitudes fit entry 0, at a scale beyond the trials
        lo, hi = weights.x.min(axis=-1, keepdims=True), weights.x.max(axis=-1, keepdims=True)
        levels = np.where(hi < 1.25 * lo, entries_of(qtype)[0, 0], levels)
    return levels

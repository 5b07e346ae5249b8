"""The fit for groups of weights in a codebook: the nearest entries at a few scales.

The kernels round the entries' errors to nine bits, so now and then they take the runner-up.
"""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..qtype import QType
from ._decoding import CODEBOOK_UNITS, IQ1_SHIFT, SHIFT_SPANS, entries_of
from ._search_tools import (
    SEARCHED_FORMATS,
    Array,
    Fit,
    Objective,
    block_total,
    entry_fields,
    least,
    nearest_entries,
    nearest_entries_and_shifts,
    ratio,
    storable,
    storable_super_scale,
    take_signs,
    total,
    values_of,
)

if TYPE_CHECKING:
    from ..kernels._kernels import TrialPlan, Trials, Tuning

_ON_GRID_ERROR = 2.0**-14  # squared, and relative to a sub-block's energy; bfloat16 is within it


def fit_codebook(weights: Objective, qtype: QType, tuning: "Tuning", effort: int) -> Fit:
    """Fit the scales and the entries together, since multipliers are judged on their entries."""
    searched, plan = SEARCHED_FORMATS[qtype], tuning["efforts"][effort]
    ladder, unit = searched.multipliers, CODEBOOK_UNITS.get(qtype.name, 1)
    assert ladder is not None
    negative = None
    if qtype not in SHIFT_SPANS:
        weights, negative = take_signs(weights, qtype)
    trials = _trial_levels(weights, qtype, _guess_scale(weights, qtype, tuning), plan)
    d, ideals = _choose_scales(weights, qtype, [unit * levels for levels in trials], plan)
    exact = _find_exact_scales(weights.x, qtype)
    d, ideals = np.where(exact.found, exact.d, d), np.where(exact.found, exact.multipliers, ideals)
    weights = weights._replace(w=np.where(exact.found, 1, weights.w))

    def near_rung(rank: int) -> tuple[Array, ...]:
        """Return the entries at that rung, with the multiplier that suits them."""
        entries = nearest_entries_and_shifts(
            weights, qtype, d * ladder.closest(ideals, rank) * unit
        )
        c = ladder.closest(weights.best_scale(d * unit * entries.levels))
        return weights.error(d * c * unit * entries.levels), c, *entries

    _, c, levels, indices, lowered = least(near_rung(rank) for rank in range(plan["rungs"]))
    d = np.maximum(weights.refit_super_scale(c * unit * levels, searched.largest_d), 0)
    flags = lowered if negative is None else negative
    fields = {"d": d, "c": c // 2, **entry_fields(indices, flags, qtype)}
    scale = d * c * unit
    if qtype is QType.IQ1_S:  # the shift belongs to the sub-block, so it is part of the grid
        return Fit(fields, scale, offset=scale * np.where(lowered[..., :1], -IQ1_SHIFT, IQ1_SHIFT))
    return Fit(fields, scale)


def _guess_scale(weights: Objective, qtype: QType, tuning: "Tuning") -> Array:
    rms = np.sqrt(total(weights.w * weights.x**2) / total(weights.w))
    peak = np.abs(weights.x).max(axis=-1, keepdims=True)
    guess: Array = tuning["scale_per_rms"] * rms + tuning["scale_per_peak"] * peak
    # The kernels count the shifted formats' levels in shifts.
    return guess / IQ1_SHIFT if qtype in SHIFT_SPANS else guess


def _scale_of(weights: Objective, levels: Array) -> Array:
    return np.maximum(weights.best_scale(levels), 0)


def _best_of(weights: Objective, trials: list[Array]) -> Array:
    """Return the trial levels with the least error at their own best scale."""
    _, best = least((weights.error(_scale_of(weights, q) * q), q) for q in trials)
    return best


def _trial_levels(weights: Objective, qtype: QType, guess: Array, plan: "TrialPlan") -> list[Array]:
    """Return each trial's levels, which are zeros where it does not apply."""
    shifted = qtype in SHIFT_SPANS
    dominated = weights.dominated.any(axis=1, keepdims=True)

    def trial(scale: Array) -> Array:
        """Return the levels at a scale. The shift matters only if one weight dominates."""
        levels = nearest_entries(weights, qtype, scale).levels
        if shifted and dominated.any():
            with_shifts = nearest_entries_and_shifts(weights, qtype, scale)
            levels = np.where(dominated, with_shifts.levels, levels)
        return levels

    trials = [~dominated * trial(guess * factor) for factor in values_of(plan["scales"])]
    if dominated.any():
        trials += [dominated * trial(guess * factor) for factor in values_of(plan["wider_scales"])]
    for _ in range(plan["refits"]):
        trials.append(trial(_scale_of(weights, _best_of(weights, trials))))
    if not shifted:  # equal magnitudes fit entry 0, at a scale beyond the trials
        lo, hi = weights.x.min(axis=-1, keepdims=True), weights.x.max(axis=-1, keepdims=True)
        trials.append((hi < 1.25 * lo) * np.full(weights.x.shape, entries_of(qtype)[0, 0]))
    elif dominated.any():  # the heaviest weight on the smallest level
        trials.append(dominated * trial(np.abs(weights.heaviest()) / IQ1_SHIFT))
    return trials


def _choose_scales(
    weights: Objective, qtype: QType, trials: list[Array], plan: "TrialPlan"
) -> tuple[Array, Array]:
    """Return d, and for each sub-block the unrounded multiplier that is best once rounded."""
    searched, best = SEARCHED_FORMATS[qtype], _best_of(weights, trials)
    ladder, dominated = searched.multipliers, weights.dominated.any(axis=1, keepdims=True)
    assert ladder is not None
    top = _scale_of(weights, best).max(axis=1, keepdims=True)

    def best_rounded(rivals: list[Array], d: Array) -> tuple[Array, ...]:
        """Return the best rival's error, and its unrounded multiplier."""
        ideals = [ratio(_scale_of(weights, levels), d) for levels in rivals]
        return least(
            (weights.error(d * ladder.closest(ideal) * levels), ideal)
            for ideal, levels in zip(ideals, rivals, strict=True)
        )

    def super_scale(rivals: list[Array], tops: "Trials") -> Array:
        tried = (storable_super_scale(top / multiplier) for multiplier in values_of(tops))
        return least((block_total(best_rounded(rivals, d)[0]), d) for d in tried)[1]

    d = super_scale([best], plan["top_multipliers"])
    if dominated.any():
        d = np.where(dominated, super_scale(trials, plan["wider_tops"]), d)
    d = np.minimum(d, searched.largest_d)
    return d, best_rounded(trials, d)[1]


class _ExactScales(NamedTuple):
    found: Array  # for each block; the rest means nothing where this is false
    d: Array
    multipliers: Array


def _find_exact_scales(x: Array, qtype: QType) -> _ExactScales:
    """Find the scales of blocks that the format holds exactly, such as its own output.

    `x` holds magnitudes, unless the format is shifted.
    """
    levels = np.unique(entries_of(qtype))
    magnitudes = np.unique(np.abs(levels + IQ1_SHIFT * (qtype in SHIFT_SPANS)))
    # Of more weights than there are magnitudes, two must share one.
    first_of_runs = np.abs(x.reshape(len(x), -1, 32)[..., : len(magnitudes) + 1])
    repeats = (np.diff(np.sort(first_of_runs)) == 0).any(axis=-1).all(axis=1)
    suspects = repeats & (x != 0).all(axis=(1, 2))
    errors, d = np.full((len(x), 1, 1), np.inf), np.zeros((len(x), 1, 1))
    multipliers = np.zeros((*x.shape[:2], 1))
    if suspects.any():
        errors[suspects], d[suspects], multipliers[suspects] = _closest_grid(
            x[suspects], qtype, magnitudes
        )
    return _ExactScales(errors < _ON_GRID_ERROR, d, multipliers)


def _closest_grid(x: Array, qtype: QType, magnitudes: Array) -> tuple[Array, ...]:
    """Return the worst sub-block's error, d and the multipliers of the closest grid."""
    searched, weights = SEARCHED_FORMATS[qtype], Objective(x, np.ones_like(x))
    ladder, peaks = searched.multipliers, np.abs(x).max(axis=-1, keepdims=True)
    assert ladder is not None
    unit = CODEBOOK_UNITS.get(qtype.name, 1)
    fits = [unit * nearest_entries_and_shifts(weights, qtype, peaks / m).levels for m in magnitudes]
    scales = [weights.best_scale(levels) for levels in fits]

    def with_super_scale(d: Array) -> tuple[Array, ...]:
        rungs = [ladder.closest(ratio(scale, d)) for scale in scales]
        error, multipliers = least(
            (weights.error(d * c * levels) / total(x * x), c)
            for c, levels in zip(rungs, fits, strict=True)
        )
        return error.max(axis=1, keepdims=True), d, multipliers

    # The first sub-block's scales, with each multiplier, give every d that is possible.
    return least(
        with_super_scale(storable(scale[:, :1] / c, searched.largest_d))
        for scale in scales
        for c in range(ladder.lowest, ladder.highest + 1, ladder.step)
    )

"""The fit for weights that already lie on grids: list each sub-block's grids, then find the fp16
unit of which every sub-block can choose a multiple. It takes one block at a time."""

from typing import NamedTuple

import numpy as np

from ._layouts import Fields
from ._search_tools import (
    F16_MAX,
    Array,
    Fit,
    GridKind,
    Ladder,
    SearchedFormat,
    nearest_codes,
    ratio,
    storable,
)

# Squared errors, as shares of the weights' own squares.
CLOSE_SHARE = 2.0**-16  # within the rounding of weights to bfloat16
_EXACT_SHARE = 2.0**-26  # well within the rounding of scales to fp16
_NEGLIGIBLE_SHARE = 2.0**-28
_FLOAT32_SHARE = 2.0**-40


class _Choices(NamedTuple):
    """Values of which one is to be stored. Missing it by e adds weight * e² to the error."""

    values: Array
    weights: Array

    def losses(self, unit: Array | float, ladder: Ladder) -> Array:
        multipliers = ladder.closest(ratio(self.values, np.asarray(unit)))
        return np.asarray(self.weights * (unit * multipliers - self.values) ** 2)


class _Grids(NamedTuple):
    """The grids that one sub-block lies on. In an affine one the lowest weight has code 0."""

    x: Array
    scales: _Choices
    levels: Array  # a row for each
    negligible: float  # a loss that is not worth cutting


def with_exact_fits(x: Array, importance: Array, searched: SearchedFormat, usual: Fit) -> Fit:
    """Replace the usual fit of each block that a fit to its own grids improves."""
    suspects = np.flatnonzero(_may_be_on_grids(x, searched))
    if suspects.size == 0:
        return usual
    fields = {name: values.copy() for name, values in usual.fields.items()}
    scales, offsets = usual.scale.copy(), usual.offset + np.zeros_like(usual.scale)
    on_grid = np.zeros(len(x), np.bool_)
    for at in suspects:
        found = _fit_block(x[at], searched)
        if found is None:
            continue
        errors = _errors(x[at], searched, found.scale, found.offset)
        gains = _errors(x[at], searched, scales[at], offsets[at]) - errors
        energy = (x[at] ** 2).sum()
        on_grid[at] = errors.sum() <= CLOSE_SHARE * energy
        # Importance has no say over a close fit: it would give up the rest for a tiny gain.
        gain = (gains if on_grid[at] else gains * importance[at]).sum()
        if gain > 0 or errors.sum() <= _EXACT_SHARE * energy:
            scales[at], offsets[at] = found.scale, found.offset
            for name, values in found.fields.items():
                fields[name][at] = values
    return Fit(fields, scales, offsets, on_grid)


def _errors(x: Array, searched: SearchedFormat, scale: Array, offset: Array | float) -> Array:
    levels = searched.levels[nearest_codes(x, searched.levels, scale, offset)]
    return np.asarray((scale * levels + offset - x) ** 2)


def _may_be_on_grids(x: Array, searched: SearchedFormat) -> Array:
    """Say for each block whether its weights are equal or a step apart, as on a grid."""
    levels, spacings = searched.levels.astype(np.float64), np.diff(searched.levels)
    if searched.kind is GridKind.AFFINE:
        lo = x.min(axis=-1, keepdims=True)
        reach = x.max(axis=-1, keepdims=True) - (np.minimum(lo, 0) if searched.multipliers else lo)
        step = reach / levels[-1]
    else:
        reach = np.abs(x).max(axis=-1, keepdims=True)
        step = reach * spacings.min() / -levels[0]
        if (spacings == 1).all():  # the same on both sides of zero
            x = np.abs(x)
    gaps = np.diff(np.sort(x), axis=-1)
    too_close = (gaps > reach / 1024) & (gaps < 0.7 * step)
    return np.asarray(~too_close.any(axis=(1, 2)))


def _grids_of(x: Array, searched: SearchedFormat) -> _Grids | None:
    """Find a sub-block's grids, by giving the outermost weight each level in turn."""
    lo, hi, energy = x.min(), x.max(), float(x @ x)
    has_offset = searched.kind is GridKind.AFFINE and not (searched.multipliers and lo == hi > 0)
    origin = lo if has_offset else 0
    reach = hi - lo if has_offset else x[np.abs(x).argmax()]
    if reach == 0:
        nothing = _Choices(np.zeros(1), np.zeros(1))
        return _Grids(x, nothing, np.zeros((1, len(x))), _NEGLIGIBLE_SHARE * energy)
    outer = np.array(sorted(searched.levels[searched.levels != 0], key=abs), np.float64)
    steps = reach / outer[:, None]
    levels = searched.levels[nearest_codes(x, searched.levels, steps, origin)].astype(np.float64)
    errors = ((steps * levels + origin - x) ** 2).sum(axis=1)
    if errors.min() > CLOSE_SHARE * (len(x) * reach**2 + energy):
        return None
    levels = levels[errors <= 2 * errors.min() + _FLOAT32_SHARE * energy]
    centred = levels - levels.mean(axis=1, keepdims=True) if has_offset else levels
    spreads = (centred**2).sum(axis=1)
    negligible = _NEGLIGIBLE_SHARE * energy + errors.min() / 4
    return _Grids(x, _Choices(centred @ x / spreads, spreads), levels, negligible)


def _fit_block(x: Array, searched: SearchedFormat) -> Fit | None:
    grids = [found for sub_block in x if (found := _grids_of(sub_block, searched))]
    ladder = searched.multipliers
    if len(grids) < len(x):
        return None
    if ladder is None:
        return _fit_alone(grids[0], searched)
    good_enough = sum(found.negligible for found in grids)
    if searched.kind is GridKind.SYMMETRIC:
        d = _find_unit([found.scales for found in grids], ladder, F16_MAX, good_enough)
        c = np.array([[_best_multiple(found.scales, d, ladder)[1]] for found in grids])
        return Fit({"d": np.array(d), "c": c}, d * c)
    limit = F16_MAX / ladder.highest // 4 * 4
    d = _find_unit([found.scales for found in grids], ladder, limit, good_enough)
    # A fraction of the true d may suit the scales, on grids too fine to reach the true offsets.
    best, least = None, np.inf
    for factor in range(1, 5):
        coarser = float(storable(np.array(d * factor), limit))
        rival = _fit_depths(grids, searched, ladder, coarser, limit)
        loss = _errors(x, searched, rival.scale, rival.offset).sum()
        if loss < least:
            best, least = rival, loss
        if least <= 2 * good_enough:
            break
    return best


def _fit_alone(grids: _Grids, searched: SearchedFormat) -> Fit:
    """Pick the block's grid that fp16 holds best. An affine one may start at any code."""
    rivals = []
    for d, levels in zip(storable(grids.scales.values), grids.levels, strict=True):
        if searched.kind is GridKind.SYMMETRIC:
            rivals.append((((d * levels - grids.x) ** 2).sum(), d, 0.0))
            continue
        for codes in levels + np.arange(searched.levels[-1] - levels.max() + 1)[:, None]:
            m = float(storable((grids.x - d * codes).mean()))
            rivals.append((((d * codes + m - grids.x) ** 2).sum(), d, m))
    _, d, m = min(rivals)
    fields: Fields = {"d": np.array(d)}
    if searched.kind is GridKind.AFFINE:
        fields["m"] = np.array(m)
    return Fit(fields, np.array(d), m)


def _fit_depths(
    grids: list[_Grids], searched: SearchedFormat, ladder: Ladder, d: float, limit: float
) -> Fit:
    """Find the minimum m, and the multipliers c and n, to go with d."""
    lists, multipliers = zip(*(_depths(found, searched, ladder, d) for found in grids), strict=True)
    m = _find_unit(list(lists), ladder, limit, sum(found.negligible for found in grids))
    best = [_best_multiple(depths, m, ladder) for depths in lists]
    c = np.array([[options[index]] for options, (index, _) in zip(multipliers, best, strict=True)])
    n = np.array([[multiplier] for _, multiplier in best])
    return Fit({"d": np.array(d), "m": np.array(m), "c": c, "n": n}, d * c, -m * n)


def _depths(
    grids: _Grids, searched: SearchedFormat, ladder: Ladder, d: float
) -> tuple[_Choices, Array]:
    """Return what m * n may be for one sub-block, each with the c that goes with it."""
    losses, options = grids.scales.losses(d, ladder), []
    if np.ptp(grids.x) == 0:  # a constant may be code 1 of any scale
        options += [(float(c), 1.0) for c in range(ladder.highest + 1)]
    for i in np.flatnonzero(losses <= 2 * losses.min() + grids.negligible):
        c, levels = (
            float(ladder.closest(ratio(grids.scales.values[i], np.array(d)))),
            grids.levels[i],
        )
        spare = int(searched.levels[-1] - levels.max())
        options += [(c, levels.mean() + code) for code in range(spare + 1)]
    multipliers, mean_codes = np.array(options).T
    depths = d * multipliers * mean_codes - grids.x.mean()
    return _Choices(depths, np.full(len(depths), len(grids.x))), multipliers


def _best_multiple(choices: _Choices, unit: float, ladder: Ladder) -> tuple[int, float]:
    index = int(choices.losses(unit, ladder).argmin())
    return index, float(ladder.closest(ratio(choices.values[index], np.array(unit))))


def _find_unit(lists: list[_Choices], ladder: Ladder, limit: float, good_enough: float) -> float:
    """Find the fp16 unit that suits all lists, by giving one list's values each multiplier."""
    needy = [choices for choices in lists if choices.losses(0.0, ladder).min() > good_enough]
    if not needy:
        return 0.0
    anchor = min(needy, key=lambda choices: (len(choices.values), -abs(choices.values[0])))
    multipliers = np.array([c for c in range(ladder.lowest, ladder.highest + 1) if c])
    best, least = 0.0, np.inf
    for value in anchor.values[(anchor.values > 0) | (ladder.lowest < 0)]:
        units = storable(value / multipliers[np.argsort(np.abs(multipliers), kind="stable")], limit)
        losses = np.sum(
            [choices.losses(units[:, None], ladder).min(axis=1) for choices in lists], 0
        )
        if losses.min() < least:
            best, least = float(units[losses.argmin()]), losses.min()
        if least <= good_enough:
            break
    return best

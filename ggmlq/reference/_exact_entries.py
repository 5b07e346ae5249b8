"""The scales of weights that a codebook format can hold exactly, such as its own output."""

from typing import NamedTuple

import numpy as np

from ..qtype import QType
from ._decoding import CODEBOOK_UNITS, IQ1_SHIFT, SHIFT_SPANS, entries_of
from ._rounding import nearest_entries_and_shifts
from ._search_formats import SEARCHED_FORMATS
from ._search_tools import Array, Weights, least, ratio, storable, total

_ON_GRID_ERROR = 2.0**-14  # squared, and relative to a sub-block's energy; bfloat16 is within it


class ExactScales(NamedTuple):
    found: Array  # for each block; the rest means nothing where this is false
    d: Array
    multipliers: Array


def find_exact_scales(x: Array, qtype: QType) -> ExactScales:
    """`x` holds magnitudes, unless the format is shifted."""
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
    return ExactScales(errors < _ON_GRID_ERROR, d, multipliers)


def _closest_grid(x: Array, qtype: QType, magnitudes: Array) -> tuple[Array, ...]:
    """The worst sub-block's error, d and the multipliers."""
    searched, weights = SEARCHED_FORMATS[qtype], Weights(x, np.ones_like(x))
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

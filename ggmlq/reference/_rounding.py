"""Rounding weights to the nearest level, or groups of them to the nearest entry of a codebook."""

from typing import NamedTuple

import numpy as np

from ..qtype import QType
from ._decoding import EVEN_SIGNS, IQ1_SHIFT, SHIFT_SPANS, entries_of
from ._layouts import Fields
from ._search_tools import Array, Objective, ratio, total

GROUP = 8  # weights that share a byte of signs, or a shift


def nearest_codes(x: Array, levels: Array, scale: Array, offset: Array | float = 0.0) -> Array:
    midpoints = (levels[1:] + levels[:-1]) / 2
    return np.asarray(np.searchsorted(midpoints, ratio(x - offset, scale)))


class Entries(NamedTuple):
    """A choice of codebook entries, with one value for each weight."""

    levels: Array
    indices: Array
    lowered: Array  # whether the shift is downward

    def replaced_where(self, mask: Array, other: "Entries") -> "Entries":
        return Entries(*(np.where(mask, new, old) for old, new in zip(self, other, strict=True)))


def take_signs(weights: Objective, qtype: QType) -> tuple[Objective, Array]:
    """Return the magnitudes, and where the sign bit is set.

    Where the parity is wrong, the weight that matters least gets the wrong sign.
    """
    negative: Array = (weights.x < 0).reshape(-1, GROUP)
    if qtype.name in EVEN_SIGNS:
        cheapest = (weights.w * np.abs(weights.x)).reshape(-1, GROUP).argmin(axis=1)
        odd = negative.sum(axis=1) % 2 == 1
        negative[np.arange(len(negative)), cheapest] ^= odd
    negative = negative.reshape(weights.x.shape)
    return weights._replace(x=np.where(negative, -weights.x, weights.x)), negative


def nearest_entries(weights: Objective, qtype: QType, scale: Array, shift: float = 0.0) -> Entries:
    book = entries_of(qtype).astype(np.float64) + shift
    size, shape = book.shape[1], weights.x.shape
    squares = (weights.w * scale**2).reshape(-1, size) @ (book**2).T
    products = (weights.w * weights.x * scale).reshape(-1, size) @ book.T
    indices = (squares - 2 * products).argmin(axis=1)
    return Entries(
        levels=book[indices].reshape(shape),
        indices=np.repeat(indices, size).reshape(shape),
        lowered=np.full(shape, shift < 0),
    )


def nearest_entries_and_shifts(weights: Objective, qtype: QType, scale: Array) -> Entries:
    if qtype not in SHIFT_SPANS:
        return nearest_entries(weights, qtype, scale)
    span = SHIFT_SPANS[qtype]

    def error(entries: Entries) -> Array:
        errors = weights.w * (scale * entries.levels - weights.x) ** 2
        return np.repeat(total(errors.reshape(-1, span)), span).reshape(weights.x.shape)

    raised = nearest_entries(weights, qtype, scale, IQ1_SHIFT)
    lowered = nearest_entries(weights, qtype, scale, -IQ1_SHIFT)
    return raised.replaced_where(error(lowered) < error(raised), lowered)


def entry_fields(indices: Array, flags: Array, qtype: QType) -> Fields:
    """Return the stored fields, from each weight's entry and its sign or shift bit."""
    entry = indices.reshape(-1, entries_of(qtype).shape[1])[:, 0]
    if qtype in SHIFT_SPANS:
        return {"entry": entry, "flags": flags.reshape(-1, SHIFT_SPANS[qtype])[:, 0]}
    return {"entry": entry, "flags": flags.reshape(-1, GROUP) @ (1 << np.arange(GROUP))}

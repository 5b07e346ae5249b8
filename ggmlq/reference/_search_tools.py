"""What the searches share: what they know of each format, and rounding to levels or entries.

Their arrays have the axes (block, sub-block, weight).
"""

from collections.abc import Iterable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..qtype import QType
from ._decoding import EVEN_SIGNS, IQ1_SHIFT, IQ4_LEVELS, SHIFT_SPANS, entries_of
from ._layouts import Fields

if TYPE_CHECKING:
    from ..kernels._kernels import Trials

Array = NDArray[Any]
F16_MAX = 65504.0
_NOTABLE_SHARE, _FEWEST_NOTABLE = 1 / 64, 4
_IQ1_LARGEST_D = 3880.0  # GPU kernels form 1.125 * d * 15 in fp16
GROUP = 8  # weights that share a byte of signs, or a shift


def values_of(trials: "Trials") -> list[float]:
    return [trials["first"] + trials["step"] * k for k in range(trials["count"])]


def total(values: Array) -> Array:
    """Sum over each sub-block."""
    return np.asarray(values.sum(axis=-1, keepdims=True))


def block_total(values: Array) -> Array:
    return np.asarray(values.sum(axis=(1, 2), keepdims=True))


def ratio(a: Any, b: Array) -> Array:
    return np.where(b == 0, 0, a / b)


def pick_along(values: Array, index: Array, axis: int = -1) -> Array:
    return np.take_along_axis(values, np.expand_dims(index, axis), axis)


def least(candidates: Iterable[tuple[Array, ...]]) -> tuple[Array, ...]:
    """Pick the first candidate of least loss, place by place. Each is a loss and what gave it."""
    rivals = iter(candidates)
    best = next(rivals)
    for rival in rivals:
        better = rival[0] < best[0]
        best = tuple(np.where(better, new, old) for new, old in zip(rival, best, strict=True))
    return best


def storable(values: Array, limit: float = F16_MAX) -> Array:
    return np.asarray(np.clip(values, -limit, limit).astype(np.float16), np.float64)


def storable_super_scale(values: Array, limit: float = F16_MAX) -> Array:
    """Round to fp16. The smallest go away from zero, or they would clip the largest sub-block."""
    coarse = np.abs(values) < 2.0**-19
    over_half_a_step = np.sign(values) * 1.01 * 2.0**-25
    return storable(np.where(coarse, values + over_half_a_step, values), limit)


class Ladder(NamedTuple):
    """The integers that a sub-block's multiplier can be."""

    lowest: int
    highest: int
    step: int = 1

    def closest(self, ideal: Array, rank: int = 0) -> Array:
        """Return the closest rung, or for later ranks those on alternating sides of it."""
        rung = np.rint((ideal - self.lowest) / self.step) * self.step + self.lowest
        nearest = np.clip(rung, self.lowest, self.highest)
        away = self.step * ((rank + 1) // 2 if rank % 2 else -(rank // 2))
        moved: Array = nearest + np.where(ideal < nearest, -away, away)
        return np.clip(moved, self.lowest, self.highest)


class Objective(NamedTuple):
    """The weights x and their importance w. Every search minimises the sum of w * (y - x)²."""

    x: Array
    w: Array
    dominated: Array = np.array(False)  # where one weight has nearly all the importance
    lopsided: Array = np.array(False)  # ... or a few have

    @staticmethod
    def of(
        blocks: Array, importance: Array | None, span: int, emphasis: float, least_share: float = 0
    ) -> "Objective":
        """Build it. `emphasis` favours large weights, which matter more than RMSE says."""
        x = blocks.reshape(len(blocks), -1, span).astype(np.float64)
        x[np.abs(x) <= 2.0**-40] = 0
        a = np.ones_like(x) if importance is None else importance.reshape(x.shape)
        heaviest = a.max(axis=-1, keepdims=True)
        favour = 1 + emphasis * ratio(x * x, total(x * x) / span)
        notable = total(np.minimum(a / (heaviest * _NOTABLE_SHARE), 1))
        w = favour * np.maximum(a, heaviest * least_share)
        return Objective(
            x, w, dominated=heaviest > 0.95 * total(a), lopsided=notable < _FEWEST_NOTABLE
        )

    def heaviest(self) -> Array:
        return pick_along(self.x, self.w.argmax(axis=-1))

    def error(self, y: Array) -> Array:
        return total(self.w * (y - self.x) ** 2)

    def best_scale(self, levels: Array) -> Array:
        return ratio(total(self.w * levels * self.x), total(self.w * levels * levels))

    def choose_super_scale(
        self, scales: Array, levels: Array, ladder: Ladder, tops: "Trials"
    ) -> Array:
        """Give the largest scale each trial multiplier, and keep the d that rounds all best."""
        top = pick_along(scales, np.abs(scales).argmax(axis=1), axis=1)

        def trial(multiplier: float) -> tuple[Array, Array]:
            d = storable_super_scale(top / multiplier)
            return block_total(self.error(d * ladder.closest(ratio(scales, d)) * levels)), d

        _, d = least(trial(multiplier) for multiplier in values_of(tops))
        return d

    def refit_super_scale(self, multiplied_levels: Array, limit: float = F16_MAX) -> Array:
        weighted = self.w * multiplied_levels
        return storable(
            ratio(block_total(weighted * self.x), block_total(weighted * multiplied_levels)), limit
        )


class GridKind(Enum):
    SYMMETRIC = auto()  # y = scale * level
    AFFINE = auto()  # y = scale * level + offset
    CODEBOOK = auto()  # y = scale * level, with a group's levels from a codebook


class SearchedFormat(NamedTuple):
    kind: GridKind
    span: int  # weights to a sub-block
    multipliers: Ladder | None = None  # None where each sub-block is a block, with its own d
    levels: Array = np.empty(0)  # ascending; a codebook has none
    largest_d: float = F16_MAX


class Fit(NamedTuple):
    """A fit's result: each sub-block's grid, and the fields that store it."""

    fields: Fields
    scale: Array
    offset: Array | float = 0.0
    on_grid: Array | bool = False  # for each block: its weights already lay on these grids


_ODD_TO_15, _ODD_TO_31 = Ladder(1, 15, step=2), Ladder(1, 31, step=2)

SEARCHED_FORMATS = {
    QType.Q4_0: SearchedFormat(GridKind.SYMMETRIC, 32, levels=np.arange(-8, 8)),
    QType.Q5_0: SearchedFormat(GridKind.SYMMETRIC, 32, levels=np.arange(-16, 16)),
    QType.Q3_K: SearchedFormat(GridKind.SYMMETRIC, 16, Ladder(-32, 31), np.arange(-4, 4)),
    QType.Q6_K: SearchedFormat(GridKind.SYMMETRIC, 16, Ladder(-128, 127), np.arange(-32, 32)),
    QType.IQ4_NL: SearchedFormat(GridKind.SYMMETRIC, 32, levels=IQ4_LEVELS),
    QType.IQ4_XS: SearchedFormat(GridKind.SYMMETRIC, 32, Ladder(-32, 31), IQ4_LEVELS),
    QType.Q4_1: SearchedFormat(GridKind.AFFINE, 32, levels=np.arange(16)),
    QType.Q5_1: SearchedFormat(GridKind.AFFINE, 32, levels=np.arange(32)),
    QType.Q2_K: SearchedFormat(GridKind.AFFINE, 16, Ladder(0, 15), np.arange(4)),
    QType.Q4_K: SearchedFormat(GridKind.AFFINE, 32, Ladder(0, 63), np.arange(16)),
    QType.Q5_K: SearchedFormat(GridKind.AFFINE, 32, Ladder(0, 63), np.arange(32)),
    QType.IQ1_S: SearchedFormat(GridKind.CODEBOOK, 32, _ODD_TO_15, largest_d=_IQ1_LARGEST_D),
    QType.IQ1_M: SearchedFormat(GridKind.CODEBOOK, 16, _ODD_TO_15, largest_d=_IQ1_LARGEST_D),
    QType.IQ2_XXS: SearchedFormat(GridKind.CODEBOOK, 32, _ODD_TO_31),
    QType.IQ2_XS: SearchedFormat(GridKind.CODEBOOK, 16, _ODD_TO_31),
    QType.IQ2_S: SearchedFormat(GridKind.CODEBOOK, 16, _ODD_TO_31),
    QType.IQ3_XXS: SearchedFormat(GridKind.CODEBOOK, 32, _ODD_TO_31),
    QType.IQ3_S: SearchedFormat(GridKind.CODEBOOK, 32, _ODD_TO_31),
}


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

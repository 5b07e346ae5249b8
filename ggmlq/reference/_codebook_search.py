"""The search for groups of weights in a codebook: the exactly nearest entries at a few scales."""

from typing import NamedTuple

import numpy as np

from ..qtype import QType
from ._decoding import CODEBOOK_UNITS, EVEN_SIGNS, IQ1_SHIFT, entries_of
from ._layouts import Fields
from ._search_tools import F16_MAX, Array, Ladder, Trials, Weights, least, ratio, total, values_of

IQ1_LARGEST_D = 3880.0  # GPU kernels form 1.125 * d * 15 in fp16


class CodebookEffort(NamedTuple):
    scales: Trials
    refits: int
    top_multipliers: Trials
    rungs: int


def _take_signs(weights: Weights, even: bool) -> tuple[Weights, Array]:
    """Where the parity is wrong, the weight that matters least gets the wrong sign."""
    negative = (weights.x < 0).reshape(-1, 8)
    if even:
        cheapest = (weights.w * np.abs(weights.x)).reshape(-1, 8).argmin(axis=1)
        negative[np.arange(len(negative)), cheapest] ^= negative.sum(axis=1) % 2 == 1
    magnitudes = np.where(negative.reshape(weights.x.shape), -weights.x, weights.x)
    return weights._replace(x=magnitudes), negative @ (1 << np.arange(8))


def search_codebook(
    weights: Weights, qtype: QType, guess: tuple[float, float], effort: CodebookEffort
) -> Fields:
    """`guess` gives a first scale from a sub-block's RMS and peak."""
    book, shifted = entries_of(qtype).astype(np.float64), qtype.name.startswith("IQ1")
    size, shape, unit = book.shape[1], weights.x.shape, CODEBOOK_UNITS.get(qtype.name, 1)
    ladder, limit = Ladder(1, 15 if shifted else 31, 2), IQ1_LARGEST_D if shifted else F16_MAX
    if not shifted:
        weights, flags = _take_signs(weights, qtype.name in EVEN_SIGNS)
    x, w = weights.x, weights.w

    def nearest(scales: Array, shift: float) -> tuple[Array, Array]:
        """The levels, and the entry that each weight belongs to."""
        levels = book + shift
        losses = (w * scales**2).reshape(-1, size) @ (levels**2).T - 2 * (w * x * scales).reshape(
            -1, size
        ) @ levels.T
        entries = losses.argmin(axis=1)
        return levels[entries].reshape(shape), np.repeat(entries, size).reshape(shape)

    def nearest_shifted(scales: Array) -> tuple[Array, ...]:
        sharing = 32 if qtype is QType.IQ1_S else 8

        def with_shift(shift: float) -> tuple[Array, ...]:
            levels, entries = nearest(scales, shift)
            error = total((w * (scales * levels - x) ** 2).reshape(-1, sharing))
            return (
                np.repeat(error, sharing).reshape(shape),
                levels,
                entries,
                np.full(shape, shift < 0),
            )

        return least(map(with_shift, (IQ1_SHIFT, -IQ1_SHIFT) if shifted else (0,)))[1:]

    anchored = shifted & weights.dominated.any(axis=1, keepdims=True)

    def trial(scales: Array) -> tuple[Array, Array]:
        levels = nearest(scales, 0)[0]  # the shift barely moves the best scale
        if anchored.any():
            levels = np.where(anchored, nearest_shifted(scales)[0], levels)
        return weights.error(np.maximum(weights.best_scale(levels), 0) * levels), levels

    first = guess[0] * np.sqrt(total(w * x * x) / total(w)) + guess[1] * np.abs(x).max(
        axis=-1, keepdims=True
    )
    best = least(trial(first * factor) for factor in values_of(effort.scales))
    for _ in range(effort.refits):
        best = least([best, trial(np.maximum(weights.best_scale(best[1]), 0))])
    if anchored.any():  # the heaviest weight on the smallest level
        error, levels = trial(np.abs(weights.heaviest()) / IQ1_SHIFT)
        best = least([best, (np.where(anchored, error, np.inf), levels)])
    if not shifted:  # equal magnitudes fit entry 0, at a scale beyond the trials
        flat = x.max(axis=-1, keepdims=True) < 1.25 * x.min(axis=-1, keepdims=True)
        best = best[0], np.where(flat, book[0, 0], best[1])
    scales = np.maximum(weights.best_scale(unit * best[1]), 0)
    d = np.minimum(
        weights.choose_super_scale(scales, unit * best[1], ladder, effort.top_multipliers), limit
    )

    def on_rung(rank: int) -> tuple[Array, ...]:
        c = ladder.closest(ratio(scales, d), rank)
        found = nearest_shifted(d * c * unit)
        return weights.error(d * c * unit * found[0]), c, *found

    _, c, levels, entries, lowered = least(map(on_rung, range(effort.rungs)))
    if shifted:
        flags = lowered[:, :, :: 32 if qtype is QType.IQ1_S else 8]
    d = np.maximum(weights.refit_super_scale(c * unit * levels, limit), 0)
    return {"d": d, "c": c // 2, "entry": entries[:, :, ::size], "flags": flags}

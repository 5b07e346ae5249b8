"""Error feedback, with dense matrices: the inputs' second moments are H = D + U Uᵀ.

The tiles of 256 columns are encoded in order of falling importance. Each is first shifted to make
up for the errors before it. Where it pays, a tile's own columns then make up for each other too.
"""

from typing import NamedTuple

import numpy as np

from ..kernels.array_checks import Bytes, Floats
from ..kernels.feedback import (
    DAMPING,
    LEAST_GAIN_WITHIN_TILE,
    damping_floor,
    effort_with_feedback,
    trusted_correlations,
)
from ..qtype import CODEBOOKS, QType
from . import _decoding, _layouts, _searches
from ._decoding import SHIFT_SPANS
from ._fit_exact import CLOSE_SHARE
from ._layouts import Fields
from ._search_tools import (
    GROUP,
    SEARCHED_FORMATS,
    Array,
    Objective,
    entry_fields,
    nearest_codes,
    nearest_entries,
    nearest_entries_and_shifts,
    take_signs,
)

TILE = 256


class _Step(NamedTuple):
    """Columns of a tile that are rounded at once, and how the earlier ones' errors move them."""

    columns: Array
    earlier: Array
    couplings: Array


class _Tile(NamedTuple):
    columns: slice
    factors: Array  # its rows of U
    gains: Array  # from the rows' states to their shifts
    importance: Array
    steps: list[_Step]  # none where feedback within the tile would gain little


def encode(x: Floats, qtype: QType, importance: Floats, correlations: Array, effort: int) -> Bytes:
    """Encode a matrix of weights that the format can hold, with error feedback."""
    effort = effort_with_feedback(qtype, effort)
    blocks = np.empty((len(x), x.shape[1] // qtype.block_size, qtype.block_bytes), np.uint8)
    tiles = _plan(importance, correlations, GROUP if qtype in CODEBOOKS else 1)
    states = np.zeros((len(x), tiles[0].factors.shape[1]))  # Uᵀ times the errors so far
    for tile in tiles:
        originals = x[:, tile.columns]
        shifted = (originals + states @ tile.gains.T).astype(np.float32)
        held = _searches.holds(shifted.reshape(-1, qtype.block_size), qtype).reshape(len(x), -1)
        fitted = np.where(held.all(axis=1, keepdims=True), shifted, originals)
        data = _layouts.pack(_encode_tile(shifted, fitted, tile, qtype, effort), qtype)
        decoded = _decoding.decode(_layouts.unpack(data, qtype), qtype).reshape(originals.shape)
        # Making up for the tiny errors of weights on a grid would push the later ones off theirs.
        errors = originals.astype(np.float64) - decoded
        errors[(errors**2).sum(axis=1) < CLOSE_SHARE * (decoded.astype(np.float64) ** 2).sum(1)] = 0
        states += errors @ tile.factors
        data = data.reshape(len(x), -1, qtype.block_bytes)
        first = tile.columns.start // qtype.block_size
        blocks[:, first : first + data.shape[1]] = data
    return blocks


def _falling(keys: Array) -> Array:
    return np.argsort(-keys, kind="stable")


def _plan(importance: Floats, correlations: Array, unit: int) -> list[_Tile]:
    """Return the tiles in the order of encoding, worked out from the last to the first.

    `remaining` is the cost of a state: what the later tiles cannot make up for.
    """
    weights = importance.astype(np.float64)
    factors = np.sqrt(weights)[:, None] * trusted_correlations(importance, correlations)
    own = np.maximum(weights - (factors**2).sum(axis=1), 0)
    own += DAMPING * weights + damping_floor(importance)
    starts = np.arange(0, len(weights), TILE)
    remaining, tiles = np.eye(factors.shape[1]), []
    for start in starts[_falling(np.add.reduceat(weights, starts))][::-1]:
        columns = slice(start, start + TILE)
        u = factors[columns]
        costs = np.diag(own[columns]) + u @ remaining @ u.T
        gains = np.linalg.solve(costs, u @ remaining)
        remaining = remaining - remaining @ u.T @ gains
        units = _falling(weights[columns].reshape(-1, unit).sum(axis=1))
        order = (units[:, None] * unit + np.arange(unit)).ravel()
        tiles.append(_Tile(columns, u, gains, *_plan_within(costs, order, unit)))
    return tiles[::-1]


def _plan_within(costs: Array, order: Array, unit: int) -> tuple[Array, list[_Step]]:
    """Return a tile's importance and steps. `costs` is the quadratic form of its errors."""
    backwards = order[::-1]
    lower = np.linalg.cholesky(costs[np.ix_(backwards, backwards)])
    if np.trace(costs) <= LEAST_GAIN_WITHIN_TILE * (np.diag(lower) ** 2).sum():
        return np.diag(costs), []
    root = lower[::-1, ::-1].T  # in `order`, lower triangular, and rootᵀ root = costs
    importance, steps = np.empty(len(order)), []
    for first in range(0, len(order), unit):
        here = slice(first, first + unit)
        importance[order[here]] = (root[here, here] ** 2).sum(axis=0)
        couplings = np.linalg.solve(root[here, here], root[here, :first])
        steps.append(_Step(order[here], order[:first], couplings))
    return importance, steps


def _encode_tile(shifted: Floats, fitted: Floats, tile: _Tile, qtype: QType, effort: int) -> Fields:
    """Encode `shifted` with scales that suit `fitted`, which differs only if out of reach."""
    blocks = fitted.reshape(-1, qtype.block_size)
    importance = np.broadcast_to(tile.importance, fitted.shape).reshape(blocks.shape)
    if not tile.steps:
        return _searches.encode(blocks, qtype, importance, effort)
    searched, fit = SEARCHED_FORMATS[qtype], _searches.fit(blocks, qtype, importance, effort)
    scales, offsets = (
        np.broadcast_to(values, (*fit.scale.shape[:2], searched.span)).reshape(fitted.shape)
        for values in (fit.scale, fit.offset)
    )
    errors = np.zeros(shifted.shape)
    codes, flags = np.zeros(shifted.shape, np.int32), np.zeros(shifted.shape, np.bool_)
    by_row = np.broadcast_to(fit.on_grid, len(blocks)).reshape(len(fitted), -1)
    off_grid = ~by_row.all(axis=1, keepdims=True)
    for columns, earlier, couplings in tile.steps:
        targets = shifted[:, columns] + errors[:, earlier] @ couplings.T * off_grid
        scale, offset = scales[:, columns], offsets[:, columns]
        if qtype in CODEBOOKS:
            weights = Objective(targets - offset, tile.importance[columns])
            levels, codes[:, columns], flags[:, columns] = _round_group(weights, qtype, scale)
        else:
            codes[:, columns] = nearest_codes(targets, searched.levels, scale, offset)
            levels = searched.levels[codes[:, columns]]
        errors[:, columns] = shifted[:, columns] - (scale * levels + offset)
    if qtype is QType.IQ1_S:
        flags = offsets < 0
    fields = fit.fields | (
        entry_fields(codes, flags, qtype) if qtype in CODEBOOKS else {"q": codes}
    )
    return {name: values.reshape(len(blocks), -1) for name, values in fields.items()}


def _round_group(weights: Objective, qtype: QType, scale: Array) -> tuple[Array, Array, Array]:
    """Return each weight's level, entry and flag. IQ1_S keeps the shift it was fitted with."""
    if qtype is QType.IQ1_S:
        return nearest_entries(weights, qtype, scale)
    if qtype in SHIFT_SPANS:
        return nearest_entries_and_shifts(weights, qtype, scale)
    magnitudes, negative = take_signs(weights, qtype)
    entries = nearest_entries(magnitudes, qtype, scale)
    return np.where(negative, -entries.levels, entries.levels), entries.indices, negative

"""Cutting tensors into pieces."""

import math
from collections.abc import Iterator
from typing import NamedTuple

PIECE_WEIGHTS = 1 << 19  # a multiple of every block size


class Piece(NamedTuple):
    """A run of consecutive weights: whole rows, or part of one long row."""

    start: int
    size: int


def pieces(shape: tuple[int, ...], *, by_matrix: bool = False, scale: int = 1) -> Iterator[Piece]:
    """Yield a tensor's pieces, `scale` times the usual size. `by_matrix` keeps experts apart."""
    total, most = math.prod(shape), PIECE_WEIGHTS * scale
    if total == 0:
        return
    row = shape[-1] if shape else 1
    if row > most:
        unbroken, step = row, most
    else:
        unbroken, step = math.prod(shape[-2:]) if by_matrix else total, most // row * row
    yield from _cut(total, unbroken, step)


def row_bands(
    shape: tuple[int, ...], band: int, *, by_matrix: bool = False, scale: int = 1
) -> Iterator[Piece]:
    """Yield pieces of whole rows: a multiple of `band` of them, unless they are very long."""
    total, row = math.prod(shape), shape[-1]
    if total == 0:
        return
    most = PIECE_WEIGHTS * scale
    rows = max(most // row // band, 1) * band
    step = min(rows, max(4 * most // row, 1)) * row
    unbroken = math.prod(shape[-2:]) if by_matrix else total
    yield from _cut(total, unbroken, step)


def _cut(total: int, unbroken: int, step: int) -> Iterator[Piece]:
    for first in range(0, total, unbroken):
        for offset in range(0, unbroken, step):
            yield Piece(first + offset, min(step, unbroken - offset))

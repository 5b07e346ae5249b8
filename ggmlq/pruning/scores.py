"""Score how much each unit of a matrix matters, and find the best ones.

Tensors are read in bands that never depend on the threads. Sums are NumPy's own, in float64 and
without BLAS. So every CPU ranks the units alike.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadValueError
from ..kernels.array_checks import Floats
from ..kernels.pieces import PIECE_WEIGHTS, pieces
from ..kernels.threads import stop_if_abandoned
from ..model import views
from ..model.tensor import LazyTensor

Scores = NDArray[np.float64]
Mask = NDArray[np.bool_]

_HALF_BITS = 16
_BINS = 1 << _HALF_BITS


def kept_count(dense_ratio: float, units: int) -> int:
    """Return how many units stay, by DeepSpeed's rule with its floating-point product."""
    return math.ceil(dense_ratio * units)


def best_mask(scores: NDArray[Any], count: int) -> Mask:
    """Return a mask of the `count` highest scores. Of equal scores, the first ones stay."""
    best_first = np.argsort(-scores.reshape(-1), kind="stable")
    mask = np.zeros(scores.size, np.bool_)
    mask[best_first[:count]] = True
    return mask.reshape(scores.shape)


def weight_ranks(values: NDArray[np.float32], start: int, gains: bytes) -> NDArray[np.uint32]:
    """Return integers in the order of the weights' magnitudes, times their columns' gains if any.

    `values` are flat, and begin at `start` in their tensor.
    """
    magnitudes = np.abs(values)
    if gains:
        by_column = np.frombuffer(gains, np.float32)
        with np.errstate(all="ignore"):
            magnitudes *= np.resize(np.roll(by_column, -(start % len(by_column))), len(values))
    return magnitudes.view(np.uint32)


def row_l1(tensor: LazyTensor) -> Scores:
    """Return the L1 norm of each row, or of each filter of a convolution."""
    magnitudes = (np.abs(band).astype(np.float64, order="C") for band in _bands(tensor))
    return np.concatenate([band.sum(axis=1) for band in magnitudes])


def row_energies(tensor: LazyTensor, importance: Scores | None) -> Scores:
    """Return the mean square of each row's output, if the inputs are independent."""
    weights = 1.0 if importance is None else importance
    squares = (np.square(band, dtype=np.float64) * weights for band in _bands(tensor))
    return np.concatenate([band.sum(axis=1) for band in squares])


def column_sums(matrix: LazyTensor, *, squared: bool) -> Scores:
    """Return each column's sum of magnitudes, or of squares."""
    sums = np.zeros(matrix.columns)
    for band in _bands(matrix):
        terms = np.square(band, dtype=np.float64) if squared else np.abs(band, dtype=np.float64)
        sums += terms.sum(axis=0)
    return sums


def last_to_stay(tensor: LazyTensor, gains: bytes, kept: int) -> tuple[int, int, int]:
    """Return the worst kept weight's rank, the position after it, and the nonzero count.

    Sorting would hold the tensor. So one pass counts the ranks' upper halves, one counts the lower
    halves within the bin that matters, and one finds the last tie that stays.
    """
    counts, nonzero = np.zeros(_BINS, np.int64), 0
    for _, ranks in _ranks(tensor, gains):
        counts += np.bincount(ranks >> _HALF_BITS, minlength=_BINS)
        nonzero += int(np.count_nonzero(ranks))
    upper, wanted = _bin_of(counts, kept)
    counts[:] = 0
    for _, ranks in _ranks(tensor, gains):
        counts += np.bincount(ranks[ranks >> _HALF_BITS == upper] % _BINS, minlength=_BINS)
    lower, wanted = _bin_of(counts, wanted)
    rank = upper * _BINS + lower
    if wanted < counts[lower]:
        for start, ranks in _ranks(tensor, gains):
            ties = np.flatnonzero(ranks == rank)
            if wanted <= len(ties):
                return rank, start + int(ties[wanted - 1]) + 1, nonzero
            wanted -= len(ties)
    return rank, tensor.size, nonzero


def _bands(tensor: LazyTensor) -> Iterator[Floats]:
    step, rows = max(1, PIECE_WEIGHTS // views.row_width(tensor.shape)), tensor.shape[0]
    for first in range(0, rows, step):
        stop_if_abandoned()
        band = views.float_rows(tensor, first, min(first + step, rows))
        if not np.isfinite(band).all():
            row = first + int(np.argmin(np.isfinite(band).all(axis=1)))
            raise BadValueError(
                f"{tensor.label} has a NaN or an infinity in row {row}, so it cannot be scored "
                "for pruning. Start from undamaged weights."
            )
        yield band


def _ranks(tensor: LazyTensor, gains: bytes) -> Iterator[tuple[int, NDArray[np.uint32]]]:
    for piece in pieces(tensor.shape):
        stop_if_abandoned()
        yield piece.start, weight_ranks(tensor.read_floats(piece), piece.start, gains)


def _bin_of(counts: NDArray[np.int64], wanted: int) -> tuple[int, int]:
    """Return the bin that has the `wanted`th highest item, and how many of its items are wanted."""
    from_top = np.cumsum(counts[::-1])
    steps = int(np.searchsorted(from_top, wanted))
    found = len(counts) - 1 - steps
    return found, wanted - int(from_top[steps] - counts[found])

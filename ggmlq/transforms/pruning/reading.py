"""Scores of whole tensors, read a band at a time. The bands never depend on the threads."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...encoding.array_checks import Floats
from ...encoding.pieces import PIECE_WEIGHTS, pieces
from ...encoding.threads import stop_if_abandoned
from ...errors import BadValueError
from ...model import views
from ...model.tensor import LazyTensor
from .scores import Scores, l1_scores, weight_ranks

_HALF_BITS = 16
_BINS = 1 << _HALF_BITS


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


def row_l1(tensor: LazyTensor) -> Scores:
    return np.concatenate([l1_scores(band) for band in _bands(tensor)])


def row_energies(tensor: LazyTensor, importance: Scores | None) -> Scores:
    """The mean square of each row's output, if the inputs are independent."""
    weights = 1.0 if importance is None else importance
    squares = (np.square(band, dtype=np.float64) * weights for band in _bands(tensor))
    return np.concatenate([band.sum(axis=1) for band in squares])


def column_sums(matrix: LazyTensor, *, squared: bool) -> Scores:
    """Of the magnitudes, or of their squares."""
    sums = np.zeros(matrix.columns)
    for band in _bands(matrix):
        terms = np.square(band, dtype=np.float64) if squared else np.abs(band, dtype=np.float64)
        sums += terms.sum(axis=0)
    return sums


def _ranks(tensor: LazyTensor, gains: bytes) -> Iterator[tuple[int, NDArray[np.uint32]]]:
    for piece in pieces(tensor.shape):
        stop_if_abandoned()
        yield piece.start, weight_ranks(tensor.read_floats(piece), piece.start, gains)


def last_to_stay(tensor: LazyTensor, gains: bytes, kept: int) -> tuple[int, int, int]:
    """The rank of the worst weight that stays, the place just after it, and the nonzero count.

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


def _bin_of(counts: NDArray[np.int64], wanted: int) -> tuple[int, int]:
    """The bin that has the `wanted`th highest item, and how many of its items are wanted."""
    from_top = np.cumsum(counts[::-1])
    steps = int(np.searchsorted(from_top, wanted))
    found = len(counts) - 1 - steps
    return found, wanted - int(from_top[steps] - counts[found])

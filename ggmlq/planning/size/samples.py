"""A few rows that stand for a tensor."""

import numpy as np
from numpy.typing import NDArray

from ...encoding.array_checks import Floats
from ...encoding.pieces import Piece
from ...encoding.threads import stop_if_abandoned
from ...model.tensor import LazyTensor

_SAMPLE_RUNS = 16
_SAMPLE_SHARE = 256  # one weight in so many, within these bounds:
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 1 << 12, 1 << 16
LONGEST_WHOLE_ROW = 8 * _MOST_WEIGHTS


def sample_of(tensor: LazyTensor, fewest_rows: int = 0) -> list[tuple[Piece, Floats]]:
    """Evenly spaced runs of whole rows, or the starts of very long rows."""
    wanted = min(max(tensor.size // _SAMPLE_SHARE, _FEWEST_WEIGHTS), _MOST_WEIGHTS)
    wanted = max(wanted, min(fewest_rows * tensor.columns, 16 * _MOST_WEIGHTS))
    width, rows = min(tensor.columns, LONGEST_WHOLE_ROW), tensor.size // tensor.columns
    runs = min(_SAMPLE_RUNS, rows, max(wanted // width, 4))
    rows_per_run = max(min(wanted // width, rows) // runs, 1)

    def run_from(row: int) -> tuple[Piece, Floats]:
        piece = Piece(min(row, rows - rows_per_run) * tensor.columns, rows_per_run * width)
        return piece, tensor.read_floats(piece)

    sample = []
    for run in range(runs):
        stretch = range(run * rows // runs, (run + 1) * rows // runs)
        piece, values = run_from(stretch.start + (rows // runs - rows_per_run) // 2)
        # Every type holds constant rows well, so they say nothing about their neighbours.
        if not _varied_rows(values, width).any():
            row = _first_varied_row(tensor, stretch, width)
            if row is not None:
                piece, values = run_from(row)
        sample.append((piece, values))
    return sample


def _varied_rows(values: Floats, width: int) -> NDArray[np.bool_]:
    rows = values.reshape(-1, width)
    return np.asarray((rows != rows[:, :1]).any(axis=1))


def _first_varied_row(tensor: LazyTensor, stretch: range, width: int) -> int | None:
    step = max(_MOST_WEIGHTS // tensor.columns, 1)
    for first in stretch[::step]:
        stop_if_abandoned()
        count = min(step, stretch.stop - first)
        values = tensor.read_floats(Piece(first * tensor.columns, count * width))
        varied = np.flatnonzero(_varied_rows(values, width))
        if varied.size:
            return first + int(varied[0])
    return None

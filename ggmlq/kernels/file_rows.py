"""Rows that the extension reads by itself, so that a large piece takes little memory and no GIL.

This is only a shortcut. Whatever goes wrong, the caller reads the piece in the usual way, and
finds the fault there.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..qtype import QType, is_quantized, nbytes
from . import _kernels
from .array_checks import Bytes, Floats
from .codec import Conversion, Difference, Measured
from .cpu import backend
from .pieces import Piece

RowNumbers = NDArray[np.int64]
Factors = tuple[Floats, Floats]  # whose product is to be added; the first has a row for each row

# Each step's weights stay in the cache. An adapter's right factor is passed once for each.
_STEP_WEIGHTS = 1 << 16
_FEWEST_ROWS_FOR_A_PRODUCT = 32
LONGEST_ROW = 1 << 16


@dataclass(frozen=True)
class FileRows:
    """A tensor's `read` function, together with where its rows lie in a file.

    A view that replaces `read` thereby drops the shortcut too.
    """

    read: Callable[[Piece], Bytes]
    with_descriptor: Callable[..., Any]  # calls a function with the open file's number
    offset: int
    stored: QType
    gives: QType  # what `read` returns
    columns: int | None = None  # the length of the rows that the next two functions number
    in_file: Callable[[RowNumbers], RowNumbers] | None = None
    factors: Callable[[RowNumbers], Factors] | None = None

    def __call__(self, piece: Piece) -> Bytes:
        return self.read(piece)

    def reordered(self, columns: int, order: Callable[[RowNumbers], RowNumbers]) -> "FileRows":
        """Return the shortcut whose row n is this one's row `order(n)`."""
        in_file, factors = self.in_file, self.factors
        return replace(
            self,
            columns=columns,
            in_file=(lambda rows: in_file(order(rows))) if in_file else order,
            factors=(lambda rows: factors(order(rows))) if factors else None,
        )

    def encode(self, conversion: Conversion, piece: Piece) -> Measured | None:
        """Read, encode and measure a piece of whole rows, or return None if anything fails."""
        target, feedback = conversion.target, None
        if conversion.feedback is not None and conversion.feeds_back:
            feedback = conversion.feedback.plan_for(target, conversion.expert_of(piece))
        out = np.empty(nbytes(target, piece.size), np.uint8)
        arguments = out, target, conversion.importance_of(piece), conversion.kernel_effort, feedback
        fewest_rows = _kernels.FEEDBACK_ROWS if feedback else 1
        found = self.with_descriptor(
            lambda file: self._reader(file, piece, conversion.shape[-1], fewest_rows).encode(
                *arguments
            )
        )
        if found is None:
            return None
        sums, counts = found
        return Measured(out, Difference(*sums), counts if is_quantized(target) else None)

    def row_energies(self, piece: Piece, weights: Floats, out: Floats) -> bool:
        """Fill `out` with each row's weighted sum of squares, and say whether that worked."""
        return bool(
            self.with_descriptor(
                lambda file: self._reader(file, piece, len(weights), 1).row_energies(weights, out)
            )
        )

    def _reader(
        self, file: int, piece: Piece, columns: int, fewest_rows: int
    ) -> _kernels.RowReader:
        first, count = piece.start // columns, piece.size // columns
        offset, row_bytes = self.offset, nbytes(self.stored, columns)
        numbers, factors = None, tuple[Floats, ...]()
        if self.in_file or self.factors:
            rows = np.arange(first, first + count, dtype=np.int64)
            numbers = self.in_file(rows) if self.in_file else rows
            factors = self.factors(rows) if self.factors else ()
        else:
            offset += first * row_bytes
        multiple = max(fewest_rows, _FEWEST_ROWS_FOR_A_PRODUCT if factors else 1)
        step = max(_STEP_WEIGHTS // columns // multiple, 1) * multiple
        layout = offset, self.stored, row_bytes, columns, step, count, numbers
        return _kernels.RowReader(backend(), file, *layout, *factors)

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
Found = tuple[tuple[float, float, float, int], list[int]]  # the sums of errors, and the counts

# Each step's weights stay in the cache. An adapter's right factor is passed once for each.
_STEP_WEIGHTS = 1 << 16
_FEWEST_ROWS_FOR_A_PRODUCT = 32
LONGEST_ROW = 1 << 16


@dataclass(frozen=True)
class FileRows:
    """It serves as a tensor's `read`, so a view that replaces that drops the shortcut too."""

    read: Callable[[Piece], Bytes]
    with_descriptor: Callable[..., Any]  # calls a function with the open file's number
    offset: int
    stored: QType
    gives: QType  # what `read` returns
    columns: int | None = None  # that the two functions count in
    in_file: Callable[[RowNumbers], RowNumbers] | None = None
    factors: Callable[[RowNumbers], Factors] | None = None

    def __call__(self, piece: Piece) -> Bytes:
        return self.read(piece)

    def reordered(self, columns: int, order: Callable[[RowNumbers], RowNumbers]) -> "FileRows":
        """Row n becomes the present row `order(n)`."""
        in_file, factors = self.in_file, self.factors
        return replace(
            self,
            columns=columns,
            in_file=(lambda rows: in_file(order(rows))) if in_file else order,
            factors=(lambda rows: factors(order(rows))) if factors else None,
        )

    def encode(self, conversion: Conversion, piece: Piece) -> Measured | None:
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
        return Measured(out, *as_measures(found, target)) if found else None

    def row_energies(self, piece: Piece, weights: Floats, out: Floats) -> bool:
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


def as_measures(found: Found, target: QType) -> tuple[Difference, list[int] | None]:
    return Difference(*found[0]), found[1] if is_quantized(target) else None

"""The kernels, applied to one piece of a tensor."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..errors import BadValueError
from ..qtype import COPY_ONLY, INTEGERS, SEARCHED, QType, is_quantized, nbytes
from . import _kernels
from .array_checks import Bytes, Floats, refused_value, stored_form
from .cpu import backend as backend
from .feedback import Feedback, effort_with_feedback
from .pieces import Piece, pieces, row_bands


def kernel_input(data: Bytes, qtype: QType) -> tuple[Bytes, QType]:
    """Return the data as the kernels can read it: float64 and integers become float32."""
    if qtype not in COPY_ONLY:
        return data, qtype
    with np.errstate(all="ignore"):
        return data.view(stored_form(qtype, ())[1]).astype(np.float32).view(np.uint8), QType.F32


def decode(data: Bytes, qtype: QType) -> Floats:
    data, qtype = kernel_input(data, qtype)
    out = np.empty(data.size // qtype.block_bytes * qtype.block_size, np.float32)
    backend().convert(data, qtype, out.view(np.uint8), QType.F32)
    return out


@dataclass(frozen=True, slots=True)
class Conversion:
    """How one tensor changes type. `importance` has one row, or one per expert."""

    shape: tuple[int, ...]
    source: QType
    target: QType
    importance: Floats | None = None
    effort: int = 1
    streaming: bool = False
    feedback: Feedback | None = None  # for the same importance; only searched types use it

    @property
    def by_matrix(self) -> bool:
        """Whether each expert has its own importance, so that no piece may span two."""
        return self._experts > 1

    @property
    def _experts(self) -> int:
        return 1 if self.importance is None else len(self.importance)

    @property
    def feeds_back(self) -> bool:
        return self.feedback is not None and self.target in SEARCHED

    @property
    def kernel_effort(self) -> int:
        return effort_with_feedback(self.target, self.effort) if self.feeds_back else self.effort

    def pieces(self, scale: int = 1) -> Iterator[Piece]:
        """Yield the pieces that `convert` takes. `scale` makes them larger."""
        if self.feeds_back:
            return row_bands(self.shape, _kernels.FEEDBACK_ROWS, by_matrix=self.by_matrix)
        return pieces(self.shape, by_matrix=self.by_matrix, scale=scale)

    def expert_of(self, piece: Piece) -> int:
        return piece.start // math.prod(self.shape[-2:]) % self._experts

    def importance_of(self, piece: Piece) -> Floats | None:
        if self.importance is None:
            return None
        return self.importance[self.expert_of(piece), piece.start % self.importance.shape[1] :]

    def convert(self, data: Bytes, piece: Piece, out: Bytes | None = None) -> Bytes:
        if out is None:
            out = np.empty(nbytes(self.target, piece.size), np.uint8)
        values, qtype = kernel_input(data, self.source)
        if self.source is QType.F64:
            overflowed = np.isinf(values.view(np.float32)) & np.isfinite(data.view(np.float64))
            if overflowed.any():
                raise self._refusal(data, piece, int(np.argmax(overflowed)))
        try:
            if self.feedback is not None and self.feeds_back:
                plan = self.feedback.plan_for(self.target, self.expert_of(piece))
                plan.convert(values, qtype, out, self.target, self.kernel_effort)
            else:
                importance = self.importance_of(piece)
                backend().convert(
                    values, qtype, out, self.target, importance, self.effort, self.streaming
                )
        except _kernels.RefusedValue as refusal:
            raise self._refusal(data, piece, refusal.args[0]) from None
        return out

    def convert_and_measure(self, data: Bytes, piece: Piece) -> "Measured":
        """Return a piece's blocks with their error. Blocks of the same type are only copied."""
        if self.target is self.source:
            return measured(data, self.source, data, self.target)
        if self.feeds_back or self.source in COPY_ONLY:
            return measured(data, self.source, self.convert(data, piece), self.target)
        out = np.empty(nbytes(self.target, piece.size), np.uint8)
        try:
            sums, counts = backend().convert_and_measure(
                data, self.source, out, self.target, self.importance_of(piece), self.effort
            )
        except _kernels.RefusedValue as refusal:
            raise self._refusal(data, piece, refusal.args[0]) from None
        return Measured(out, Difference(*sums), counts if is_quantized(self.target) else None)

    def _refusal(self, data: Bytes, piece: Piece, index: int) -> BadValueError:
        values = data.view(np.float64) if self.source is QType.F64 else decode(data, self.source)
        return BadValueError(
            refused_value(float(values[index]), piece.start + index, self.shape, self.target)
        )


@dataclass(slots=True)
class Difference:
    """The sums that measure an error. Pairs with a NaN or an infinity are only counted."""

    signal: float = 0.0
    noise: float = 0.0
    max_error: float = 0.0
    not_finite: int = 0

    def add(self, other: "Difference") -> None:
        self.signal += other.signal
        self.noise += other.noise
        self.max_error = max(self.max_error, other.max_error)
        self.not_finite += other.not_finite

    @property
    def relative_rmse(self) -> float:
        """The error relative to the original, or 1 for any error where that is all zeros."""
        return math.sqrt(self.noise / self.signal) if self.signal else float(self.noise > 0)


def difference(
    a: Bytes, a_type: QType, b: Bytes, b_type: QType, importance: Floats | None = None
) -> Difference:
    first, second = kernel_input(a, a_type), kernel_input(b, b_type)
    return Difference(*backend().compare(*first, *second, importance))


class Measured(NamedTuple):
    """A piece's encoded blocks, their error, and the histogram of their codes."""

    data: Bytes
    difference: Difference
    histogram: list[int] | None


def measured(original: Bytes, source: QType, encoded: Bytes, target: QType) -> Measured:
    if target in INTEGERS:
        return Measured(encoded, Difference(), None)
    sums = difference(original, source, encoded, target)
    counts = backend().histogram(encoded, target) if is_quantized(target) else None
    return Measured(encoded, sums, counts)

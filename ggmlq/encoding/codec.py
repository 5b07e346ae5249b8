"""The kernels, applied to one piece of a tensor."""

import math
import os
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..errors import BadValueError, quoted
from ..qtype import COPY_ONLY, QType, is_quantized, nbytes
from . import _kernels
from .array_checks import Bytes, Floats, refused_value, stored_form
from .pieces import Piece


@cache
def backend() -> _kernels.Backend:
    """The fastest that this CPU runs, unless GGMLQ_ISA names another."""
    available = {kernels.name: kernels for kernels in _kernels.backends()}
    wanted = os.environ.get("GGMLQ_ISA", "").strip().lower() or next(iter(available))
    if wanted not in available:
        raise BadValueError(
            f"GGMLQ_ISA is {quoted(wanted)}, but this CPU runs only {' and '.join(available)}."
        )
    return available[wanted]


def kernel_input(data: Bytes, qtype: QType) -> tuple[Bytes, QType]:
    """The kernels read neither float64 nor integers, so those become float32."""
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

    @property
    def by_matrix(self) -> bool:
        return self.importance is not None and len(self.importance) > 1

    def importance_of(self, piece: Piece) -> Floats | None:
        if self.importance is None:
            return None
        expert = piece.start // math.prod(self.shape[-2:]) % len(self.importance)
        return self.importance[expert, piece.start % self.importance.shape[1] :]

    def convert(self, data: Bytes, piece: Piece, out: Bytes | None = None) -> Bytes:
        if out is None:
            out = np.empty(nbytes(self.target, piece.size), np.uint8)
        values, qtype = kernel_input(data, self.source)
        importance = self.importance_of(piece)
        if self.source is QType.F64:
            overflowed = np.isinf(values.view(np.float32)) & np.isfinite(data.view(np.float64))
            if overflowed.any():
                raise self._refusal(data, piece, int(np.argmax(overflowed)))
        try:
            backend().convert(
                values, qtype, out, self.target, importance, self.effort, self.streaming
            )
        except _kernels.RefusedValue as refusal:
            raise self._refusal(data, piece, refusal.args[0]) from None
        return out

    def _refusal(self, data: Bytes, piece: Piece, index: int) -> BadValueError:
        values = data.view(np.float64) if self.source is QType.F64 else decode(data, self.source)
        return BadValueError(
            refused_value(float(values[index]), piece.start + index, self.shape, self.target)
        )


@dataclass(slots=True)
class Difference:
    """Sums over pairs of weights. Pairs with a NaN or an infinity are only counted."""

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
        """Where the original is all zeros, any error counts as 1."""
        return math.sqrt(self.noise / self.signal) if self.signal else float(self.noise > 0)


def difference(
    a: Bytes, a_type: QType, b: Bytes, b_type: QType, importance: Floats | None = None
) -> Difference:
    first, second = kernel_input(a, a_type), kernel_input(b, b_type)
    return Difference(*backend().compare(*first, *second, importance))


def code_counts(data: Bytes, qtype: QType) -> list[int] | None:
    return backend().histogram(data, qtype) if is_quantized(qtype) else None

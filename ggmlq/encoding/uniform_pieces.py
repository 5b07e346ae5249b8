"""The uniform grids' kernels, applied to a whole array in pieces."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ..qtype import QType, nbytes
from . import _kernels
from .array_checks import Bytes
from .backends import backend
from .codec import decode, kernel_input
from .pieces import Piece
from .threads import run_jobs
from .uniform import (
    GRIDS,
    ROUNDINGS,
    TERNARY_THRESHOLD,
    Uniform,
    grid_of,
    group_length,
    unusable_value,
)

# A longer group is surveyed in parts of this size, so it decides the order of sums.
_PART = 1 << 19
_PIECE = 1 << 21
_NO_THRESHOLD = -1.0


@dataclass(frozen=True)
class UniformPass:
    scheme: Uniform
    shape: tuple[int, ...]
    qtype: QType  # of both the input and the output
    read: Callable[[Piece], Bytes]
    out: Bytes
    seed: int
    threads: int | None
    streaming: bool

    @property
    def _group(self) -> int:
        return group_length(self.scheme, self.shape)

    @property
    def _grid(self) -> int:
        return GRIDS.index(grid_of(self.scheme))

    def run(self) -> None:
        total, group = math.prod(self.shape), self._group
        if group > _PART:
            self._run_long_groups()
        elif total <= _PIECE:
            self._move(Piece(0, total))
        else:
            run_jobs(self._move, _cut(0, total, _PIECE // group * group), self.threads)

    def _run_long_groups(self) -> None:
        count, group = math.prod(self.shape) // self._group, self._group
        parts = [list(_cut(n * group, group, _PART)) for n in range(count)]
        low, high, total, _ = self._survey(parts, np.full(count, _NO_THRESHOLD))
        if grid_of(self.scheme) in ("ternary", "binary"):
            low, high = np.zeros(count), (total / group).astype(np.float32)
        if grid_of(self.scheme) == "ternary":
            low = high * TERNARY_THRESHOLD
            *_, total, above = self._survey(parts, low)
            high = total / np.maximum(above, 1)

        def move(part: Piece) -> None:
            self._move(part, (float(low[part.start // group]), float(high[part.start // group])))

        # Backwards, since the cache still holds what was surveyed last.
        run_jobs(move, [part for each in parts for part in each][::-1], self.threads)

    def _survey(self, parts: list[list[Piece]], thresholds: np.ndarray) -> list[np.ndarray]:
        """Each group's lowest and highest value, sum and count."""

        def survey(part: Piece) -> tuple[float, ...]:
            data, threshold = self.read(part), float(thresholds[part.start // self._group])
            try:
                values, qtype = kernel_input(data, self.qtype)
                return _kernels.survey_part(backend(), values, qtype, self._grid, threshold)
            except _kernels.RefusedValue:
                raise self._refusal(data, part) from None

        results: list[tuple[float, ...]] = []
        run_jobs(survey, (part for each in parts for part in each), self.threads, results.append)
        low, high, total, count = np.array(results).reshape(len(parts), -1, 4).transpose(2, 0, 1)
        return [low.min(1), high.max(1), total.cumsum(1)[:, -1], count.sum(1)]

    def _move(self, piece: Piece, surveyed: tuple[float, float] | None = None) -> None:
        low, high = surveyed or (0, 0)
        settings = {
            "grid": self._grid,
            "bits": self.scheme.bits,
            "rounding": ROUNDINGS.index(self.scheme.rounding),
            "group": piece.size if surveyed else self._group,
            "seed": self.seed,
            "first": piece.start,
            "surveyed": surveyed is not None,
            "low": low,
            "high": high,
        }
        data = self.read(piece)
        values, qtype = kernel_input(data, self.qtype)
        out = self.out[nbytes(self.qtype, piece.start) :][: data.size]
        moved = out if qtype is self.qtype else np.empty_like(values)
        try:
            _kernels.move_to_levels(backend(), values, qtype, moved, settings, self.streaming)
        except _kernels.RefusedValue:
            raise self._refusal(data, piece) from None
        if moved is not out:
            out.view(np.float64)[:] = moved.view(np.float32)

    def _refusal(self, data: Bytes, piece: Piece) -> Exception:
        values = data.view(np.float64) if self.qtype is QType.F64 else decode(data, self.qtype)
        return unusable_value(values, piece.start, self.shape)


def _cut(first: int, count: int, step: int) -> Iterator[Piece]:
    return (Piece(first + at, min(step, count - at)) for at in range(0, count, step))

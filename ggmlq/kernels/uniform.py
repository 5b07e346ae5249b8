"""Grids of evenly spaced levels, as training frameworks simulate them, and their kernels."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

import numpy as np

from ..errors import BadValueError
from ..inputs import check_whole_number
from ..qtype import QType, nbytes
from . import _kernels
from .array_checks import Bytes
from .codec import decode, kernel_input
from .cpu import backend
from .pieces import Piece
from .threads import run_jobs

# Both in the kernels' order, where "binary" follows.
Grid = Literal["symmetric", "full", "asymmetric", "ternary"]
Rounding = Literal["nearest", "nearest_away", "stochastic"]
GRIDS = (*get_args(Grid), "binary")
_ROUNDINGS = get_args(Rounding)

MOST_BITS = 16
LARGEST_VALUE = 2.0**90
TERNARY_THRESHOLD = np.float32(0.7)  # of the mean magnitude

# A longer group is surveyed in parts of this size, so it decides the order of sums.
_PART = 1 << 19
_PIECE = 1 << 21
_NO_THRESHOLD = -1.0


@dataclass(frozen=True)
class Uniform:
    """Evenly spaced levels with a float scale, for `fake_quantize_array`.

    grid        "symmetric": ±(2^(bits-1) - 1), as in Paddle. "full", "asymmetric" and, for 2 bits,
                "ternary" are DeepSpeed's. One bit is binary: the sign times the mean magnitude
    groups      how many scales the whole array has; 1 is per tensor. By default each row has one
    group_size  or how many consecutive values share a scale
    rounding    "nearest" (ties to even), "nearest_away" or "stochastic"
    """

    bits: int
    _: KW_ONLY
    grid: Grid = "symmetric"
    groups: int | None = None
    group_size: int | None = None
    rounding: Rounding = "nearest"

    def __post_init__(self) -> None:
        check_whole_number(self.bits, "bits", 1, MOST_BITS)
        for name in ("groups", "group_size"):
            if getattr(self, name) is not None:
                check_whole_number(getattr(self, name), name, 1, 2**63 - 1)
        if self.groups is not None and self.group_size is not None:
            raise BadValueError("Give groups or group_size, not both.")
        for name, choices in (("grid", get_args(Grid)), ("rounding", _ROUNDINGS)):
            if getattr(self, name) not in choices:
                listed = ", ".join(map(repr, choices))
                raise BadValueError(f"{name} must be one of {listed}, not {getattr(self, name)!r}.")
        if self.grid == "ternary" and self.bits != 2:
            raise BadValueError(f"A ternary grid has 2 bits, not {self.bits}.")
        if self.grid == "asymmetric" and self.bits == 1:
            raise BadValueError("One bit is a sign; an asymmetric grid needs at least 2.")
        if grid_of(self) in ("ternary", "binary") and self.rounding != "nearest":
            raise BadValueError(f"A {grid_of(self)} grid goes by a threshold, and has no rounding.")


def grid_of(scheme: Uniform) -> str:
    return "binary" if scheme.bits == 1 else scheme.grid


def group_length(scheme: Uniform, shape: tuple[int, ...]) -> int:
    total = math.prod(shape)
    if scheme.groups is not None:
        if total % scheme.groups:
            raise BadValueError(
                f"Shape {shape} has {total} values, which do not make {scheme.groups} equal groups."
            )
        return total // int(scheme.groups)
    row = shape[-1] if shape else 1
    if scheme.group_size is None:
        return row
    if total % scheme.group_size or (row % scheme.group_size and scheme.group_size % row):
        raise BadValueError(
            f"Shape {shape} does not divide into groups of {scheme.group_size}: a group is an "
            "equal part of a row, or several whole rows."
        )
    return int(scheme.group_size)


def checked_seed(seed: Any, scheme: object, importance: object, correlations: object) -> int:
    """Return the seed, or a random one, and refuse a calibration that the scheme cannot use."""
    if isinstance(scheme, Uniform) and (importance is not None or correlations is not None):
        given = "correlations are" if importance is None else "importance is"
        raise BadValueError(f"{given} for block types: a Uniform grid searches for nothing.")
    if seed is None:
        return int.from_bytes(os.urandom(8))
    check_whole_number(seed, "seed", 0, 2**64 - 1)
    return int(seed)


def unusable_value(
    values: np.ndarray[Any, Any], start: int, shape: tuple[int, ...]
) -> BadValueError:
    """Return the error for the first value that is not finite or too large.

    `values` are flat, and begin at index `start` of an array of `shape`.
    """
    index = int(np.argmin(np.abs(values, dtype=np.float64) < LARGEST_VALUE * (1 - 2.0**-25)))
    position = tuple(int(i) for i in np.unravel_index(start + index, shape)) if shape else ()
    return BadValueError(
        f"{values[index]:.6g} at index {position[0] if len(position) == 1 else position} cannot be "
        "put on a uniform grid, whose values are finite and below 1.2e27; repair or rescale it."
    )


@dataclass(frozen=True)
class UniformPass:
    """One pass that moves a whole array onto a uniform grid, piece by piece."""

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
        """Return each group's lowest value, highest value, sum and count."""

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
            "rounding": _ROUNDINGS.index(self.scheme.rounding),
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

"""Grids of evenly spaced levels, as training frameworks simulate them."""

import math
import os
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, Literal, get_args

import numpy as np

from ..errors import BadTypeError, BadValueError

# Both in the kernels' order, where "binary" follows.
Grid = Literal["symmetric", "full", "asymmetric", "ternary"]
Rounding = Literal["nearest", "nearest_away", "stochastic"]
GRIDS = (*get_args(Grid), "binary")
ROUNDINGS = get_args(Rounding)

MOST_BITS = 16
LARGEST_VALUE = 2.0**90
TERNARY_THRESHOLD = np.float32(0.7)  # of the mean magnitude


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
        _check_count("bits", self.bits, 1, MOST_BITS)
        for name in ("groups", "group_size"):
            if getattr(self, name) is not None:
                _check_count(name, getattr(self, name), 1, 2**63 - 1)
        if self.groups is not None and self.group_size is not None:
            raise BadValueError("Give groups or group_size, not both.")
        for name, choices in (("grid", get_args(Grid)), ("rounding", ROUNDINGS)):
            if getattr(self, name) not in choices:
                listed = ", ".join(map(repr, choices))
                raise BadValueError(f"{name} must be one of {listed}, not {getattr(self, name)!r}.")
        if self.grid == "ternary" and self.bits != 2:
            raise BadValueError(f"A ternary grid has 2 bits, not {self.bits}.")
        if self.grid == "asymmetric" and self.bits == 1:
            raise BadValueError("One bit is a sign; an asymmetric grid needs at least 2.")
        if grid_of(self) in ("ternary", "binary") and self.rounding != "nearest":
            raise BadValueError(f"A {grid_of(self)} grid goes by a threshold, and has no rounding.")


def _check_count(name: str, value: Any, least: int, most: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise BadTypeError(f"{name} must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        raise BadValueError(f"{name} must be from {least} to {most}, not {value}.")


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


def checked_seed(seed: Any, scheme: object, importance: object) -> int:
    """Also refuses importance that the scheme could not use."""
    if isinstance(scheme, Uniform) and importance is not None:
        raise BadValueError("importance is for block types: a Uniform grid searches for nothing.")
    if seed is None:
        return int.from_bytes(os.urandom(8))
    _check_count("seed", seed, 0, 2**64 - 1)
    return int(seed)


def unusable_value(
    values: np.ndarray[Any, Any], start: int, shape: tuple[int, ...]
) -> BadValueError:
    """For flat values from index `start`, of which one is not finite or too large."""
    index = int(np.argmin(np.abs(values, dtype=np.float64) < LARGEST_VALUE * (1 - 2.0**-25)))
    position = tuple(int(i) for i in np.unravel_index(start + index, shape)) if shape else ()
    return BadValueError(
        f"{values[index]:.6g} at index {position[0] if len(position) == 1 else position} cannot be "
        "put on a uniform grid, whose values are finite and below 1.2e27; repair or rescale it."
    )

"""Where each format keeps its fields.

A field is a list of slices of its values, lowest bits first. A slice gives, for each value, the
position of its first bit within the block, and their common width. The fields are
    d, m      fp16 scale and minimum (Q8_K's d is float32)       q          a code per weight
    c, n      integer multipliers of d and m per sub-block       s          sums, for activations
    entry     a codebook entry per group of weights              flags      its signs, or its shift
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.array_checks import Bytes
from ..qtype import QType

Fields = dict[str, NDArray[Any]]  # one row per block
Slices = list[tuple[NDArray[Any], int]]


def _at(byte: Any, bit: Any, width: int) -> Slices:
    return [(np.atleast_1d(8 * byte + bit), width)]


def _packed(byte: int, width: int, count: int) -> Slices:
    return _at(byte, width * np.arange(count), width)


def _planes(byte: int, width: int, length: int, count: int) -> Slices:
    """Place values in planes: `length` in the lowest bits of as many bytes, then the next."""
    layer, position = divmod(np.arange(count), length)
    return _at(byte + layer * width // 8 * length + position, layer * width % 8, width)


def _half(byte: int) -> Slices:
    return _at(byte, 0, 16)


def _six_bit(first_byte: int, nibble: int) -> Slices:
    """Place the six-bit multipliers of Q4_K and Q5_K."""
    byte, late = first_byte + _J % 4, _J >= 4
    low = _at(np.where(late, 8 + _J, byte), np.where(late, nibble, 0), 4)
    return low + _at(byte, np.where(late, 6, 4), 2)


_J, _J16, _G = np.arange(8), np.arange(16), np.arange(32)  # sub-blocks, and groups of 8 weights
_K_SCALES = {"d": _half(0), "m": _half(2), "c": _six_bit(4, 0), "n": _six_bit(8, 4)}

LAYOUTS: dict[str, dict[str, Slices]] = {
    "Q4_0": {"d": _half(0), "q": _planes(2, 4, 16, 32)},
    "Q4_1": {"d": _half(0), "m": _half(2), "q": _planes(4, 4, 16, 32)},
    "Q5_0": {"d": _half(0), "q": _planes(6, 4, 16, 32) + _packed(2, 1, 32)},
    "Q5_1": {"d": _half(0), "m": _half(2), "q": _planes(8, 4, 16, 32) + _packed(4, 1, 32)},
    "Q8_0": {"d": _half(0), "q": _packed(2, 8, 32)},
    "Q8_1": {"d": _half(0), "s": _half(2), "q": _packed(4, 8, 32)},
    "Q8_K": {"d": _at(0, 0, 32), "q": _packed(4, 8, 256), "s": _packed(260, 16, 16)},
    "Q1_0": {"d": _half(0), "q": _packed(2, 1, 128)},
    "Q2_0": {"d": _half(0), "q": _packed(2, 2, 64)},
    "TQ1_0": {"q": _packed(0, 8, 52), "d": _half(52)},  # each byte holds several weights
    "TQ2_0": {"q": _planes(0, 2, 32, 256), "d": _half(64)},
    "MXFP4": {"c": _packed(0, 8, 1), "q": _planes(1, 4, 16, 32)},
    "NVFP4": {"c": _packed(0, 8, 4), "q": _planes(4, 4, 8, 64)},
    "Q2_K": {
        "c": _at(_J16, 0, 4),
        "n": _at(_J16, 4, 4),
        "q": _planes(16, 2, 32, 256),
        "d": _half(80),
        "m": _half(82),
    },
    "Q3_K": {
        "q": _planes(32, 2, 32, 256) + _planes(0, 1, 32, 256),
        "c": _planes(96, 4, 8, 16) + _planes(104, 2, 4, 16),
        "d": _half(108),
    },
    "Q4_K": {**_K_SCALES, "q": _planes(16, 4, 32, 256)},
    "Q5_K": {**_K_SCALES, "q": _planes(48, 4, 32, 256) + _planes(16, 1, 32, 256)},
    "Q6_K": {
        "q": _planes(0, 4, 64, 256) + _planes(128, 2, 32, 256),
        "c": _packed(192, 8, 16),
        "d": _half(208),
    },
    "IQ4_NL": {"d": _half(0), "q": _planes(2, 4, 16, 32)},
    "IQ4_XS": {
        "d": _half(0),
        "c": _packed(4, 4, 8) + _packed(2, 2, 8),
        "q": _planes(8, 4, 16, 256),
    },
    "IQ2_XXS": {
        "d": _half(0),
        "entry": _at(2 + _G // 4 * 8 + _G % 4, 0, 8),
        "flags": _at(6 + _G // 4 * 8, _G % 4 * 7, 7),
        "c": _at(6 + 8 * _J, 28, 4),
    },
    "IQ2_XS": {
        "d": _half(0),
        "entry": _at(2 + 2 * _G, 0, 9),
        "flags": _at(2 + 2 * _G, 9, 7),
        "c": _packed(66, 4, 16),
    },
    "IQ2_S": {
        "d": _half(0),
        "entry": _packed(2, 8, 32) + _packed(66, 2, 32),
        "flags": _packed(34, 8, 32),
        "c": _packed(74, 4, 16),
    },
    "IQ3_XXS": {
        "d": _half(0),
        "entry": _packed(2, 8, 64),
        "flags": _at(66 + _G // 4 * 4, _G % 4 * 7, 7),
        "c": _at(66 + 4 * _J, 28, 4),
    },
    "IQ3_S": {
        "d": _half(0),
        "entry": _packed(2, 8, 64) + _packed(66, 1, 64),
        "flags": _packed(74, 8, 32),
        "c": _packed(106, 4, 8),
    },
    "IQ1_S": {
        "d": _half(0),
        "entry": _packed(2, 8, 32) + _at(34 + _G // 4 * 2, _G % 4 * 3, 3),
        "c": _at(34 + 2 * _J, 12, 3),
        "flags": _at(34 + 2 * _J, 15, 1),
    },
    "IQ1_M": {
        "entry": _packed(0, 8, 32) + _at(32, 4 * _G, 3),
        "flags": _at(32, 4 * _G + 3, 1),
        "c": _at(48 + _J16 // 4 * 2, _J16 % 4 * 3, 3),
        "d": [piece for word in range(4) for piece in _at(48 + 2 * word, 12, 4)],
    },
}


def _within_bytes(slices: Slices) -> Slices:
    """Cut the slices that cross a byte's edge into bytes, or single bits."""
    result = []
    for positions, width in slices:
        if (positions % 8 + width <= 8).all():
            step = width
        elif width % 8 == 0:
            step = 8
        else:
            step = 1
        result += [(positions + start, step) for start in range(0, width, step)]
    return result


def _width(slices: Slices) -> int:
    return sum(width for _, width in slices)


def unpack(blocks: Bytes, qtype: QType) -> Fields:
    """Return the blocks' fields: d and m as float32, and the rest as unsigned integers."""
    fields = {}
    for name, slices in LAYOUTS[qtype.name].items():
        values, done = np.zeros((len(blocks), len(slices[0][0])), np.uint32), 0
        for positions, width in _within_bytes(slices):
            shifted = blocks[:, positions // 8] >> (positions % 8).astype(np.uint8)
            bits = shifted & ((1 << width) - 1)
            values |= bits.astype(np.uint32) << done
            done += width
        if name not in ("d", "m"):
            fields[name] = values.view(np.int32)
        else:
            floats = values.view("f4") if done == 32 else values.astype(np.uint16).view("f2")
            fields[name] = floats.astype(np.float32)
    return fields


def pack(fields: Fields, qtype: QType) -> Bytes:
    """Return the blocks that store these fields, with negative integers in two's complement."""
    blocks = np.zeros((len(next(iter(fields.values()))), qtype.block_bytes), np.uint8)
    for name, slices in LAYOUTS[qtype.name].items():
        values = fields[name]
        if name in ("d", "m") or (name, qtype) == ("s", QType.Q8_1):
            size = _width(slices) // 8
            values = values.astype(f"f{size}").view(f"i{size}")
        values = values.astype(np.int32)
        for positions, width in _within_bytes(slices):
            bits = (values & ((1 << width) - 1)).astype(np.uint8)
            for shift in sorted(set((positions % 8).tolist())):
                here = positions % 8 == shift
                blocks[:, positions[here] // 8] |= bits[:, here] << shift
            values = values >> width
    return blocks

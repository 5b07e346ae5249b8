"""From a block's fields to its weights: y = scale * level, plus an offset, in float32."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.array_checks import Floats
from ..qtype import CODEBOOKS, QType
from ._codebooks import codebook
from ._layouts import Fields

IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
FP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])
_SIGNED_BYTES = np.arange(256, dtype=np.uint8).view(np.int8)

# What each code stands for. In the other formats, itself.
_LEVELS: dict[str, NDArray[Any]] = {
    "Q1_0": np.array([-1, 1]),
    **dict.fromkeys(("Q2_0", "TQ1_0", "TQ2_0"), np.arange(4) - 1),
    "Q3_K": np.arange(8) - 4,
    "Q4_0": np.arange(16) - 8,
    "Q5_0": np.arange(32) - 16,
    "Q6_K": np.arange(64) - 32,
    **dict.fromkeys(("Q8_0", "Q8_1", "Q8_K"), _SIGNED_BYTES),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), IQ4_LEVELS),
    **dict.fromkeys(("MXFP4", "NVFP4"), FP4_LEVELS),
}

# A codebook format's scale is d * (2c + 1) * unit.
CODEBOOK_UNITS = {"IQ2_XXS": 1 / 8, "IQ2_XS": 1 / 8, "IQ2_S": 1 / 8, "IQ3_XXS": 1 / 4}
EVEN_SIGNS = ("IQ2_XXS", "IQ2_XS", "IQ3_XXS")  # the eighth sign makes the negatives even
IQ1_SHIFT = 0.125
SHIFT_SPANS = {QType.IQ1_S: 32, QType.IQ1_M: 8}  # weights that share a shift

# TQ1_0: the byte, and the base-3 digit in it, of each weight.
TRIT_BYTES = np.r_[
    np.tile(np.arange(32), 5), np.tile(np.arange(32, 48), 5), np.tile(np.arange(48, 52), 4)
]
TRIT_DIGITS = np.r_[np.arange(160) // 32, np.arange(80) // 16, np.arange(16) // 4]


def mxfp4_scales(exponents: NDArray[Any]) -> Floats:
    return np.asarray(np.ldexp(1.0, exponents - 128), np.float32)


def nvfp4_scales(e4m3: NDArray[Any]) -> Floats:
    exponent, mantissa = e4m3 >> 3 & 15, e4m3 & 7
    scales = np.where(exponent == 0, mantissa * 2.0**-10, (8 + mantissa) * 2.0 ** (exponent - 11))
    return np.where(e4m3 == 0x7F, 0, scales).astype(np.float32)


def entries_of(qtype: QType) -> Floats:
    return codebook("iq1" if qtype in SHIFT_SPANS else qtype.name.lower())


def _per_weight(values: NDArray[Any], qtype: QType) -> NDArray[Any]:
    return np.repeat(values, qtype.block_size // values.shape[1], axis=1)


def _levels(fields: Fields, qtype: QType) -> Floats:
    if qtype in CODEBOOKS:
        levels: Floats = entries_of(qtype)[fields["entry"]].reshape(-1, 256)
        if qtype in SHIFT_SPANS:
            shifts = np.where(_per_weight(fields["flags"], qtype), -IQ1_SHIFT, IQ1_SHIFT)
            return levels + shifts.astype(np.float32)
        signs = fields["flags"][:, :, None] >> np.arange(8) & 1
        if qtype.name in EVEN_SIGNS:
            signs[:, :, 7] = signs.sum(axis=2) % 2
        return np.where(signs.reshape(-1, 256), -levels, levels)
    codes = fields["q"]
    if qtype is QType.TQ1_0:
        # A byte is a base-3 fraction of 256, so each tripling brings the next digit to the top.
        fractions = codes[:, TRIT_BYTES] * 3**TRIT_DIGITS % 256
        codes = fractions * 3 // 256
    return np.asarray(_LEVELS[qtype.name][codes] if qtype.name in _LEVELS else codes, np.float32)


def _scales(fields: Fields, qtype: QType) -> Floats:
    if "c" not in fields:
        return fields["d"]
    c = fields["c"]
    if qtype in (QType.MXFP4, QType.NVFP4):
        return mxfp4_scales(c) if qtype is QType.MXFP4 else nvfp4_scales(c)
    if qtype in CODEBOOKS:
        c = (2 * c + 1) * CODEBOOK_UNITS.get(qtype.name, 1)
    elif qtype in (QType.Q3_K, QType.IQ4_XS):
        c = c - 32
    elif qtype is QType.Q6_K:
        c = _SIGNED_BYTES[c]
    return np.asarray(fields["d"] * c.astype(np.float32))


def decode(fields: Fields, qtype: QType) -> Floats:
    weights: Floats = _per_weight(_scales(fields, qtype), qtype) * _levels(fields, qtype)
    if "n" in fields:
        weights -= _per_weight(fields["m"] * fields["n"].astype(np.float32), qtype)
    elif "m" in fields:
        weights += fields["m"]
    return weights

"""The encoders that are closed formulas, in float32 step by step as ggml defines them.

F32, F16 and BF16 follow ggml's treatment of NaN, which is not NumPy's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.array_checks import Bytes, Floats, widen_bfloat16
from ..qtype import QType
from ._decoding import FP4_LEVELS, TRIT_BYTES, TRIT_DIGITS, mxfp4_scales, nvfp4_scales
from ._layouts import Fields

F = np.float32
_NVFP4_LIMIT = 3136  # half a step beyond the top level at the top scale


def widen(values: NDArray[Any], qtype: QType) -> Floats:
    """Convert to float32 from floats, or BF16's bits. An F16 NaN only becomes quiet."""
    if qtype is QType.BF16:
        return widen_bfloat16(values)
    wide = np.array(values, np.float32, order="C")
    if qtype is QType.F16:
        wide.view(np.uint32)[np.isnan(wide)] |= 0x400000
    return wide


def from_bytes(data: Bytes, qtype: QType) -> Floats:
    return widen(data.view({QType.F32: "f4", QType.F16: "f2", QType.BF16: "u2"}[qtype]), qtype)


def narrow(x: Floats, qtype: QType) -> Bytes:
    """Return the bytes of floats that are rounded to nearest, with ties to even."""
    if qtype is QType.F32:
        return x.view(np.uint8)
    bits = x.view(np.uint32)
    upper = bits >> 16
    if qtype is QType.F16:
        halves = np.where(
            np.isnan(x), upper & 0x8000 | 0x7E00, x.astype(np.float16).view(np.uint16)
        )
    else:
        halves = np.where(np.isnan(x), upper | 0x40, (bits + 0x7FFF + (upper & 1)) >> 16)
    return halves.astype(np.uint16).view(np.uint8)


def _first(x: Floats, pick: Callable[..., Any], key: Floats) -> Floats:
    return np.take_along_axis(x, pick(key, axis=1)[:, None], axis=1)


def _largest(x: Floats) -> Floats:
    return np.asarray(np.abs(x).max(axis=1, keepdims=True))


def _peak(x: Floats) -> Floats:
    """Return the first weight of largest magnitude, or +0 for a block of zeros."""
    return _first(x, np.argmax, np.abs(x)) + F(0)


def _reciprocal(d: Floats) -> Floats:
    return np.where(np.isfinite(F(1) / d), F(1) / d, F(0))


def _zero_if_tiny(q: NDArray[Any], d: Floats) -> NDArray[Any]:
    """Write code 0 where d cannot be inverted, as ggml's x86 builds do. The stored d is 0."""
    return np.where((d != 0) & (_reciprocal(d) == 0), 0, q)


def _round_away(t: Floats) -> NDArray[Any]:
    return np.trunc(t + np.copysign(0.5, t, dtype=np.float64))


def _symmetric(x: Floats, half: int) -> Fields:
    d = _peak(x) / F(-half)
    q = np.minimum(np.trunc(x * _reciprocal(d) + F(half + 0.5)), 2 * half - 1)
    return {"d": d, "q": _zero_if_tiny(q, d)}


def _affine(x: Floats, top: int) -> Fields:
    lo, hi = _first(x, np.argmin, x), _first(x, np.argmax, x)
    d = (hi - lo) / F(top)
    return {"d": d, "m": lo, "q": np.trunc((x - lo) * _reciprocal(d) + F(0.5))}


def _bytes(x: Floats) -> Fields:
    d = _largest(x) / F(127)
    return {"d": d, "q": _round_away(x * _reciprocal(d))}


def _q8_1(x: Floats) -> Fields:
    fields = _bytes(x)
    sums = fields["q"].sum(axis=1, keepdims=True) + 0.0  # an integer sum is never -0
    return fields | {"s": sums.astype(F) * fields["d"]}


def _q8_k(x: Floats) -> Fields:
    peak = _peak(x)
    inverse = F(-127) / peak
    q = np.minimum(np.rint(np.where(np.isfinite(inverse), inverse, F(0)) * x), 127)
    return {
        "d": np.where(peak == 0, F(0), F(1) / inverse),
        "q": q,
        "s": q.reshape(-1, 16, 16).sum(2),
    }


def _trits(x: Floats) -> Fields:
    d = _largest(x)
    return {"d": d, "q": _round_away(x * _reciprocal(d)) + 1}


def _q2_0(x: Floats) -> Fields:
    fields = _trits(x)
    return fields | {"q": _zero_if_tiny(fields["q"], fields["d"])}


def _tq1_0(x: Floats) -> Fields:
    fields, values = _trits(x), np.zeros((len(x), 52))
    for digit in range(5):
        here = digit == TRIT_DIGITS
        values[:, TRIT_BYTES[here]] += fields["q"][:, here] * 3 ** (4 - digit)
    return fields | {"q": (256 * values + 242) // 243}


def _q1_0(x: Floats) -> Fields:
    one_at_a_time = np.cumsum(np.abs(x), axis=1, dtype=F)[:, -1:]
    return {"d": one_at_a_time / F(128), "q": x >= 0}


def _fp4_codes(x: Floats, scales: Floats) -> NDArray[Any]:
    distances = np.abs(FP4_LEVELS.astype(F) * scales[:, :, None] - x[:, :, None])
    return np.asarray(distances.argmin(axis=2))


def _mxfp4(x: Floats) -> Fields:
    power = np.floor(np.log2(_largest(x), dtype=np.float64).astype(F))
    exponents = np.clip(np.nan_to_num(power) + 125, 0, 253).astype(np.int32)
    return {"c": exponents, "q": _fp4_codes(x, mxfp4_scales(exponents))}


def _nvfp4(x: Floats) -> Fields:
    parts = x.reshape(-1, 16)
    w = _largest(parts) / F(6)
    mantissa, exponent = np.frexp(w.astype(np.float64))
    normal = 8 * (exponent + 5) + np.floor(16 * mantissa + 0.5)  # 4 bits, ties upward
    subnormal = np.minimum(7, np.trunc(w * F(512) + F(0.5)))
    e4m3 = np.where(w < 2.0**-6, subnormal, np.where(w < 248, normal, 0x7E)).astype(np.int32)
    return {"c": e4m3.reshape(-1, 4), "q": _fp4_codes(parts, nvfp4_scales(e4m3)).reshape(x.shape)}


_FORMULAS: dict[str, Callable[[Floats], Fields]] = {
    "Q4_0": partial(_symmetric, half=8),
    "Q5_0": partial(_symmetric, half=16),
    "Q4_1": partial(_affine, top=15),
    "Q5_1": partial(_affine, top=31),
    "Q8_0": _bytes,
    "Q8_1": _q8_1,
    "Q8_K": _q8_k,
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
    "TQ1_0": _tq1_0,
    "TQ2_0": _trits,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}


def encode(x: Floats, qtype: QType) -> Fields:
    return _FORMULAS[qtype.name](x)


def holds(x: Floats, qtype: QType) -> NDArray[np.bool_]:
    """Say for each block whether its scales are finite as stored."""
    largest = _largest(x)[:, 0]
    if qtype in (QType.MXFP4, QType.NVFP4):
        return largest < (np.inf if qtype is QType.MXFP4 else _NVFP4_LIMIT)
    held, large = np.ones(len(x), np.bool_), largest >= 2000  # smaller weights fit every format
    fields = encode(x[large], qtype)
    if qtype is QType.Q8_K:
        scales = fields["d"] * F(127)
    else:
        halves = [fields[name] for name in ("d", "m", "s") if name in fields]
        scales = np.hstack(halves).astype(np.float16)
    held[large] = np.isfinite(scales).all(axis=1)
    return held

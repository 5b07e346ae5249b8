"""F32, F16 and BF16, with ggml's treatment of NaN, which is not NumPy's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..encoding.array_checks import Bytes, Floats, widen_bfloat16
from ..qtype import QType


def widen(values: NDArray[Any], qtype: QType) -> Floats:
    """BF16 comes as its bits. An F16 NaN keeps its sign and payload, and becomes quiet."""
    if qtype is QType.BF16:
        return widen_bfloat16(values)
    wide = np.array(values, np.float32, order="C")
    if qtype is QType.F16:
        wide.view(np.uint32)[np.isnan(wide)] |= 0x400000
    return wide


def from_bytes(data: Bytes, qtype: QType) -> Floats:
    return widen(data.view({QType.F32: "f4", QType.F16: "f2", QType.BF16: "u2"}[qtype]), qtype)


def narrow(x: Floats, qtype: QType) -> Bytes:
    """To nearest, ties to even."""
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

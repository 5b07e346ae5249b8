"""Tensors that are stored as one number for each weight, in any of safetensors' types."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from ...files.safetensors import BITS, Entry
from ...kernels.array_checks import Bytes, Floats
from ...kernels.pieces import Piece
from ...model.tensor import LazyTensor
from ...model.views import transposed
from ...qtype import COPY_ONLY, FLOATS, QType
from .codes import looked_up

USE_FLOATS = "start from the model's float or FP8 weights"
ALREADY_QUANTIZED = (
    "belongs to weights that are already quantized (GPTQ, AWQ or the like), but not in a way that "
    f"config.json states and ggmlq reads; add the model's own config.json, or {USE_FLOATS}"
)

_NATIVE = {qtype.name: qtype for qtype in FLOATS | COPY_ONLY} | {"BOOL": QType.I8}
_UNSIGNED = {"U8": QType.I16, "U16": QType.I32, "U32": QType.I64}  # GGML has signed types only
# Each type's mantissa bits, its exponent's bias, and its codes that are no number.
FP8 = {
    "F8_E4M3": (3, 7, [0x7F, 0xFF]),
    "F8_E5M2": (2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "F8_E4M3FNUZ": (3, 8, [0x80]),
    "F8_E5M2FNUZ": (2, 16, [0x80]),
}
_FEWEST_FOR_PAIRS = 1 << 15


def plain_tensor(entry: Entry) -> LazyTensor:
    """Return an entry as a tensor of the nearest GGML type. FP8 becomes F32, at face value."""
    if len(entry.shape) == 2 and entry.strides == (1, entry.shape[0]):
        return transposed(plain_tensor(replace(entry, shape=entry.shape[::-1], strides=None)))
    if entry.dtype in _NATIVE and entry.strides is None:
        qtype = _NATIVE[entry.dtype]
        return tensor_like(entry, qtype, entry.file.tensor_reader(entry.offset, qtype))
    if entry.dtype in _NATIVE:
        return tensor_like(entry, _NATIVE[entry.dtype], partial(_read_native, entry))
    if entry.dtype in _UNSIGNED:
        return tensor_like(entry, _UNSIGNED[entry.dtype], partial(_read_unsigned, entry))
    if entry.dtype.startswith("F8"):
        return tensor_like(entry, QType.F32, partial(_read_fp8, entry))
    raise entry.error(f"is {entry.dtype}, which no GGML type holds; {USE_FLOATS}")


def tensor_like(entry: Entry, qtype: QType, read: Callable[[Piece], Bytes]) -> LazyTensor:
    return LazyTensor(entry.name, entry.shape, qtype, read, checkpoint_names=(entry.name,))


def _read_native(entry: Entry, piece: Piece) -> Bytes:
    return entry.read(piece.start, piece.size)


def _read_unsigned(entry: Entry, piece: Piece) -> Bytes:
    size = BITS[entry.dtype] // 8
    return _read_native(entry, piece).view(f"<u{size}").astype(f"<i{2 * size}").view(np.uint8)


def _read_fp8(entry: Entry, piece: Piece) -> Bytes:
    return fp8_floats(_read_native(entry, piece), entry.dtype)


def fp8_floats(codes: Bytes, dtype: str) -> Bytes:
    """Return the codes' face values, as the bytes of F32."""
    if len(codes) < _FEWEST_FOR_PAIRS or len(codes) % 2:
        return fp8_values(dtype).take(codes, mode="wrap").view(np.uint8)
    return looked_up(_fp8_pairs(dtype), codes.view("<u2")).view(np.uint8)


@cache
def fp8_values(dtype: str) -> Floats:
    codes = np.arange(256)
    if dtype == "F8_E8M0":
        return np.append(np.ldexp(1.0, codes[:-1] - 127), np.nan).astype(np.float32)
    bits, bias, not_numbers = FP8[dtype]
    exponent, mantissa = np.divmod(codes & 0x7F, 1 << bits)
    values = np.ldexp(mantissa / (1 << bits) + (exponent > 0), np.maximum(exponent, 1) - bias)
    if dtype == "F8_E5M2":
        values[codes & 0x7F == 0x7C] = np.inf
    values = np.where(codes < 0x80, values, -values)
    values[not_numbers] = np.nan
    return np.asarray(values, np.float32)


@cache
def _fp8_pairs(dtype: str) -> NDArray[np.uint64]:
    """Return a table that decodes two codes at a time, which is twice as fast."""
    codes = np.arange(1 << 16, dtype="<u2").view(np.uint8)
    return fp8_values(dtype)[codes].view(np.uint64)

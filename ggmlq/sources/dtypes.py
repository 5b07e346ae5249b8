"""From a file's entries to tensors of GGML's types. FP8 gets its scales here."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..containers.entry import BITS, Entry
from ..encoding.array_checks import Bytes, Floats
from ..encoding.pieces import Piece
from ..errors import quoted
from ..model.tensor import LazyTensor
from ..model.views import float_rows, from_rows, matrix_of, stack_of, transposed
from ..parsing.settings import Settings
from ..qtype import COPY_ONLY, FLOATS, INTEGERS, QType
from ..remarks import warn
from .packed import ALREADY_QUANTIZED, USE_FLOATS, refuse_packed

_NATIVE = {qtype.name: qtype for qtype in FLOATS | COPY_ONLY} | {"BOOL": QType.I8}
_UNSIGNED = {"U8": QType.I16, "U16": QType.I32, "U32": QType.I64}  # GGML has signed types only
# mantissa bits, exponent bias, and the codes that are no number
_FP8 = {
    "F8_E4M3": (3, 7, [0x7F, 0xFF]),
    "F8_E5M2": (2, 15, [0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF]),
    "F8_E4M3FNUZ": (3, 8, [0x80]),
    "F8_E5M2FNUZ": (2, 16, [0x80]),
}
_USUAL_BLOCK = 128
_ACTIVATION_SCALE = re.compile(
    r".*\.((input|output|activation|k|v|kv|q|prob)_scale|input_scale_ub|scale_input)|scaled_fp8"
)


@cache
def _fp8_values(dtype: str) -> Floats:
    codes = np.arange(256)
    if dtype == "F8_E8M0":
        return np.append(np.ldexp(1.0, codes[:-1] - 127), np.nan).astype(np.float32)
    bits, bias, not_numbers = _FP8[dtype]
    exponent, mantissa = np.divmod(codes & 0x7F, 1 << bits)
    values = np.ldexp(mantissa / (1 << bits) + (exponent > 0), np.maximum(exponent, 1) - bias)
    if dtype == "F8_E5M2":
        values[codes & 0x7F == 0x7C] = np.inf
    values = np.where(codes < 0x80, values, -values)
    values[not_numbers] = np.nan
    return np.asarray(values, np.float32)


def _plain_tensor(entry: Entry) -> LazyTensor:
    if len(entry.shape) == 2 and entry.strides == (1, entry.shape[0]):
        return transposed(_plain_tensor(replace(entry, shape=entry.shape[::-1], strides=None)))

    def widened(qtype: QType, widen: Callable[[Bytes], NDArray[Any]]) -> LazyTensor:
        def read(piece: Piece) -> Bytes:
            return widen(entry.read(piece.start, piece.size)).view(np.uint8)

        return LazyTensor(entry.name, entry.shape, qtype, read, checkpoint_names=(entry.name,))

    dtype, size = entry.dtype, BITS[entry.dtype] // 8
    if dtype in _NATIVE:
        return widened(_NATIVE[dtype], lambda data: data)
    if dtype in _UNSIGNED:
        return widened(_UNSIGNED[dtype], lambda d: d.view(f"<u{size}").astype(f"<i{2 * size}"))
    if dtype.startswith("F8"):
        return widened(QType.F32, _fp8_values(dtype).take)
    raise entry.error(f"is {dtype}, which no GGML type holds; {USE_FLOATS}")


def _scale_names(name: str) -> list[str]:
    """Both `_scale` and `_scale_inv` are factors to multiply by."""
    names = [f"{name}_scale", f"{name}_scale_inv"]
    stem = name.removesuffix("weight")
    return names + ([f"{stem}scale_weight", f"{stem}scale"] if stem != name else [])


def as_tensors(entries: Sequence[Entry], config: Settings) -> list[LazyTensor]:
    refuse_packed(entries, config)
    by_name = {entry.name: entry for entry in entries}
    tensors = {entry.name: _plain_tensor(entry) for entry in entries}
    unscaled, scales = [], set[str]()
    for entry in entries:
        found = [name for name in _scale_names(entry.name) if name in by_name]
        if entry.dtype in _FP8 and len(found) > 1:
            raise entry.error(f"has two scales, {quoted(found[0])} and {quoted(found[1])}")
        if entry.dtype in _FP8 and found:
            codes, scale = tensors[entry.name], tensors[found[0]]
            tensors[entry.name] = _with_scales(codes, scale, by_name[found[0]], config)
            scales.add(found[0])
        elif entry.dtype in _FP8:
            unscaled.append(entry)
        elif _is_scaled(tensors[entry.name], found):
            raise entry.error(ALREADY_QUANTIZED)
    if unscaled:
        _check_plain_cast(unscaled, entries, bool(scales or config.get("quantization_config")))
        warn(
            f"{len(unscaled)} FP8 tensors, such as {quoted(unscaled[0].name)}, come without scales "
            "and are taken at face value."
        )
    return [
        tensor
        for name, tensor in tensors.items()
        if name not in scales and not (scales and _ACTIVATION_SCALE.fullmatch(name))
    ]


def _is_scaled(tensor: LazyTensor, scale_names: list[str]) -> bool:
    """Beside a float weight, a mere `scale` may be a parameter of its own."""
    certain = any(name.endswith(("weight_scale", "weight_scale_inv")) for name in scale_names)
    return certain or (bool(scale_names) and tensor.qtype in INTEGERS)


def _check_plain_cast(unscaled: list[Entry], entries: Sequence[Entry], expected: bool) -> None:
    parts = (entry.name.rpartition(".") for entry in entries if entry.dtype not in _FP8)
    modules_with_scales = {module for module, _, last in parts if "scale" in last}
    for entry in unscaled:
        if expected or entry.name.rpartition(".")[0] in modules_with_scales:
            raise entry.error(
                f"is FP8, and its scale, such as {quoted(entry.name + '_scale')}, is missing; "
                "use a complete checkpoint"
            )


def _with_scales(
    codes: LazyTensor, scale: LazyTensor, scale_entry: Entry, config: Settings
) -> LazyTensor:
    if scale.qtype in INTEGERS:
        raise scale_entry.error(f"holds integers, so it is no scale known here; {USE_FLOATS}")

    def read_with_one_scale(piece: Piece) -> Bytes:
        with np.errstate(all="ignore"):  # the encoder refuses what is not finite
            values: Floats = codes.read(piece).view(np.float32) * scale.read_floats()
        return values.view(np.uint8)

    if scale.size == 1:
        return replace(codes, read=read_with_one_scale)
    if len(codes.shape) == 3 and codes.size and scale.shape[:1] == codes.shape[:1]:  # experts
        return stack_of(
            codes.shape[0],
            lambda n: _with_scales(matrix_of(codes, n), matrix_of(scale, n), scale_entry, config),
        )
    height, width = _block_shape(codes.shape, scale.shape, scale_entry, config)

    def rows(first: int, stop: int) -> Floats:
        values = float_rows(codes, first, stop)
        factors = float_rows(scale, first // height, (stop - 1) // height + 1)
        factors = factors[np.arange(first, stop) // height - first // height]
        if factors.shape[1] > 1:
            factors = np.repeat(factors, width, axis=1)[:, : values.shape[1]]
        with np.errstate(all="ignore"):
            values *= factors
        return values

    return from_rows(codes, codes.shape, QType.F32, rows)


def _block_shape(
    shape: tuple[int, ...], scales: tuple[int, ...], scale: Entry, config: Settings
) -> list[int]:
    """How many rows and columns share a scale."""
    grid, quantization = (*scales, 1)[:2], config.section("quantization_config")
    if len(shape) == 2 and len(scales) in (1, 2) and 0 not in (*grid, *shape):
        axes = list(zip(shape, grid, strict=True))
        even = [size // count if size % count == 0 else 0 for size, count in axes]
        candidates = [[_USUAL_BLOCK] * 2, even]
        if quantization.get("weight_block_size") is not None:
            candidates = [quantization.indices("weight_block_size")]
        if len(scales) == 1:
            candidates = []
        for block in (*candidates, [1, shape[1]]):
            if len(block) == 2 and 0 not in block:
                needed = tuple(-(-size // n) for size, n in zip(shape, block, strict=True))
                if needed == grid:
                    return block
    raise scale.error(
        f"has shape {scale.shape}, which is not one scale per tensor, row or block of "
        f"{shape}; check weight_block_size in config.json"
    )

"""From a file's entries to tensors of GGML's types. FP8 gets its scales here."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from ...errors import quoted
from ...files.safetensors import BITS, Entry
from ...kernels.array_checks import Bytes, Floats
from ...kernels.pieces import Piece
from ...model.tensor import LazyTensor
from ...model.views import (
    as_float32,
    float_rows,
    from_rows,
    matrix_of,
    stack_of,
    stored_rows,
    transposed,
)
from ...qtype import COPY_ONLY, FLOATS, INTEGERS, QType
from ...remarks import warn
from ...settings import Settings
from .packed import ALREADY_QUANTIZED, USE_FLOATS, refuse_packed

Block = Sequence[int]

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
_LOOKUPS_AT_ONCE = 1 << 15
_ACTIVATION_SCALE = re.compile(
    r".*\.((input|output|activation|k|v|kv|q|prob)_scale|input_scale_ub|scale_input)"
)
# ComfyUI announces scales with these: for all that shares the first's prefix, or for one layer.
_SCALED_MODEL, _SCALED_LAYER = "scaled_fp8", "comfy_quant"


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


@cache
def _fp8_pairs(dtype: str) -> NDArray[np.uint64]:
    """For two codes at a time, which is twice as fast."""
    codes = np.arange(1 << 16, dtype="<u2").view(np.uint8)
    return _fp8_values(dtype)[codes].view(np.uint64)


def _read_native(entry: Entry, piece: Piece) -> Bytes:
    return entry.read(piece.start, piece.size)


def _read_unsigned(entry: Entry, piece: Piece) -> Bytes:
    size = BITS[entry.dtype] // 8
    return _read_native(entry, piece).view(f"<u{size}").astype(f"<i{2 * size}").view(np.uint8)


def _read_fp8(entry: Entry, piece: Piece) -> Bytes:
    codes, values = _read_native(entry, piece), np.empty(piece.size, np.float32)
    if piece.size < _LOOKUPS_AT_ONCE or piece.size % 2:
        return _fp8_values(entry.dtype).take(codes, out=values, mode="wrap").view(np.uint8)
    pairs, out = codes.view("<u2"), values.view(np.uint64)
    for first in range(0, len(pairs), _LOOKUPS_AT_ONCE):  # NumPy copies the indices it is given
        part = slice(first, first + _LOOKUPS_AT_ONCE)
        _fp8_pairs(entry.dtype).take(pairs[part], out=out[part], mode="wrap")
    return values.view(np.uint8)


def _lazy(entry: Entry, qtype: QType, read: Callable[[Piece], Bytes]) -> LazyTensor:
    return LazyTensor(entry.name, entry.shape, qtype, read, checkpoint_names=(entry.name,))


def _plain_tensor(entry: Entry) -> LazyTensor:
    if len(entry.shape) == 2 and entry.strides == (1, entry.shape[0]):
        return transposed(_plain_tensor(replace(entry, shape=entry.shape[::-1], strides=None)))
    if entry.dtype in _NATIVE and entry.strides is None:
        qtype = _NATIVE[entry.dtype]
        return _lazy(entry, qtype, entry.file.tensor_reader(entry.offset, qtype))
    if entry.dtype in _NATIVE:
        return _lazy(entry, _NATIVE[entry.dtype], partial(_read_native, entry))
    if entry.dtype in _UNSIGNED:
        return _lazy(entry, _UNSIGNED[entry.dtype], partial(_read_unsigned, entry))
    if entry.dtype.startswith("F8"):
        return _lazy(entry, QType.F32, partial(_read_fp8, entry))
    raise entry.error(f"is {entry.dtype}, which no GGML type holds; {USE_FLOATS}")


def _scale_names(name: str) -> list[str]:
    """Both `_scale` and `_scale_inv` are factors to multiply by."""
    names = [f"{name}_scale", f"{name}_scale_inv"]
    stem = name.removesuffix("weight")
    return names + ([f"{stem}scale_weight", f"{stem}scale"] if stem != name else [])


def as_tensors(entries: Sequence[Entry], config: Settings) -> list[LazyTensor]:
    refuse_packed(entries, config)
    _refuse_placeholders(entries)
    by_name = {entry.name: entry for entry in entries}
    markers = {n for n in by_name if n.rpartition(".")[2] in (_SCALED_MODEL, _SCALED_LAYER)}
    marked = tuple(name.removesuffix(name.rpartition(".")[2]) for name in markers)
    entries = [entry for entry in entries if entry.name not in markers]
    scale_of, unscaled = {}, []
    for entry in entries:
        found = [name for name in _scale_names(entry.name) if name in by_name]
        if entry.dtype in _FP8 and len(found) > 1:
            raise entry.error(f"has two scales, {quoted(found[0])} and {quoted(found[1])}")
        # Under a marker, ComfyUI scales a float weight too.
        is_marked = (
            found and entry.dtype in ("F32", "F16", "BF16") and entry.name.startswith(marked)
        )
        if found and (entry.dtype in _FP8 or (is_marked and found[0].endswith("scale_weight"))):
            scale_of[entry.name] = by_name[found[0]]
        elif entry.dtype in _FP8:
            unscaled.append(entry)
        elif found and _is_scaled(_plain_tensor(entry), found):
            raise entry.error(ALREADY_QUANTIZED)
    scales = {scale.name for scale in scale_of.values()}
    for name, factors in scale_of.items():
        if name.removesuffix("weight") + _SCALED_LAYER in markers and math.prod(factors.shape) > 1:
            raise factors.error(f"holds block scales in ComfyUI's own order; {USE_FLOATS}")
    if unscaled:
        everywhere = ("",) if scales or config.get("quantization_config") else ()
        _check_plain_cast(unscaled, entries, marked or everywhere)
        warn(
            f"{len(unscaled)} FP8 tensors, such as {quoted(unscaled[0].name)}, come without scales "
            "and are taken at face value."
        )
    blocks: dict[object, Block] = {}  # a model has tens of thousands of tensors, of few shapes
    tensors = []
    for entry in entries:
        if scale := scale_of.get(entry.name):
            kind = (entry.shape, scale.shape, scale.dtype)
            if kind not in blocks:
                blocks[kind] = _block_shape(entry, scale, config)
            tensors.append(_with_scales(entry, scale, blocks[kind]))
        elif entry.name not in scales and not (scales and _ACTIVATION_SCALE.fullmatch(entry.name)):
            tensors.append(_plain_tensor(entry))
    return tensors


def _is_scaled(tensor: LazyTensor, scale_names: list[str]) -> bool:
    """Beside a float weight, a mere `scale` may be a parameter of its own."""
    certain = any(name.endswith(("weight_scale", "weight_scale_inv")) for name in scale_names)
    return certain or (bool(scale_names) and tensor.qtype in INTEGERS)


def _refuse_placeholders(entries: Sequence[Entry]) -> None:
    for entry in entries:
        if (entry.shape == (0,) and entry.name.endswith("weight")) or "_flat_param" in entry.name:
            raise entry.error(
                "is a placeholder, as DeepSpeed ZeRO-3 and FSDP save for weights that are spread "
                "over GPUs; gather them first, for ZeRO with zero_to_fp32.py"
            )


def _check_plain_cast(
    unscaled: list[Entry], entries: Sequence[Entry], scaled: tuple[str, ...]
) -> None:
    """`scaled` has the prefixes under which FP8 must come with scales."""
    parts = (entry.name.rpartition(".") for entry in entries if entry.dtype not in _FP8)
    modules_with_scales = {module for module, _, last in parts if "scale" in last}
    for entry in unscaled:
        if entry.name.startswith(scaled) or entry.name.rpartition(".")[0] in modules_with_scales:
            raise entry.error(
                f"is FP8, and its scale, such as {quoted(entry.name + '_scale')}, is missing; "
                "use a complete checkpoint"
            )


def _with_scales(entry: Entry, scale: Entry, block: Block) -> LazyTensor:
    if entry.strides:  # its view keeps bands between reads
        return _scaled(as_float32(_plain_tensor(entry)), _plain_tensor(scale), block)
    return _lazy(entry, QType.F32, partial(_read_scaled, entry, scale, block))


def _read_scaled(entry: Entry, scale: Entry, block: Block, piece: Piece) -> Bytes:
    """The views are made here, since making them all would be most of the time of opening."""
    return _scaled(as_float32(_plain_tensor(entry)), _plain_tensor(scale), block).read(piece)


def _scaled(codes: LazyTensor, scale: LazyTensor, block: Block) -> LazyTensor:
    def read_with_one_scale(piece: Piece) -> Bytes:
        with np.errstate(all="ignore"):  # the encoder refuses what is not finite
            values: Floats = codes.read(piece).view(np.float32) * scale.read_floats()
        return values.view(np.uint8)

    if scale.size == 1:
        return replace(codes, read=read_with_one_scale)
    if len(codes.shape) == 3:
        return stack_of(
            codes.shape[0], lambda n: _scaled(matrix_of(codes, n), matrix_of(scale, n), block)
        )
    height, width = block

    def rows(first: int, stop: int) -> Floats:
        values = stored_rows(codes, first, stop).view(np.float32)
        factors = float_rows(scale, first // height, (stop - 1) // height + 1)
        factors = factors[np.arange(first, stop) // height - first // height]
        if factors.shape[1] > 1:
            factors = np.repeat(factors, width, axis=1)[:, : values.shape[1]]
        with np.errstate(all="ignore"):
            values *= factors
        return values

    return from_rows(codes, codes.shape, QType.F32, rows)


def _block_shape(entry: Entry, scale: Entry, config: Settings) -> Block:
    """How many rows and columns share a scale, in a matrix or in each of a stack's."""
    if _plain_tensor(scale).qtype in INTEGERS:
        raise scale.error(f"holds integers, so it is no scale known here; {USE_FLOATS}")
    shape, scales = entry.shape, scale.shape
    if len(shape) == 3 and 0 not in shape and scales[:1] == shape[:1]:
        shape, scales = shape[1:], scales[1:]
    if math.prod(scales) == 1:
        return shape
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
        f"{entry.shape}; check weight_block_size in config.json"
    )

"""FP8 weights that are multiplied by a scale for each tensor, row or block."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...errors import quoted
from ...files.safetensors import Entry
from ...kernels.array_checks import Bytes, Floats
from ...kernels.pieces import Piece
from ...model.tensor import LazyTensor
from ...model.views import as_float32, float_rows, from_rows, matrix_of, stack_of, stored_rows
from ...qtype import INTEGERS, QType
from ...remarks import warn
from ...settings import Settings
from .packed import Taken, reshaped
from .plain import ALREADY_QUANTIZED, FP8, USE_FLOATS, plain_tensor, tensor_like

_Block = Sequence[int]

_USUAL_BLOCK = 128
_SHARD = re.compile(r"(.*)\.shard_[0-9]+\.weight")  # of a large table, which has one scale
# ComfyUI announces scales with these: for all that shares the first's prefix, or for one layer.
_SCALED_MODEL, _SCALED_LAYER = "scaled_fp8", "comfy_quant"


def unpack_scaled_fp8(entries: Sequence[Entry], quantization: Settings) -> Taken:
    """Return each scaled weight as F32, and None for the scales and markers that are used up."""
    by_name = {entry.name: entry for entry in entries}
    markers = {n for n in by_name if n.rpartition(".")[2] in (_SCALED_MODEL, _SCALED_LAYER)}
    marked = tuple(name.removesuffix(name.rpartition(".")[2]) for name in markers)
    entries = [entry for entry in entries if entry.name not in markers]
    scale_of, unscaled = {}, []
    for entry in entries:
        found = [name for name in _scale_names(entry.name) if name in by_name]
        if entry.dtype in FP8 and (shard := _SHARD.fullmatch(entry.name)) and not found:
            shared = by_name.get(f"{shard[1]}.weight_scale")
            found = [shared.name] if shared and math.prod(shared.shape) == 1 else []
        if entry.dtype in FP8 and len(found) > 1:
            raise entry.error(f"has two scales, {quoted(found[0])} and {quoted(found[1])}")
        # Under a marker, ComfyUI scales a float weight too.
        is_marked = (
            found and entry.dtype in ("F32", "F16", "BF16") and entry.name.startswith(marked)
        )
        if found and (entry.dtype in FP8 or (is_marked and found[0].endswith("scale_weight"))):
            scale_of[entry.name] = by_name[found[0]]
        elif entry.dtype in FP8:
            unscaled.append(entry)
        elif found and _is_scaled(plain_tensor(entry), found):
            raise entry.error(ALREADY_QUANTIZED)
    scales = {scale.name for scale in scale_of.values()}
    for name, factors in scale_of.items():
        if name.removesuffix("weight") + _SCALED_LAYER in markers and math.prod(factors.shape) > 1:
            raise factors.error(f"holds block scales in ComfyUI's own order; {USE_FLOATS}")
    if unscaled:
        everywhere = ("",) if scales or quantization.values else ()
        _check_plain_cast(unscaled, entries, marked or everywhere)
        warn(
            f"{len(unscaled)} FP8 tensors, such as {quoted(unscaled[0].name)}, come without scales "
            "and are taken at face value."
        )
    unpacked: Taken = dict.fromkeys([*markers, *scales])
    blocks: dict[object, _Block] = {}  # a model has tens of thousands of tensors, of few shapes
    for name, scale in scale_of.items():
        entry = by_name[name]
        if scale.dtype == "U8" and quantization.values:  # MXFP8's powers of two
            scale = replace(scale, dtype="F8_E8M0")
        if len(scale.shape) == 4 and scale.shape[1::2] == (1, 1):  # ModelOpt's, for blocks
            scale = reshaped(scale, scale.shape[::2])
        kind = (entry.shape, scale.shape, scale.dtype)
        if kind not in blocks:
            blocks[kind] = _block_shape(entry, scale, quantization)
        unpacked[name] = with_scales(entry, scale, blocks[kind])
    return unpacked


def _scale_names(name: str) -> list[str]:
    """Return the names that a weight's scale may have. Even `_scale_inv` is one to multiply by."""
    names = [f"{name}_scale", f"{name}_scale_inv"]
    stem = name.removesuffix("weight")
    return names + ([f"{stem}scale_weight", f"{stem}scale"] if stem != name else [])


def _is_scaled(tensor: LazyTensor, scale_names: list[str]) -> bool:
    """Say whether a scale beside it belongs to it. A mere `scale` may be a parameter of its own."""
    certain = any(name.endswith(("weight_scale", "weight_scale_inv")) for name in scale_names)
    return certain or tensor.qtype in INTEGERS


def _check_plain_cast(
    unscaled: list[Entry], entries: Sequence[Entry], scaled: tuple[str, ...]
) -> None:
    """Refuse FP8 without a scale under the prefixes in `scaled`, or beside another scale."""
    parts = (entry.name.rpartition(".") for entry in entries if entry.dtype not in FP8)
    modules_with_scales = {module for module, _, last in parts if "scale" in last}
    for entry in unscaled:
        if entry.name.startswith(scaled) or entry.name.rpartition(".")[0] in modules_with_scales:
            raise entry.error(
                f"is FP8, and its scale, such as {quoted(entry.name + '_scale')}, is missing; "
                "use a complete checkpoint"
            )


def with_scales(entry: Entry, scale: Entry, block: _Block) -> LazyTensor:
    """Return FP8 weights as F32, where each scale is for a block of this many rows and columns."""
    if entry.strides:  # its view keeps bands between reads
        return _scaled(as_float32(plain_tensor(entry)), plain_tensor(scale), block)
    return tensor_like(entry, QType.F32, partial(_read_scaled, entry, scale, block))


def _read_scaled(entry: Entry, scale: Entry, block: _Block, piece: Piece) -> Bytes:
    """Read a piece. Making every tensor's views in advance would be most of the time of opening."""
    return _scaled(as_float32(plain_tensor(entry)), plain_tensor(scale), block).read(piece)


def _scaled(codes: LazyTensor, scale: LazyTensor, block: _Block) -> LazyTensor:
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


def _block_shape(entry: Entry, scale: Entry, quantization: Settings) -> _Block:
    """Return how many rows and columns share a scale, in a matrix or in each of a stack's."""
    if plain_tensor(scale).qtype in INTEGERS:
        raise scale.error(f"holds integers, so it is no scale known here; {USE_FLOATS}")
    shape, scales = entry.shape, scale.shape
    if len(shape) == 3 and 0 not in shape and scales[:1] == shape[:1]:
        shape, scales = shape[1:], scales[1:]
    if math.prod(scales) == 1:
        return shape
    grid = (*scales, 1)[:2]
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

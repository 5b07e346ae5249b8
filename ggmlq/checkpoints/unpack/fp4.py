"""4-bit floats, two in a byte with the first in its low half.

MXFP4 has a power of two for each 32. NVFP4 has an FP8 scale for each 16, and mostly a second scale
for the tensor, by which ModelOpt multiplies and compressed-tensors divides.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ...errors import quoted
from ...files.safetensors import Entry
from ...kernels.array_checks import Bytes, Floats
from ...model.tensor import LazyTensor
from ...model.views import reader_of_rows
from ...qtype import QType
from .codes import joined_blocks, looked_up, pair_table, paired_halves, split_fields
from .packed import (
    Blocks,
    Entries,
    Taken,
    byte_rows,
    checked,
    companion,
    ending_in,
    matrix,
    number_rows,
    packed_tensor,
    reshaped,
    used_up,
)
from .plain import fp8_values

_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_PAIRS = pair_table(np.concatenate([_MAGNITUDES, -_MAGNITUDES]))
# How many weights share a scale, the scales' type, and their first code that is no positive number.
_SCALES = {QType.MXFP4: (32, "F8_E8M0", 255), QType.NVFP4: (16, "F8_E4M3", 127)}


def unpack_fp4(entries: Entries) -> Taken:
    """Take the weights that compressed-tensors, auto-round and ModelOpt save as bytes."""
    taken: Taken = {}
    for stem, codes in (*ending_in(entries, "weight_packed"), *ending_in(entries, "weight")):
        if codes.dtype != "U8":
            continue
        scales = companion(entries, f"{stem}weight_scale", codes, "F8_E4M3", "F8_E8M0", "U8")
        matrix(codes)
        qtype, second, factor = QType.MXFP4, None, None
        if scales.dtype == "F8_E4M3":
            divides = codes.name.endswith("packed")
            name = stem + ("weight_global_scale" if divides else "weight_scale_2")
            qtype, second = QType.NVFP4, companion(entries, name, codes, "F32")
            factor = partial(_second_scale, reshaped(second, (1, 1)), divides)
        tensor = fp4_tensor(f"{stem}weight", qtype, codes, scales, factor)
        taken |= used_up(scales, second) | {codes.name: tensor}
    return taken


def _second_scale(entry: Entry, divides: bool) -> Floats:
    stored = number_rows(entry, 0, 1)[0]
    with np.errstate(all="ignore"):
        factor: Floats = 1 / stored if divides else stored
    if not np.isfinite(factor).all():
        raise entry.error(f"is {stored[0]}, which leaves no finite weights; download it again")
    return factor


def fp4_tensor(
    name: str, qtype: QType, codes: Entry, scales: Entry, factor: Callable[[], Floats] | None = None
) -> LazyTensor:
    """Return the weight whose `codes` are bytes, in rows."""
    span, scale_type, _ = _SCALES[qtype]
    *rows, width = codes.shape
    checked(scales, shape=(*rows, 2 * width // span))
    checked(codes, shape=(*rows, scales.shape[-1] * span // 2))

    def floats(first: int, stop: int) -> Floats:
        values = looked_up(_PAIRS, byte_rows(codes, first, stop)).reshape(-1, span)
        sizes = fp8_values(scale_type)[byte_rows(scales, first, stop)].reshape(-1, 1)
        values *= sizes * factor() if factor else sizes
        return values

    def blocks() -> Blocks | None:
        if 2 * width % qtype.block_size:
            return None
        second = factor and LazyTensor(name, (1,), QType.F32, lambda _: factor().view(np.uint8))
        return Blocks(qtype, partial(_block_rows, qtype, codes, scales), second_scale=second)

    return packed_tensor(qtype.name, name, (*rows, 2 * width), floats, blocks)


def _block_rows(qtype: QType, codes: Entry, scales: Entry, first: int, stop: int) -> Bytes:
    span, _, no_number = _SCALES[qtype]
    sizes = byte_rows(scales, first, stop)
    if sizes.max() >= no_number:
        raise scales.error("holds a NaN or a negative scale; download the model again")
    pairs = paired_halves(split_fields(byte_rows(codes, first, stop), 4), span)
    return joined_blocks(sizes.size * span // qtype.block_size, sizes, pairs)


def unpack_gpt_oss(entries: Entries) -> Taken:
    """Take the stacks of experts that were trained as MXFP4, which is then their type."""
    taken: Taken = {}
    for name, codes in entries.items():
        if not name.endswith(("experts.gate_up_proj_blocks", "experts.down_proj_blocks")):
            continue
        scales = companion(entries, f"{name.removesuffix('blocks')}scales", codes, "U8")
        if len(scales.shape) != 3 or checked(codes, "U8").shape != (*scales.shape, 16):
            raise codes.error(
                f"has shape {codes.shape}, which is not 16 bytes for each of the {scales.shape} "
                f"scales in {quoted(scales.name)}"
            )
        *rows, count = scales.shape
        block_rows = partial(_block_rows, QType.MXFP4, reshaped(codes, (*rows, 16 * count)), scales)
        read = reader_of_rows(32 * count, QType.MXFP4, block_rows)
        stack = LazyTensor(name, (*rows, 32 * count), QType.MXFP4, read, checkpoint_names=(name,))
        taken |= used_up(scales) | {name: stack}
    return taken

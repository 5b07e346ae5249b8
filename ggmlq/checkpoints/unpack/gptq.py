"""GPTQ, as AutoGPTQ, GPTQModel and auto-round save it. Inputs come first in all its entries."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ...files.safetensors import Entry
from ...kernels.array_checks import Bytes, Floats
from ...model.tensor import LazyTensor
from ...model.views import float_rows, stored_rows, transposed
from ...settings import Settings
from .codes import split_fields
from .integers import IntegerWeights, group_size
from .method import stated
from .packed import (
    FLOAT_DTYPES,
    Entries,
    Taken,
    byte_rows,
    checked,
    companion,
    ending_in,
    matrix,
    used_up,
)
from .plain import plain_tensor

_BITS = (2, 3, 4, 8)  # The libraries do not agree on a layout for the others.
_LAST_TO_BORROW = (7, 7)  # This is a version of GPTQModel.


class _Conventions(NamedTuple):
    """What the settings say of all the modules."""

    group_sizes: list[object]
    needs_order: bool
    is_symmetric: bool
    is_one_less: bool  # Each zero is stored so in the first version.
    borrows: bool  # The 1s were subtracted from whole words, so that a 0 took from the next field.


def unpack_gptq(entries: Entries, settings: Settings) -> Taken:
    version = str(settings.get("checkpoint_format", settings.get("format"))).lower()
    layout = str(settings.get("packing_format"))  # auto-round's
    has_true_zeros = layout.startswith("auto_round") and not re.search("gptq(?!model)", layout)
    writer = re.search(r"gptqmodel:([0-9]{1,9})\.([0-9]{1,9})", str(settings.get("meta")))
    conventions = _Conventions(
        group_sizes=stated(settings, "group_size"),
        needs_order=stated(settings, "desc_act") == [True] and not settings.get("static_groups"),
        is_symmetric=stated(settings, "sym") == [True],
        is_one_less=version != "gptq_v2" and not has_true_zeros,
        borrows=writer is not None and (int(writer[1]), int(writer[2])) <= _LAST_TO_BORROW,
    )
    taken: Taken = {}
    for stem, _ in ending_in(entries, "qweight"):
        taken |= _weight(stem, entries, conventions)
    return taken


def _weight(stem: str, entries: Entries, conventions: _Conventions) -> Taken:
    words = entries[f"{stem}qweight"]
    zeros = companion(entries, f"{stem}qzeros", words)
    scales = companion(entries, f"{stem}scales", words)
    (height, outputs), (groups, _) = matrix(words, "I32"), matrix(scales, *FLOAT_DTYPES)
    # Each module may have bits of its own, which the shapes tell.
    bits = 32 * matrix(zeros, "I32")[1] // outputs
    if bits not in _BITS or 32 * height % bits:
        raise zeros.error(
            f"has shape {zeros.shape}, which is not GPTQ's for 2, 3, 4 or 8 bits and weights of "
            f"{words.shape}; start from float weights"
        )
    columns = 32 * height // bits
    checked(scales, shape=(groups, outputs))
    checked(zeros, shape=(groups, outputs * bits // 32))
    if order := entries.get(f"{stem}g_idx"):
        checked(order, "I32", shape=(columns,))
    elif conventions.needs_order and groups > 1:
        companion(entries, f"{stem}g_idx", words)
    by_output = outputs_first(words, "codes")
    weights = IntegerWeights(
        (outputs, columns),
        bits,
        group_size(columns, scales, groups, conventions.group_sizes),
        scales,
        lambda first, stop: split_fields(stored_rows(by_output, first, stop), bits),
        partial(float_rows, outputs_first(scales, "scales")),
        zeros=_zeros(zeros, bits, conventions),
        group_entry=order,
    )
    return used_up(zeros, scales, order) | {words.name: weights.tensor("GPTQ", f"{stem}weight")}


def outputs_first(entry: Entry, kind: str) -> LazyTensor:
    """Transpose an entry. Each kind keeps its own bands, since a piece needs all kinds at once."""
    return transposed(plain_tensor(entry), f"bands of {kind}")


def unpacked_down(words: Callable[[int, int], Bytes], bits: int, first: int, stop: int) -> Bytes:
    """Return rows of codes that are packed down the columns of these rows of 32-bit words."""
    top, end = first // 32, -(-stop // 32)  # 32 codes fill `bits` words
    columns = np.ascontiguousarray(words(top * bits, end * bits).view("<u4").T)
    return split_fields(columns.view(np.uint8), bits)[:, first - 32 * top : stop - 32 * top].T


def _zeros(entry: Entry, bits: int, conventions: _Conventions) -> Callable[[int, int], Floats]:
    stored, middle = outputs_first(entry, "zeros"), 1 << bits - 1
    is_one_less, borrows = conventions.is_one_less, conventions.borrows and 32 % bits == 0

    @cache
    def is_symmetric() -> bool:
        # Kernels ignore a symmetric model's zeros, so some are published with the wrong version's.
        if not conventions.is_symmetric:
            return False
        found = np.unique(split_fields(byte_rows(entry, 0, 1), bits))
        return len(found) == 1 and found[0] in (0, middle - 1, middle)

    def words(first: int, stop: int) -> Bytes:
        data = stored_rows(stored, first, min(stop, stored.shape[0]))
        if is_one_less and borrows:
            ones = np.uint32(0xFFFFFFFF // (2 * middle - 1))  # a 1 in each field
            data = (data.view("<u4") + ones).view(np.uint8)
        return data

    def rows(first: int, stop: int) -> Floats:
        if is_symmetric():
            return np.full((stop - first, entry.shape[0]), middle, np.float32)
        codes = unpacked_down(words, bits, first, stop)
        if is_one_less and not borrows:
            codes = (codes + np.uint8(1)) & np.uint8(2 * middle - 1)
        return codes.astype(np.float32, order="C")

    return rows

"""What the schemes share: a weight that several entries make, and reading their rows."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import quoted
from ...files.safetensors import BITS, Entry
from ...kernels.array_checks import Bytes, Floats
from ...kernels.codec import decode
from ...kernels.pieces import Piece
from ...model.tensor import LazyTensor, Packing
from ...model.views import Rows, reader_of_rows
from ...qtype import QType

Entries = dict[str, Entry]
# Each tensor stands under the name of its main entry. The entries that are used up have None.
Taken = dict[str, LazyTensor | None]

FLOAT_DTYPES = ("F16", "BF16", "F32")


@dataclass(frozen=True)
class PackedWeight:
    """The `read` of a packed weight. It gives the exact values, as F32."""

    read: Callable[[Piece], Bytes]
    # This gives the very codes as blocks, or None if no type has their grid. It may read weights.
    blocks: Callable[[], "Blocks | None"]

    def __call__(self, piece: Piece) -> Bytes:
        return self.read(piece)


@dataclass(frozen=True)
class Blocks:
    """A weight's own codes, as a type of GGML's."""

    qtype: QType
    rows: Rows
    rounded: str = ""  # what float16 rounds, such as "each group's offset"
    second_scale: LazyTensor | None = None  # one number, by which all weights are multiplied


def packed_tensor(
    scheme: str,
    name: str,
    shape: tuple[int, ...],
    floats: Rows,
    blocks: Callable[[], Blocks | None] = lambda: None,
) -> LazyTensor:
    """Return a packed weight. The rows of a stack of matrices are numbered through."""

    def quiet_floats(first: int, stop: int) -> NDArray[Any]:
        with np.errstate(all="ignore"):  # the encoder refuses what is not finite
            return floats(first, stop)

    read = PackedWeight(reader_of_rows(shape[-1], QType.F32, quiet_floats), blocks)
    packing = Packing(scheme, (name,))
    return LazyTensor(name, shape, QType.F32, read, checkpoint_names=(name,), packing=packing)


def used_up(*entries: Entry | None) -> Taken:
    return {entry.name: None for entry in entries if entry}


def ending_in(entries: Entries, ending: str) -> Iterable[tuple[str, Entry]]:
    """Return each entry of this last name, after its module's name with the dot."""
    found = (entry for name, entry in entries.items() if f".{name}".endswith(f".{ending}"))
    return [(entry.name.removesuffix(ending), entry) for entry in found]


def companion(entries: Entries, name: str, main: Entry, *dtypes: str) -> Entry:
    """Return an entry that `main` cannot be read without."""
    if name not in entries:
        raise main.error(
            f"is already quantized, and {quoted(name)} is missing; use a complete checkpoint"
        )
    return checked(entries[name], *dtypes)


def checked(entry: Entry, *dtypes: str, shape: tuple[int, ...] | None = None) -> Entry:
    """Return the entry, if it has one of these types, or any if none is given, and this shape."""
    if dtypes and entry.dtype not in dtypes:
        problem = f"is {entry.dtype}, where its scheme has {' or '.join(dtypes)}"
    elif 0 in entry.shape or shape not in (None, entry.shape):
        problem = f"has shape {entry.shape}" + (f", where {shape} would fit" if shape else "")
    else:
        return entry
    raise entry.error(f"{problem}; ggmlq does not know this layout, so start from float weights")


def matrix(entry: Entry, *dtypes: str) -> tuple[int, int]:
    """Return the shape of an entry that must be a matrix of one of these types."""
    if len(checked(entry, *dtypes).shape) != 2:
        raise entry.error(f"has shape {entry.shape}, and is no matrix; start from float weights")
    return entry.shape[0], entry.shape[1]


def byte_rows(entry: Entry, first: int, stop: int) -> Bytes:
    width = entry.shape[-1]
    return entry.read(first * width, (stop - first) * width).reshape(stop - first, -1)


def number_rows(entry: Entry, first: int, stop: int) -> Floats:
    """Return rows of an entry of floats or signed integers."""
    data = byte_rows(entry, first, stop)
    return decode(data.reshape(-1), QType[entry.dtype]).reshape(stop - first, -1)


def whole(entry: Entry) -> Bytes:
    """Return all the bytes of an entry, which must be small."""
    return entry.read(0, math.prod(entry.shape))


def reshaped(entry: Entry, shape: tuple[int, ...], dtype: str | None = None) -> Entry:
    """Return the same bytes in another shape, and perhaps as another type."""
    dtype = dtype or entry.dtype
    if (entry.shape, entry.dtype) == (shape, dtype):
        return entry
    if entry.strides or math.prod(shape) * BITS[dtype] != 8 * entry.nbytes:
        raise entry.error(f"has shape {entry.shape}, and does not hold {shape} of {dtype} in order")
    return replace(entry, shape=shape, dtype=dtype)

"""Moving small codes between bit fields, bytes and GGML's blocks, eight at a time."""

import numpy as np
from numpy.typing import NDArray

from ...kernels.array_checks import Bytes, Floats

_LOOKUPS_AT_ONCE = 1 << 15


def each_byte(value: int) -> np.uint64:
    return np.uint64(value * 0x0101010101010101)


def split_fields(rows: Bytes, bits: int) -> Bytes:
    """Return a byte for each field of the rows, whose lowest bits come first.

    The result is new, unless the fields are bytes already. A row may gain a few zeros at its end.
    """
    if bits == 8:
        return rows
    if bits == 4:
        pairs = rows.astype("<u2")
        pairs |= pairs << 4
        pairs &= 0x0F0F
        return pairs.view(np.uint8)
    height, eights = len(rows), -(-rows.shape[1] // bits)  # eight fields take `bits` bytes
    padded = np.zeros(height * eights * bits + 8, np.uint8)
    padded[:-8].reshape(height, -1)[:, : rows.shape[1]] = rows
    fields = np.ndarray((height * eights,), "<u8", padded, strides=(bits,)).copy()
    for count in (4, 2, 1):  # each step moves the upper half of every run to its own bytes
        mask = sum(((1 << count * bits) - 1) << start for start in range(0, 64, 16 * count))
        upper = fields >> np.uint64(count * bits)
        upper &= np.uint64(mask)
        upper <<= np.uint64(8 * count)
        fields &= np.uint64(mask)
        fields |= upper
    return fields.view(np.uint8).reshape(height, -1)


def paired_halves(codes: Bytes, run: int) -> Bytes:
    """Return 4-bit codes as GGML has them, where byte j of a run holds codes j and j + run / 2."""
    words = np.ascontiguousarray(codes).reshape(-1).view("<u8")
    half = run // 16
    joined = words[half:] << np.uint64(4)
    joined |= words[:-half]
    # Every other half of a run is wanted. As one item, it is copied at once.
    return np.ascontiguousarray(joined.view(f"V{run // 2}")[::2]).view(np.uint8)


def joined_blocks(count: int, *fields: NDArray[np.generic]) -> Bytes:
    """Return `count` blocks, each of which has its share of every field in turn."""
    sizes = [field.nbytes // count for field in fields]
    blocks = np.empty(count, [(f"f{n}", f"V{size}") for n, size in enumerate(sizes)])
    for n, (field, size) in enumerate(zip(fields, sizes, strict=True)):
        blocks[f"f{n}"] = np.ascontiguousarray(field).reshape(-1).view(np.uint8).view(f"V{size}")
    return blocks.view(np.uint8)


def looked_up(table: NDArray[np.uint64], indices: NDArray[np.unsignedinteger]) -> Floats:
    """Return the pair of floats that a table has for each index."""
    flat, pairs = indices.reshape(-1), np.empty(indices.size, np.uint64)
    for first in range(0, len(flat), _LOOKUPS_AT_ONCE):  # NumPy copies the indices it is given
        part = slice(first, first + _LOOKUPS_AT_ONCE)
        table.take(flat[part], out=pairs[part], mode="wrap")
    return pairs.view(np.float32)


def pair_table(levels: Floats, *, high_first: bool = False) -> NDArray[np.uint64]:
    """Return the table for bytes that hold two codes of these 16 levels."""
    high, low = np.divmod(np.arange(256), 16)
    pairs: Floats = levels[np.stack([high, low] if high_first else [low, high], axis=1)]
    return pairs.ravel().view(np.uint64)

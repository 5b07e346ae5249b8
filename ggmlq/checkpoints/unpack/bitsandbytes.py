"""bitsandbytes: NF4 and FP4, which bring their own levels, and int8 with a scale for each row."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from ...files.safetensors import Entry
from ...inputs import parse_json
from ...kernels.array_checks import Floats
from ...settings import Settings
from .codes import looked_up, pair_table
from .integers import IntegerWeights
from .packed import (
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
    whole,
)

_MOST_STATE_BYTES = 1 << 12


def unpack_bitsandbytes(entries: Entries) -> Taken:
    taken: Taken = {}
    for kind in ("nf4", "fp4"):
        for stem, state in ending_in(entries, f"quant_state.bitsandbytes__{kind}"):
            taken |= _four_bits(f"bitsandbytes' {kind.upper()}", stem, state, entries)
    for stem, largest in ending_in(entries, "SCB"):
        taken |= _eight_bits(stem, largest, entries)
    return taken


def _eight_bits(stem: str, largest: Entry, entries: Entries) -> Taken:
    codes = companion(entries, f"{stem}weight", largest)
    shape, layout = matrix(codes, "I8"), entries.get(f"{stem}weight_format")
    if layout and whole(layout).any():
        raise layout.error(
            "says that the weights are in tiles for one kind of GPU; load the model with "
            "bitsandbytes, and save it again"
        )
    column = reshaped(checked(largest, "F32", shape=shape[:1]), (shape[0], 1))
    weights = IntegerWeights(
        shape,
        8,
        shape[1],
        largest,
        lambda first, stop: byte_rows(codes, first, stop) ^ np.uint8(128),
        lambda first, stop: number_rows(column, first, stop) / np.float32(127),
    )
    return used_up(largest, layout) | {codes.name: weights.tensor("bitsandbytes' int8", codes.name)}


def _four_bits(scheme: str, stem: str, stored_state: Entry, entries: Entries) -> Taken:
    """Blocks run through the whole tensor, whatever its rows. A byte's high half comes first."""
    state = _state(stored_state)
    shape, block = tuple(state.indices("shape")), state.count("blocksize")
    size, codes = math.prod(shape), companion(entries, stem[:-1], stored_state)
    if len(shape) < 2 or block % 2:
        raise state.error("is not a matrix in blocks of an even size; start from float weights")
    codes = reshaped(codes, (-(-size // 2),), "U8")  # for FSDP, the bytes are saved as floats
    levels = _vector(entries, f"{stem}quant_map", codes, "F32", 16)
    scales, parts = _scales(entries, stem, codes, state, -(-size // block))

    @cache
    def table() -> NDArray[np.uint64]:
        return pair_table(whole(levels).view("<f4"), high_first=True)

    def rows(first: int, stop: int) -> Floats:
        start, end = first * shape[-1], stop * shape[-1]
        low, high = start // block, -(-end // block)
        pairs = codes.read(
            low * block // 2, min(high * block // 2, codes.nbytes) - low * block // 2
        )
        if missing := (high - low) * block // 2 - len(pairs):
            pairs = np.pad(pairs, (0, missing))
        values = looked_up(table(), pairs).reshape(-1, block)
        values *= scales(low, high)[:, None]
        return values.reshape(-1)[start - low * block : end - low * block]

    tensor = packed_tensor(scheme, codes.name, shape, rows)
    return used_up(stored_state, levels, *parts) | {codes.name: tensor}


def _state(entry: Entry) -> Settings:
    origin = f"{entry.file.path}: {entry.name}"
    if checked(entry, "U8").nbytes > _MOST_STATE_BYTES:
        raise entry.error("is too long for the settings of one tensor; download the model again")
    return Settings(parse_json(whole(entry).tobytes().decode("latin-1"), origin), origin)


def _vector(entries: Entries, name: str, codes: Entry, dtype: str, length: int) -> Entry:
    return checked(companion(entries, name, codes), dtype, shape=(length,))


def _floats(vector: Entry, first: int, stop: int) -> Floats:
    return vector.read(first, stop - first).view("<f4")


def _scales(
    entries: Entries, stem: str, codes: Entry, state: Settings, count: int
) -> tuple[Callable[[int, int], Floats], list[Entry]]:
    """Return what reads the blocks' scales, which may be quantized in turn, and its entries."""
    if state.get("nested_blocksize") is None:
        plain = _vector(entries, f"{stem}absmax", codes, "F32", count)
        return partial(_floats, plain), [plain]
    run, offset = state.count("nested_blocksize"), np.float32(state.number("nested_offset"))
    inner = _vector(entries, f"{stem}absmax", codes, "U8", count)
    outer = _vector(entries, f"{stem}nested_absmax", codes, "F32", -(-count // run))
    levels = _vector(entries, f"{stem}nested_quant_map", codes, "F32", 256)

    def read(first: int, stop: int) -> Floats:
        sizes = _floats(outer, first // run, -(-stop // run))
        sizes = sizes[np.arange(first, stop) // run - first // run]
        return _floats(levels, 0, 256)[inner.read(first, stop - first)] * sizes + offset

    return read, [inner, outer, levels]

"""The integers of compressed-tensors, which llm-compressor saves: packed in words, or as int8."""

import math
import re
from functools import partial

import numpy as np

from ...files.safetensors import Entry
from ...kernels.array_checks import Bytes, Floats
from ...settings import Settings
from .codes import split_fields
from .gptq import unpacked_down
from .integers import FloatRows, IntegerWeights, group_size
from .packed import (
    FLOAT_DTYPES,
    Entries,
    Taken,
    byte_rows,
    checked,
    companion,
    ending_in,
    matrix,
    number_rows,
    reshaped,
    used_up,
)


def unpack_compressed_tensors(entries: Entries, settings: Settings) -> Taken:
    groups = settings.section("config_groups")
    found = (groups.section(name).section("weights") for name in groups.values)
    schemes = [scheme for scheme in found if scheme.values and scheme.get("type", "int") == "int"]
    taken: Taken = {}
    known_columns: dict[object, int] = {}  # a model has tens of thousands of tensors, of few kinds
    for stem, codes in ending_in(entries, "weight_packed"):
        if codes.dtype == "I32":
            shape = companion(entries, f"{stem}weight_shape", codes, "I64", "I32")
            scales = companion(entries, f"{stem}weight_scale", codes)
            kind = (re.sub(r"\.[0-9]+\.", ".", stem), matrix(codes), scales.shape)
            if kind not in known_columns:
                known_columns[kind] = int(number_rows(checked(shape, shape=(2,)), 0, 1)[0, 1])
            columns = known_columns[kind]
            bits = _bits(codes, columns, schemes)
            taken |= used_up(shape) | _weight(stem, codes, bits, columns, entries, schemes)
    for stem, codes in ending_in(entries, "weight"):
        if codes.dtype == "I8":
            taken |= _weight(stem, codes, 8, matrix(codes)[1], entries, schemes)
    return taken


def _bits(words: Entry, columns: int, schemes: list[Settings]) -> int:
    """Return the bits of the one scheme whose codes would fill these words."""
    stated = {scheme.count("num_bits", most=8) for scheme in schemes}
    fitting = [bits for bits in stated if -(-columns * bits // 32) == words.shape[1]]
    if len(fitting) != 1:
        raise words.error(
            f"has shape {words.shape}, which does not hold rows of {columns} with the num_bits of "
            "config.json; use the checkpoint's own config.json"
        )
    return fitting[0]


def _weight(
    stem: str, codes: Entry, bits: int, columns: int, entries: Entries, schemes: list[Settings]
) -> Taken:
    scales, outputs = (
        companion(entries, f"{stem}weight_scale", codes, *FLOAT_DTYPES),
        codes.shape[0],
    )
    groups = scales.shape[-1] if len(scales.shape) == 2 else 1
    if codes.dtype == "I32":  # int8 may hold fewer bits
        schemes = [scheme for scheme in schemes if scheme.get("num_bits") == bits]
    if schemes and not any(scheme.flag("symmetric", True) for scheme in schemes):
        companion(entries, f"{stem}weight_zero_point", codes)
    zeros, order = entries.get(f"{stem}weight_zero_point"), entries.get(f"{stem}weight_g_idx")

    def code_rows(first: int, stop: int) -> Bytes:
        data = byte_rows(codes, first, stop)
        return data ^ np.uint8(128) if codes.dtype == "I8" else split_fields(data, bits)

    weights = IntegerWeights(
        (outputs, columns),
        bits,
        group_size(columns, scales, groups, [scheme.get("group_size") for scheme in schemes]),
        scales,
        code_rows,
        _by_group(scales, outputs, groups),
        zeros=_zeros(zeros, bits, outputs, groups) if zeros else None,
        group_entry=checked(order, "I32", shape=(columns,)) if order else None,
    )
    tensor = weights.tensor("compressed-tensors", f"{stem}weight")
    return used_up(scales, zeros, order) | {codes.name: tensor}


def _by_group(entry: Entry, outputs: int, groups: int) -> FloatRows:
    """Return the rows of numbers for each group, of which the whole tensor may share one."""
    if math.prod(entry.shape) == 1:
        one = reshaped(entry, (1, 1))
        return lambda first, stop: number_rows(one, 0, 1).repeat(stop - first, axis=0)
    if entry.shape == (outputs,):
        entry = reshaped(entry, (outputs, 1))
    return partial(number_rows, checked(entry, shape=(outputs, groups)))


def _zeros(entry: Entry, bits: int, outputs: int, groups: int) -> FloatRows:
    """Zeros are packed like the codes, but down the columns. Older versions left them signed."""
    if checked(entry, "I32", "I8").dtype == "I8":
        signed = _by_group(entry, outputs, groups)
        return lambda first, stop: signed(first, stop) + np.float32(1 << bits - 1)
    height = checked(entry, shape=(-(-outputs * bits // 32), groups)).shape[0]

    def words(first: int, stop: int) -> Bytes:
        return byte_rows(entry, first, min(stop, height))

    def rows(first: int, stop: int) -> Floats:
        return unpacked_down(words, bits, first, stop).astype(np.float32, order="C")

    return rows

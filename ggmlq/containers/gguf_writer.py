"""Laying out GGUF version 3, whole or split."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import BadValueError, option
from ..model.metadata import Kind, Value, encode_name, pack_string
from .gguf_reader import MAGIC, SPLIT_KEYS, alignment_of, shard_path
from .layout import FileLayout, OutputTensor

_MAX_SHARDS = 65535


class LoaderLimits(NamedTuple):
    name_bytes: int
    rank: int


LLAMA_CPP_LIMITS = LoaderLimits(name_bytes=63, rank=4)


def loader_problems(tensors: Sequence[OutputTensor], limits: LoaderLimits) -> list[str]:
    """Why ggml would not load these tensors."""
    long = [t.tensor for t in tensors if len(encode_name(t.tensor.name)) > limits.name_bytes]
    deep = [t.tensor for t in tensors if len(t.tensor.shape) > limits.rank]
    return [
        f"ggml's loader refuses {what}, and this model has {len(found)}, such as {found[0].label}."
        for found, what in (
            (long, f"names of more than {limits.name_bytes} bytes"),
            (deep, f"tensors of rank above {limits.rank}"),
        )
        if found
    ]


def _entry(output: OutputTensor, offset: int) -> bytes:
    tensor, qtype = output.tensor, output.qtype
    rank = len(tensor.shape)
    numbers = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), qtype, offset)
    return pack_string(tensor.name) + numbers


def _padded_size(output: OutputTensor, alignment: int) -> int:
    return output.nbytes + -output.nbytes % alignment


def lay_out_file(
    path: str, metadata: dict[str, Value], tensors: Sequence[OutputTensor]
) -> FileLayout:
    alignment = alignment_of(metadata, path)
    header = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        header += [pack_string(key), struct.pack("<I", value.kind), value.raw]
    offset = 0
    for output in tensors:
        header.append(_entry(output, offset))
        offset += _padded_size(output, alignment)
    layout = FileLayout(path)
    layout.add_bytes(b"".join(header))
    layout.align(alignment)
    for output in tensors:
        layout.add_tensor(output)
        layout.align(alignment)
    return layout


def _shard_metadata(
    metadata: dict[str, Value], index: int, count: int, total: int
) -> dict[str, Value]:
    """Later shards repeat only the alignment, without which their data could not be found."""
    kept = {k: v for k, v in metadata.items() if index == 0 or k == "general.alignment"}
    numbers = (Value.of(Kind.U16, index), Value.of(Kind.U16, count), Value.of(Kind.I32, total))
    return kept | dict(zip(SPLIT_KEYS, numbers, strict=True))


def lay_out_shards(
    path: str, metadata: dict[str, Value], shards: Sequence[Sequence[OutputTensor]]
) -> list[FileLayout]:
    prefix, count, total = path.removesuffix(".gguf"), len(shards), sum(map(len, shards))
    if count > _MAX_SHARDS:
        raise BadValueError(f"{count} shards are too many; raise {option('split_max_size')}.")
    return [
        lay_out_file(
            shard_path(prefix, index, count),
            _shard_metadata(metadata, index, count, total) if count > 1 else metadata,
            tensors,
        )
        for index, tensors in enumerate(shards)
    ]


def split_by_size(
    path: str, metadata: dict[str, Value], tensors: Sequence[OutputTensor], limit: int
) -> list[list[OutputTensor]]:
    """Files of at most `limit` bytes, except where a tensor or the metadata alone is larger."""
    alignment = alignment_of(metadata, path)
    first, later = (
        lay_out_file(path, _shard_metadata(metadata, index, 2, 0), []).size + alignment
        for index in (0, 1)
    )
    shards: list[list[OutputTensor]] = [[]]
    used = first
    for output in tensors:
        size = len(_entry(output, 0)) + _padded_size(output, alignment)
        if used + size > limit and (shards[-1] or later + size <= limit):
            shards.append([])
            used = later
        shards[-1].append(output)
        used += size
    return shards

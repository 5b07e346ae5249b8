"""Reading GGUF versions 2 and 3, and laying out version 3, whole or split into shards."""

import re
import struct
from collections.abc import Sequence
from itertools import pairwise

from ..errors import BadValueError, option, printable, quoted
from ..model.metadata import ARRAY_HEAD, STRUCT_CODES, Kind, Value, pack_string
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, Packing
from ..qtype import BY_NUMBER, QType
from .folder import Folder
from .input_file import MAX_KEYS, MAX_RANK, MAX_TENSORS, Cursor, InputFile
from .output_file import FileLayout, OutputTensor

MAGIC = b"GGUF"
SPLIT_KEYS = ("split.no", "split.count", "split.tensors.count")
_MAX_ALIGNMENT = 1 << 20
_F8_E4M3 = 43  # a type that is only read
_MAX_SHARDS = 65535
_SHARD_NAME = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.S)


def _shard_path(prefix: str, index: int, count: int) -> str:
    return f"{prefix}-{index + 1:05}-of-{count:05}.gguf"


def _alignment_of(metadata: dict[str, Value], origin: str) -> int:
    value = metadata.get("general.alignment", Value.of(Kind.U32, 32))
    alignment: int = value.decode() if value.kind is Kind.U32 else 0
    if alignment.bit_count() != 1 or alignment > _MAX_ALIGNMENT:
        raise BadValueError(  # a file that is only being planned has no name
            f"{printable(origin or 'The output')}: general.alignment must be a power of two up to "
            f"{_MAX_ALIGNMENT}, stored as U32, not {value.kind.name} {quoted(value.decode(4))}."
        )
    return alignment


def read_gguf(file: InputFile, folder: Folder, name: str) -> LazyModel:
    """Open a GGUF model. Given the first shard of a split one, this opens the others too."""
    metadata, tensors = read_one_file(file)
    index, count, expected = _split_numbers(file, metadata)
    for number, other in enumerate(_other_shards(file, name, index, count), start=1):
        shard = folder.open(other)
        shard_metadata, shard_tensors = read_one_file(shard, number)
        if _split_numbers(shard, shard_metadata)[:2] != (number, count):
            raise shard.error(f"is not shard {number + 1} of {count}, whatever its name says")
        tensors += shard_tensors
        if len(tensors) > MAX_TENSORS:
            raise file.error(f"has more tensors in its shards than the limit of {MAX_TENSORS}")
    if count > 1 and len(tensors) != expected:
        raise file.error(f"promises {expected} tensors, but the shards hold {len(tensors)}")
    names: set[str] = set()
    for tensor in tensors:
        if tensor.name in names:
            raise file.error(f"is corrupt: {tensor.label} appears twice")
        names.add(tensor.name)
    metadata = {key: value for key, value in metadata.items() if key not in SPLIT_KEYS}
    return LazyModel(file.path, "gguf", tensors, folder.files, metadata, shards=max(count, 1))


def _split_numbers(file: InputFile, metadata: dict[str, Value]) -> tuple[int, ...]:
    numbers = tuple(metadata[key].decode(1) if key in metadata else 0 for key in SPLIT_KEYS)
    if not all(isinstance(number, int) for number in numbers):
        raise file.error("is corrupt: its split.* keys are not integers")
    return numbers


def _other_shards(file: InputFile, name: str, index: int, count: int) -> list[str]:
    if count <= 1:
        return []
    parts = _SHARD_NAME.fullmatch(name)
    if not parts or (int(parts[2]), int(parts[3])) != (index + 1, count):
        ending = _shard_path("", index, count)
        raise file.error(f"is shard {index + 1} of {count}, so its name must end in {ending}")
    names = [_shard_path(parts[1], number, count) for number in range(count)]
    if index != 0:
        raise file.error(f"is not the first shard; pass {printable(names[0])} instead")
    return names[1:]


def read_one_file(file: InputFile, shard: int = 0) -> tuple[dict[str, Value], list[LazyTensor]]:
    cursor = Cursor(file)
    magic, version = cursor.unpack("4sI")
    if magic != MAGIC:
        raise file.error("is not a GGUF file")
    if version and version & 0xFFFF == 0:
        raise file.error("is a big-endian GGUF; convert it with gguf-convert-endian first")
    if version not in (2, 3):
        raise file.error(f"is GGUF version {version}, and only versions 2 and 3 can be read")
    tensor_count, key_count = cursor.unpack("QQ")
    cursor.bounded(tensor_count, MAX_TENSORS, "the tensor count")
    cursor.bounded(key_count, MAX_KEYS, "the key count")

    metadata: dict[str, Value] = {}
    for _ in range(key_count):
        key = cursor.name(cursor.unpack("Q")[0])
        if not key or key in metadata:
            raise file.error(f"is corrupt: the key {quoted(key)} is empty or appears twice")
        metadata[key] = _read_value(cursor, f"the key {quoted(key)}")

    entries, packings = [], {}
    for _ in range(tensor_count):
        name = cursor.name(cursor.unpack("Q")[0])
        label = f"tensor {quoted(name)}"
        rank = cursor.bounded(cursor.unpack("I")[0], MAX_RANK, f"the rank of {label}")
        *extents, number, offset = cursor.unpack(f"{rank}QIQ")
        if number == _F8_E4M3:  # its bytes are marked, for `checkpoints/unpack` to decode
            number, packings[name] = QType.I8, Packing("F8_E4M3", (name,))
        if number not in BY_NUMBER:
            raise file.error(
                f"has {label} of type {number}, which is retired or newer than this ggmlq; "
                "start from the model's float weights"
            )
        shape, qtype = tuple(reversed(extents)), BY_NUMBER[number]
        entries.append((offset, cursor.check_shape(shape, qtype, label), name, shape, qtype))

    alignment = _alignment_of(metadata, file.path)
    start = cursor.position + -cursor.position % alignment
    ranges = sorted(entry[:3] for entry in entries if entry[1])
    for (offset, size, name), (following, _, _) in pairwise([*ranges, (1 << 65, 0, "")]):
        if offset % alignment or offset + size > following:
            raise file.error(f"is corrupt: tensor {quoted(name)} is misaligned or overlaps another")
    if ranges:
        file.require(start + ranges[-1][0] + ranges[-1][1], "the tensor data")
    return metadata, [
        LazyTensor(
            name,
            shape,
            qtype,
            file.tensor_reader(start + offset, qtype),
            shard=shard,
            packing=packings.get(name),
        )
        for offset, _, name, shape, qtype in entries
    ]


def _read_value(cursor: Cursor, what: str) -> Value:
    def read_kind() -> Kind:
        return Kind(cursor.bounded(cursor.unpack("I")[0], max(Kind), f"the type of {what}"))

    def read_items(kind: Kind, count: int) -> bytes:
        if kind is Kind.STRING:
            return cursor.take_strings(count, 8, what)
        return cursor.take(count * struct.calcsize("<" + STRUCT_CODES[kind]), what)

    kind = read_kind()
    if kind is not Kind.ARRAY:
        return Value(kind, read_items(kind, 1))
    element, (count,) = read_kind(), cursor.unpack("Q")
    if element is Kind.ARRAY:
        raise cursor.file.error(f"has nested arrays in {what}, which ggml does not load either")
    return Value(kind, ARRAY_HEAD.pack(element, count) + read_items(element, count))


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
    alignment = _alignment_of(metadata, path)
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
    """Return a shard's keys. Later shards repeat only the alignment, which places their data."""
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
            _shard_path(prefix, index, count),
            _shard_metadata(metadata, index, count, total) if count > 1 else metadata,
            tensors,
        )
        for index, tensors in enumerate(shards)
    ]


def split_by_size(
    path: str, metadata: dict[str, Value], tensors: Sequence[OutputTensor], limit: int
) -> list[list[OutputTensor]]:
    """Group tensors into files of at most `limit` bytes, unless one alone is larger."""
    alignment = _alignment_of(metadata, path)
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

"""Reading a safetensors file's header: a length, then JSON that says where each tensor is."""

import math
from typing import Any

from ..errors import quoted
from ..parsing.text_files import parse_json
from ..qtype import QType
from .entry import BITS, Entry
from .input_file import MAX_KEYS, MAX_NAME_BYTES, MAX_RANK, MAX_TENSORS, Cursor, InputFile

INDEX_ENDING = ".index.json"  # after the name that a sharded model would have as one file
MAX_JSON_BYTES = 100_000_000  # the format's own limit
MAX_JSON_ITEMS = 16 * MAX_TENSORS  # counted before parsing, which takes memory for each


def starts_like_safetensors(file: InputFile) -> bool:
    """There is no magic, but a length below 4 GiB and then a brace."""
    return file.head(9)[4:] == b"\0\0\0\0{"


def read_header(file: InputFile) -> tuple[dict[str, str], list[Entry]]:
    """The metadata, and the tensors in the order of their data."""
    cursor = Cursor(file)
    length = cursor.bounded(cursor.unpack("Q")[0], MAX_JSON_BYTES, "the header's length")
    members = _parse(cursor, cursor.take(length))
    metadata = members.pop("__metadata__", None)
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise file.error("is corrupt: its __metadata__ must map strings to strings")
    cursor.bounded(len(metadata), MAX_KEYS // 2, "the key count")
    cursor.bounded(len(members), MAX_TENSORS, "the tensor count")
    try:
        for name in (*members, *metadata):
            cursor.bounded(len(name.encode()), MAX_NAME_BYTES // 2, "a name's length")
        "".join(metadata.values()).encode()
    except UnicodeEncodeError:
        raise file.error("is corrupt: its header holds half of a surrogate pair") from None

    entries = [_entry(cursor, name, member) for name, member in members.items()]
    entries.sort(key=lambda entry: (entry.offset, entry.nbytes))
    end = cursor.position
    for entry in entries:
        if entry.offset != end:
            raise entry.error("overlaps another or follows a gap, so the file is corrupt")
        end += entry.nbytes
    file.require(end, "the tensor data")
    if end != file.size:
        raise file.error(f"is corrupt: its tensors end at byte {end}, and it has {file.size}")
    return metadata, entries


def _parse(cursor: Cursor, header: bytes) -> dict[str, Any]:
    items = sum(map(header.count, (b",", b"[", b"{")))
    cursor.bounded(items, MAX_JSON_ITEMS, "the number of items in the header")
    try:
        text = header.decode()
    except UnicodeDecodeError:
        raise cursor.file.error("is corrupt: its header is not UTF-8") from None
    return parse_json(text, f"The header of {cursor.file.path}", unique_keys=True)


def _is_naturals(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int and item >= 0 for item in value)


def _entry(cursor: Cursor, name: str, member: Any) -> Entry:
    file, label = cursor.file, f"tensor {quoted(name)}"
    fields = dict(member) if isinstance(member, dict) else {}
    dtype, shape, span = (fields.pop(key, None) for key in ("dtype", "shape", "data_offsets"))
    if not (isinstance(dtype, str) and _is_naturals(shape) and _is_naturals(span)):
        raise file.error(f"is corrupt: {label} lacks a valid dtype, shape or data_offsets")
    if any(isinstance(extra, (list, dict)) for extra in fields.values()):
        raise file.error(f"is corrupt: {label} has unknown nested fields")
    if dtype not in BITS:
        raise file.error(f"has {label} of the unknown dtype {quoted(dtype)}; use float weights")
    cursor.bounded(len(shape), MAX_RANK, f"the rank of {label}")
    cursor.check_shape(tuple(shape), QType.I8, label)
    bits = math.prod(shape) * BITS[dtype]
    if len(span) != 2 or 8 * (span[1] - span[0]) != bits:
        raise file.error(
            f"is corrupt: {label} is {dtype} of shape {tuple(shape)}, which does not fill its "
            f"data_offsets {quoted(span)}"
        )
    return Entry(file, name, dtype, tuple(shape), cursor.position + span[0], bits // 8)

"""Reading and laying out safetensors: a length, then JSON that says where each tensor is."""

import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadValueError, printable, quoted
from ..inputs import parse_json
from ..kernels.array_checks import Bytes
from ..qtype import QType
from .input_file import MAX_KEYS, MAX_NAME_BYTES, MAX_RANK, MAX_TENSORS, Cursor, InputFile
from .output_file import FileLayout, OutputTensor

_DTYPES_BY_BITS = {
    64: "F64 I64 U64 C64",
    32: "F32 I32 U32",
    16: "F16 BF16 I16 U16",
    8: "BOOL I8 U8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    6: "F6_E2M3 F6_E3M2",
    4: "F4",
}
BITS = {dtype: bits for bits, dtypes in _DTYPES_BY_BITS.items() for dtype in dtypes.split()}

INDEX_ENDING = ".index.json"  # after the name that a sharded model would have as one file
_MAX_JSON_BYTES = 100_000_000  # the format's own limit
MAX_JSON_ITEMS = 16 * MAX_TENSORS  # counted before parsing, which takes memory for each
_ALIGNMENT = 8
_BYTES_WORTH_A_READ = 128 << 10  # reading this much costs about as much as one more step


@dataclass(frozen=True)
class Entry:
    """A tensor as a safetensors or PyTorch file stores it, under safetensors' dtype names."""

    file: InputFile
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # of the first element, from the start of the file
    nbytes: int
    strides: tuple[int, ...] | None = None  # in elements, unless they lie in order

    def error(self, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.file.path)}: tensor {quoted(self.name)} {problem}.")

    def read(self, start: int, count: int) -> Bytes:
        """Return the bytes of `count` elements from `start`, in row-major order."""
        size = BITS[self.dtype] // 8
        if self.strides is None:
            return self.file.read(self.offset + start * size, count * size)
        steps = [0 if n == 1 else s * size for n, s in zip(self.shape, self.strides, strict=True)]
        out = np.empty(count, f"u{size}")
        done = 0
        while done < count:
            corner = [int(index) for index in np.unravel_index(start + done, self.shape)]
            box = _largest_box(self.shape, corner, count - done)
            offset = self.offset + sum(i * step for i, step in zip(corner, steps, strict=True))
            _gather(self.file, offset, steps, out[done : done + math.prod(box)].reshape(box))
            done += math.prod(box)
        return out.view(np.uint8)


def _largest_box(shape: tuple[int, ...], corner: list[int], most: int) -> list[int]:
    """Return the shape of the longest run of elements from `corner` that is also a box."""
    box = [1] * len(shape)
    for axis in reversed(range(len(shape))):
        box[axis] = min(shape[axis] - corner[axis], most // math.prod(box))
        if box[axis] != shape[axis]:
            break
    return box


def _gather(file: InputFile, offset: int, steps: list[int], out: NDArray[Any]) -> None:
    """Fill `out` from strided bytes, halving it until they lie close enough for one read."""
    reaches = [(extent - 1) * step for extent, step in zip(out.shape, steps, strict=True)]
    span = sum(reaches) + out.itemsize
    if span <= max(_BYTES_WORTH_A_READ, 4 * out.nbytes):
        out[...] = np.ndarray(out.shape, out.dtype, file.read(offset, span), strides=steps)
        return
    axis = reaches.index(max(reaches))
    half, before = out.shape[axis] // 2, (slice(None),) * axis
    _gather(file, offset, steps, out[(*before, slice(half))])
    _gather(file, offset + half * steps[axis], steps, out[(*before, slice(half, None))])


def starts_like_safetensors(file: InputFile) -> bool:
    """Look for a length below 4 GiB and then a brace, since the format has no magic."""
    return file.head(9)[4:] == b"\0\0\0\0{"


def read_header(file: InputFile) -> tuple[dict[str, str], list[Entry]]:
    """Return the metadata, and the tensors in the order of their data."""
    cursor = Cursor(file)
    length = cursor.bounded(cursor.unpack("Q")[0], _MAX_JSON_BYTES, "the header's length")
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


def lay_out_safetensors(path: str, tensors: Sequence[OutputTensor]) -> FileLayout:
    """Lay out a file with the widest types first, which aligns all tensors without gaps."""
    ordered = sorted(tensors, key=lambda output: -output.qtype.block_bytes)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}  # transformers asks for this
    end = 0
    for output in ordered:
        span = [end, end + output.nbytes]
        shape, end = list(output.tensor.shape), span[1]
        header[output.tensor.name] = {
            "dtype": output.qtype.name,
            "shape": shape,
            "data_offsets": span,
        }
        try:
            output.tensor.name.encode()
        except UnicodeEncodeError:
            raise BadValueError(
                f"The name of {output.tensor.label} is not UTF-8, which safetensors needs. Write "
                "a GGUF file."
            ) from None
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    layout = FileLayout(path)
    layout.add_bytes(struct.pack("<Q", len(text)) + text)
    for output in ordered:
        layout.add_tensor(output)
    return layout

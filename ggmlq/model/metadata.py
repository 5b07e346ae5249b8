"""GGUF's typed metadata values, kept as the bytes they are stored as."""

import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from ..errors import BadValueError, printable


class Kind(IntEnum):
    """The type of a metadata value, numbered as in GGUF."""

    U8 = 0
    I8 = 1
    U16 = 2
    I16 = 3
    U32 = 4
    I32 = 5
    F32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    U64 = 10
    I64 = 11
    F64 = 12


STRUCT_CODES = {Kind(number): code for number, code in enumerate("BbHhIif?  Qqd") if code != " "}
_LENGTH = struct.Struct("<Q")
ARRAY_HEAD = struct.Struct("<IQ")


def _pack_strings(texts: Sequence[str]) -> bytes:
    try:  # in bulk, since a vocabulary is long
        encoded = list(map(str.encode, texts))
    except UnicodeEncodeError:
        encoded = list(map(encode_name, texts))
    parts = encoded * 2
    parts[::2], parts[1::2] = map(_LENGTH.pack, map(len, encoded)), encoded
    return b"".join(parts)


def pack_string(text: str) -> bytes:
    return _pack_strings([text])


def _pack(kind: Kind, items: Sequence[Any]) -> bytes:
    if kind is Kind.STRING:
        return _pack_strings(items)
    try:
        return struct.pack(f"<{len(items)}{STRUCT_CODES[kind]}", *items)
    except (struct.error, OverflowError):
        raise BadValueError(f"{items[:4]} cannot be stored as {kind.name} metadata.") from None


def _split(kind: Kind, data: bytes, at: int, count: int) -> Iterable[bytes]:
    for _ in range(count):
        if kind is Kind.STRING:
            size = 8 + struct.unpack_from("<Q", data, at)[0]
        else:
            size = struct.calcsize("<" + STRUCT_CODES[kind])
        yield data[at : at + size]
        at += size


@dataclass(frozen=True)
class Value:
    kind: Kind
    raw: bytes

    @staticmethod
    def of(kind: Kind, item: Any) -> "Value":
        return Value(kind, _pack(kind, [item]))

    @staticmethod
    def array(kind: Kind, items: Sequence[Any]) -> "Value":
        return Value(Kind.ARRAY, ARRAY_HEAD.pack(kind, len(items)) + _pack(kind, items))

    @property
    def array_head(self) -> tuple[Kind, int]:
        """The kind and the count of an array's elements."""
        kind, count = ARRAY_HEAD.unpack_from(self.raw)
        return Kind(kind), count

    def decode(self, most_items: int | None = None) -> Any:
        if self.kind is Kind.STRING:
            return self.raw[8:].decode("utf-8", "surrogateescape")
        if self.kind is not Kind.ARRAY:
            return struct.unpack("<" + STRUCT_CODES[self.kind], self.raw)[0]
        kind, count = self.array_head
        count = count if most_items is None else min(count, most_items)
        if kind is Kind.STRING:
            return [Value(kind, raw).decode() for raw in _split(kind, self.raw, 12, count)]
        return list(struct.unpack_from(f"<{count}{STRUCT_CODES[kind]}", self.raw, 12))

    def pick(self, indices: Sequence[int]) -> "Value":
        """Return an array of this array's elements at `indices`."""
        kind, count = self.array_head
        items = list(_split(kind, self.raw, 12, count))
        picked = b"".join(items[index] for index in indices)
        return Value(Kind.ARRAY, ARRAY_HEAD.pack(kind, len(indices)) + picked)


def set_last(metadata: dict[str, Value], key: str, value: Value) -> None:
    """Set a key and move it to the end, as ggml's writer does."""
    metadata.pop(key, None)
    metadata[key] = value


def encode_name(name: str) -> bytes:
    try:
        return name.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        raise BadValueError(f"'{printable(name)}' cannot be stored as UTF-8.") from None

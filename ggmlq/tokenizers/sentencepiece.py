"""Reading SentencePiece's tokenizer.model, which is a protocol buffer."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ..containers.input_file import InputFile
from ..containers.recognise import refuse_impostors

_MAX_BYTES = 64 << 20
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# Field numbers: of the model, of a piece, of the trainer's settings and of the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _BPE = 3, 2
_CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACE = 2, 3, 4


@dataclass(frozen=True)
class SentencePieceModel:
    pieces: list[tuple[str, float, int]]  # text, score and type, which GGUF numbers the same way
    adds_space: bool
    normalizes: bool


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a number has no end")


def _fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            size = _varint(data, at)[1] - at
        elif tag & 7 == _LENGTH_PREFIXED:
            size, at = _varint(data, at)
        else:
            size = _FIXED_BYTES[tag & 7]
        if at + size > len(data):
            raise ValueError("a field is cut off")
        yield tag >> 3, data[at : at + size]
        at += size


def _number(fields: dict[int, bytes], field: int, default: int) -> int:
    return _varint(fields[field], 0)[0] if field in fields else default


def _piece(data: bytes) -> tuple[str, float, int]:
    fields = dict(_fields(data))
    kind = _number(fields, _TYPE, 1)
    if not 1 <= kind <= 6:
        raise ValueError("a piece has an unknown type")
    return fields[_TEXT].decode(), struct.unpack("<f", fields.get(_SCORE, bytes(4)))[0], kind


def read_sentencepiece(file: InputFile) -> SentencePieceModel:
    refuse_impostors(file)
    try:
        if file.size > _MAX_BYTES:
            raise ValueError("too large")
        pieces, sections = [], {}
        for field, data in _fields(file.head(file.size)):
            if field == _PIECE:
                pieces.append(_piece(data))
            elif field in (_TRAINER, _NORMALIZER):
                sections[field] = dict(_fields(data))
        algorithm, normalizer = _number(sections[_TRAINER], _ALGORITHM, 1), sections[_NORMALIZER]
        adds_space = _number(normalizer, _ADD_DUMMY_PREFIX, 1)
        trims = _number(normalizer, _REMOVE_EXTRA_WHITESPACE, 1)
    except (ValueError, KeyError, struct.error):
        raise file.error("is cut off, or is no SentencePiece model; download it again") from None
    if algorithm != _BPE:
        raise file.error("is not a BPE model, so llama.cpp would split text differently")
    return SentencePieceModel(
        pieces, bool(adds_space), bool(trims or normalizer.get(_CHARACTER_MAP))
    )

"""Reading a SentencePiece model, which is a protocol buffer."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..containers.input_file import InputFile
from ..containers.recognise import refuse_impostors
from .vocabulary import TokenType

_MAX_BYTES = 64 << 20
_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# Field numbers: of the model, of a piece, of the trainer's settings and of the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM = 3
_CHARACTER_MAP, _ADD_DUMMY_PREFIX, _REMOVE_EXTRA_WHITESPACE = 2, 3, 4
_UNIGRAM, _BPE = 1, 2
_TEXT_TAG, _SCORE_TAG = 0x0A, 0x15
_FLOAT = struct.Struct("<f")


@dataclass
class SentencePieceModel:
    origin: str
    texts: list[str | None] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    types: dict[int, int] = field(default_factory=dict)  # which GGUF numbers the same way
    is_unigram: bool = False
    adds_space: bool = True
    trims_spaces: bool = True
    character_map: bytes = b""


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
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


def _number(fields: dict[int, bytes], number: int, default: int) -> int:
    return _varint(fields[number], 0)[0] if number in fields else default


def _piece(data: bytes) -> tuple[str, float, int]:
    size = len(data) - 7
    if 0 <= size < 0x80 and (data[0], data[1], data[-5]) == (_TEXT_TAG, size, _SCORE_TAG):
        # Nearly every piece is a short text and a score, and this way is four times as fast.
        return data[2:-5].decode(), _FLOAT.unpack(data[-4:])[0], TokenType.NORMAL
    fields = dict(_fields(data))
    kind = TokenType(_number(fields, _TYPE, TokenType.NORMAL))
    return fields[_TEXT].decode(), _FLOAT.unpack(fields.get(_SCORE, bytes(4)))[0], kind


def read_sentencepiece(file: InputFile) -> SentencePieceModel:
    refuse_impostors(file)
    model, sections = SentencePieceModel(file.path), {}
    try:
        if file.size > _MAX_BYTES:
            raise ValueError("too large")
        for number, data in _fields(file.head(file.size)):
            if number == _PIECE:
                text, score, kind = _piece(data)
                if kind != TokenType.NORMAL:
                    model.types[len(model.texts)] = kind
                model.texts.append(text)
                model.scores.append(score)
            elif number in (_TRAINER, _NORMALIZER):
                sections[number] = dict(_fields(data))
        algorithm = _number(sections[_TRAINER], _ALGORITHM, _UNIGRAM)
        normalizer = sections[_NORMALIZER]
        model.adds_space = bool(_number(normalizer, _ADD_DUMMY_PREFIX, 1))
        model.trims_spaces = bool(_number(normalizer, _REMOVE_EXTRA_WHITESPACE, 1))
        model.character_map = normalizer.get(_CHARACTER_MAP, b"")
    except (ValueError, KeyError, struct.error):
        raise file.error("is cut off, or is no SentencePiece model; download it again") from None
    if algorithm not in (_UNIGRAM, _BPE):
        raise file.error("is neither BPE nor Unigram, so llama.cpp would split text differently")
    model.is_unigram = algorithm == _UNIGRAM
    return model

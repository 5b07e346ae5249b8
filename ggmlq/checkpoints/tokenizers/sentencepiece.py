"""SentencePiece: reading its model, which is a protocol buffer, and its BPE as a vocabulary."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...errors import BadValueError, printable
from ...files.folder import refuse_impostors
from ...files.input_file import InputFile
from ...remarks import note
from ...settings import Settings, shown
from .vocabulary import (
    APPLY_IT_YOURSELF,
    SPACE_MARK,
    Algorithm,
    TokenType,
    Vocabulary,
    bpe_tokens,
    read_merges,
    steps,
    string_array,
)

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

BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_USUAL_SPECIAL_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_NEVER_MERGED = -1e9
_UNUSED_SCORE = -1000.0
_SPACE = {"String": " "}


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


class _ModelVocabulary(Vocabulary):
    def respell(self, tokens: list[str]) -> None:
        """llama.cpp looks for user-defined tokens before it turns spaces into marks."""
        marked = [
            number
            for number, kind in self.types.items()
            if kind == TokenType.USER_DEFINED and SPACE_MARK in tokens[number]
        ]
        # Where it adds a space, it would add another after each of these tokens.
        if marked and not self.adds_space:
            taken = {text for text in tokens if " " in text}
            for number in marked:
                if (text := tokens[number].replace(SPACE_MARK, " ")) not in taken:
                    tokens[number] = text
                    taken.add(text)


def from_model(model: SentencePieceModel, tokenizer: Settings | None) -> Vocabulary:
    """Convert a BPE model. If there is a tokenizer.json, transformers applies its normalizer."""
    vocabulary = _ModelVocabulary(
        model.origin, Algorithm.SENTENCEPIECE, model.texts, model.types, model.scores
    )
    vocabulary.adds_space, vocabulary.special_tokens = model.adds_space, _USUAL_SPECIAL_TOKENS
    _require_byte_tokens(vocabulary)
    if model.trims_spaces or model.character_map:
        if tokenizer is None:
            raise BadValueError(
                f"{printable(model.origin)} normalizes text, which llama.cpp cannot do for BPE, so "
                "it would give other tokens. Add the model's tokenizer.json, if that does not."
            )
        _follow_steps(tokenizer, vocabulary)  # which refuses any other step
    return vocabulary


def from_json(tokenizer: Settings, keeps_merges: bool) -> Vocabulary:
    model = tokenizer.section("model")
    vocabulary = bpe_tokens(model, Algorithm.SENTENCEPIECE)
    vocabulary.special_tokens = _USUAL_SPECIAL_TOKENS
    _follow_steps(tokenizer, vocabulary)
    if vocabulary.types:  # It has SentencePiece's user-defined tokens, which no merge makes.
        vocabulary = _ModelVocabulary(**vars(vocabulary))
    unknown = None if keeps_merges else model.get("unk_token")
    for number, text in enumerate(vocabulary.texts):
        if text in BYTE_TOKENS:
            vocabulary.types[number] = TokenType.BYTE
        elif text is not None and text == unknown:
            vocabulary.types[number] = TokenType.UNKNOWN
    _require_byte_tokens(vocabulary)
    if keeps_merges and not vocabulary.adds_space:
        vocabulary.algorithm = Algorithm.SENTENCEPIECE_MERGES
        vocabulary.merges = string_array(read_merges(model))
        vocabulary.scores = [_UNUSED_SCORE] * len(vocabulary.texts)
    else:
        vocabulary.scores = _scores_from_merges(model, vocabulary.texts)
    return vocabulary


def splits_at_spaces(tokenizer: Settings) -> bool:
    """Say whether each space starts a word, and a text starts with one."""
    return any(
        step.get("type") == "Metaspace"
        and step.flag("split", True)
        and step.get("prepend_scheme") == "always"
        for step in steps(tokenizer, "pre_tokenizer")
    )


def from_json_by_words(tokenizer: Settings) -> Vocabulary:
    """llama.cpp merges these by a list, under the name that it otherwise has for byte-level BPE."""
    vocabulary = from_json(tokenizer, keeps_merges=False)
    merges = string_array(read_merges(tokenizer.section("model")))
    vocabulary.algorithm, vocabulary.pre_tokenizer = Algorithm.BYTE_LEVEL, "mmbert"
    vocabulary.merges, vocabulary.scores, vocabulary.adds_space = merges, None, None
    note("Older builds of llama.cpp, such as 9222, do not load this vocabulary.")
    return vocabulary


def _require_byte_tokens(vocabulary: Vocabulary) -> None:
    if TokenType.BYTE not in vocabulary.types.values():
        raise BadValueError(
            f"{printable(vocabulary.origin)} has no byte tokens, and llama.cpp fails on text that "
            "needs them."
        )


def _scores_from_merges(model: Settings, texts: list[str | None]) -> list[float]:
    """llama.cpp merges by score, so a token's score is minus the rank of its first merge."""
    scores = dict.fromkeys(texts, _NEVER_MERGED)
    for rank, merge in enumerate(read_merges(model)):
        text = merge.replace(" ", "")
        if scores.get(text) == _NEVER_MERGED:
            scores[text] = -rank
    scores[None] = 0
    return [scores[text] for text in texts]


def _follow_steps(tokenizer: Settings, vocabulary: Vocabulary) -> None:
    adds_space = marks_spaces = False
    for step in steps(tokenizer, "normalizer") + steps(tokenizer, "pre_tokenizer"):
        if step.get("type") == "Metaspace":
            adds_space |= metaspace_adds_space(step)
        elif step.get("prepend") == SPACE_MARK:
            adds_space = True
        elif (step.get("pattern"), step.get("content")) == (_SPACE, SPACE_MARK):
            marks_spaces = True
        elif marks_spaces and step.get("type") == "Split" and step.get("pattern") == _SPACE:
            continue  # Gemma splits at spaces when none is left.
        elif numbers := user_defined(step, vocabulary.texts):
            vocabulary.types |= dict.fromkeys(numbers, TokenType.USER_DEFINED)
        elif not doubles_first_space(step):
            raise tokenizer.error(
                f"llama.cpp has nothing like the step {shown(step.values)} for SentencePiece. "
                f"{APPLY_IT_YOURSELF}"
            )
    vocabulary.adds_space = adds_space


def user_defined(step: Settings, texts: list[str | None]) -> list[int]:
    """Return the numbers of the tokens that this step keeps whole, if that is all it does."""
    if (step.get("type"), step.get("behavior")) != ("Split", "Isolated"):
        return []
    pattern = step.section("pattern").typed("Regex", str, "")
    spellings = set(re.findall(r"(?s)(?:\\.|[^|])+", pattern))
    numbers = [n for n, text in enumerate(texts) if text and re.escape(text) in spellings]
    return numbers if len(numbers) == len(spellings) else []


def doubles_first_space(step: Settings) -> bool:
    """Say whether the step makes Metaspace add a space even before another, as llama.cpp does."""
    pattern = {"Regex": rf"\A{SPACE_MARK}"}
    return (step.get("pattern"), step.get("content")) == (pattern, 2 * SPACE_MARK)


def metaspace_adds_space(step: Settings) -> bool:
    return step.flag("add_prefix_space", True) and step.get("prepend_scheme") != "never"

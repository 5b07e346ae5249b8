"""BERT's WordPiece, from tokenizer.json or from vocab.txt."""

import re
from dataclasses import dataclass

from ...errors import printable
from ...files.folder import Folder
from ...remarks import warn
from ...settings import Settings, shown
from .vocabulary import (
    APPLY_IT_YOURSELF,
    SPACE_MARK,
    Algorithm,
    Framing,
    TokenType,
    Vocabulary,
    steps,
    token_text,
    tokens_by_number,
)

_CHINESE = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")


@dataclass
class _WordPieces(Vocabulary):
    continuation: str = "##"
    lowercase: bool = True

    def respell(self, tokens: list[str]) -> None:
        """llama.cpp marks the pieces that start a word, where WordPiece marks the others."""
        taken = {tokens[number] for number in self.types if self._is_literal(number, tokens)}
        for number, text in enumerate(tokens):
            if self._is_literal(number, tokens):
                continue
            if number in self.types and self.lowercase:
                text = text.lower()
            piece = text.removeprefix(self.continuation)
            piece = piece if piece and piece != text else SPACE_MARK + text
            while piece in taken:  # as "##▁a" is by "a"; no word holds a space
                piece += " "
            tokens[number] = piece
            taken.add(piece)

    def _is_literal(self, number: int, tokens: list[str]) -> bool:
        """An added word is a piece like any other, so that it is found in either case."""
        kind = self.types.get(number)
        is_added_word = kind == TokenType.USER_DEFINED and tokens[number].isalnum()
        return kind is not None and not is_added_word


def from_json(tokenizer: Settings, options: Settings) -> Vocabulary:
    model = tokenizer.section("model")
    vocabulary = _empty(tokenizer.origin, options)
    vocabulary.continuation = model.typed("continuing_subword_prefix", str, "##")
    vocabulary.special_tokens["unk"] = model.typed("unk_token", str, "[UNK]")
    vocabulary.put(tokens_by_number(model.section("vocab")).items())
    splitters = [step.get("type") for step in steps(tokenizer, "pre_tokenizer")]
    if splitters != ["BertPreTokenizer"]:
        raise tokenizer.error(
            f"llama.cpp splits words only as BERT does, not by {shown(splitters)}"
        )
    lowercase = strips_accents = False
    kinds = [step.get("type") for step in steps(tokenizer, "normalizer")]
    for step, kind in zip(steps(tokenizer, "normalizer"), kinds, strict=True):
        if kind == "BertNormalizer":
            lowercase = step.flag("lowercase", True)
            strips_accents = step.flag("strip_accents", lowercase)
            _refuse_whole_chinese_words(vocabulary, step, "handle_chinese_chars")
        elif kind in ("Lowercase", "StripAccents", "NFC") or (
            kind == "NFD" and "StripAccents" in kinds
        ):
            lowercase |= kind == "Lowercase"
            strips_accents |= kind == "StripAccents"
        else:
            raise step.error(
                f"llama.cpp has nothing like the normalizer {shown(step.values)}. "
                f"{APPLY_IT_YOURSELF}"
            )
    _set_normalizing(vocabulary, lowercase, strips_accents)
    return vocabulary


def from_vocab_txt(folder: Folder, options: Settings) -> Vocabulary:
    name = options.typed("tokenizer_class", str, "BertTokenizer")
    if name.removesuffix("Fast") not in ("BertTokenizer", "DistilBertTokenizer"):
        raise options.error(f"llama.cpp splits words only as BertTokenizer does, not {shown(name)}")
    lines = folder.text("vocab.txt").removesuffix("\n").split("\n")
    vocabulary = _empty(str(folder.find("vocab.txt")), options)
    numbers = {text: number for number, text in enumerate(lines)}  # a repeat takes the later one
    vocabulary.put((number, text) for text, number in numbers.items())
    lowercase = options.flag("do_lower_case", True)
    _refuse_whole_chinese_words(vocabulary, options, "tokenize_chinese_chars")
    _set_normalizing(vocabulary, lowercase, options.flag("strip_accents", lowercase))
    return vocabulary


def _empty(origin: str, options: Settings) -> _WordPieces:
    first = token_text(options.get("cls_token")) or "[CLS]"
    last = token_text(options.get("sep_token")) or "[SEP]"
    special = {"unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
    return _WordPieces(
        origin, Algorithm.WORDPIECE, special_tokens=special, framing=Framing(first, last)
    )


def _set_normalizing(vocabulary: _WordPieces, lowercase: bool, strips_accents: bool) -> None:
    vocabulary.lowercase = lowercase
    vocabulary.set_flag("normalizer.lowercase", lowercase)
    vocabulary.set_flag("normalizer.strip_accents", strips_accents)
    if not (lowercase and strips_accents):
        warn(
            f"{printable(vocabulary.origin)} keeps capitals or accents. Older builds of llama.cpp, "
            "such as 9222, drop both whatever the file says, and so give other tokens."
        )


def _refuse_whole_chinese_words(vocabulary: Vocabulary, settings: Settings, key: str) -> None:
    """A model that has no Chinese character reads such text as unknown either way."""
    if not settings.flag(key, True) and any(map(_CHINESE.search, filter(None, vocabulary.texts))):
        raise settings.error(
            f"{settings.name(key)} is false, but llama.cpp makes a word of every Chinese "
            "character, so it would give other tokens. If your texts have none, set it to true"
        )

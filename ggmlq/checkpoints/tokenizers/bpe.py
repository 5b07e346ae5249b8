"""Byte-level BPE, from tokenizer.json or from vocab.json and merges.txt.

A GGUF file can only name the way in which text is split, so that has to be recognised.
"""

from typing import Any

from ...errors import option
from ...files.folder import Folder
from ...settings import Settings, shown
from .vocabulary import (
    Algorithm,
    TokenizerQuirks,
    Vocabulary,
    bpe_tokens,
    read_merges,
    steps,
    string_array,
    tokens_by_number,
)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LOWER_WORD, _UPPER_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
# The pre-tokenizers that split with one pattern, which matches every character.
SPLIT_PATTERNS = {
    "llama-bpe": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "qwen2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}[\r\n]*|{_SPACES}",
    "qwen35": rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "tekken": rf"{_LOWER_WORD}|{_UPPER_WORD}|\p{{N}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",
    "tekken-num3": rf"{_LOWER_WORD}|{_UPPER_WORD}|\p{{N}}{{1,3}}(?=(?:\p{{N}}{{3}})*(?!\p{{N}}))"
    rf"|\p{{N}}{{1,2}}|{_SYMBOLS}[\r\n/]*|{_SPACES}",
    "gpt-4o": rf"{_LOWER_WORD}{_CONTRACTIONS}?|{_UPPER_WORD}{_CONTRACTIONS}?|\p{{N}}{{1,3}}"
    rf"|{_SYMBOLS}[\r\n/]*|{_SPACES}",
}
# LFM2.5 spells Llama 3's pattern as tiktoken does, which matches the same pieces.
_LFM2_5 = (
    rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s"
)
_THOUSANDS = r"\d{1,3}(?=(?:\d{3})*\b)"
_DEEPSEEK_V3_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
)
_DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
# DeepSeek V2 goes on to list every letter that has a case, which takes some 200 characters more.
_CASED_LETTERS = "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293"

_Definition = tuple[Any, ...]  # a step's type, and the settings that decide its pieces
_GPT2, _BYTES, _DIGITS = ("ByteLevel", False, True), ("ByteLevel", False, False), ("Digits", True)


def _splits(*patterns: str) -> list[_Definition]:
    return [("Split", pattern, "Isolated", False) for pattern in patterns]


def _keeps_matches(pattern: str) -> _Definition:
    """Write a split as converters from tiktoken do, which gives the same pieces."""
    return ("Split", pattern, "Removed", True)


# The first that fits gives the name.
_KNOWN: list[tuple[str, list[_Definition]]] = [
    ("gpt-2", [_GPT2]),
    ("smollm", [_DIGITS, _GPT2]),
    *((name, [*_splits(pattern), _BYTES]) for name, pattern in SPLIT_PATTERNS.items()),
    ("dbrx", [_keeps_matches(SPLIT_PATTERNS["llama-bpe"]), _BYTES]),
    *((name, [_keeps_matches(pattern), _BYTES]) for name, pattern in SPLIT_PATTERNS.items()),
    ("llama-bpe", [*_splits(_LFM2_5), _BYTES]),
    ("tiny_aya", [*_splits(_THOUSANDS, SPLIT_PATTERNS["gpt-4o"]), _BYTES]),
    ("tiny_aya", [*_splits(_THOUSANDS), _keeps_matches(SPLIT_PATTERNS["gpt-4o"]), _BYTES]),
    ("deepseek-v3", [*_splits(r"\p{N}{1,3}", _HAN_AND_KANA, _DEEPSEEK_V3_WORDS), _BYTES]),
    (
        "deepseek-llm",
        [
            *_splits(r"[\r\n]", _CASED_LETTERS, _DEEPSEEK_PUNCTUATION, r"\s+$", _DEEPSEEK_CJK),
            _DIGITS,
            _BYTES,
        ],
    ),
    (
        "deepseek-coder",
        [*_splits(r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK), _DIGITS, _BYTES],
    ),
]
# The settings that decide the pieces, with their defaults.
_SETTINGS: dict[str, dict[str, Any]] = {
    "ByteLevel": {"add_prefix_space": True, "use_regex": True},
    "Digits": {"individual_digits": False},
    "Split": {"behavior": None, "invert": False},
}


def override_hint() -> str:
    return f"if llama.cpp has a name for it, pass that as {option('pre_tokenizer', 'NAME')}"


def _pre_tokenizer_name(tokenizer: Settings) -> str:
    for step in steps(tokenizer, "normalizer"):
        if step.get("type") != "NFC":  # which leaves nearly all text as it is
            raise step.error(f"the normalizer {shown(step.values)} is unknown; {override_hint()}")
    found = list(map(_definition, steps(tokenizer, "pre_tokenizer")))
    for name, known in _KNOWN:
        if found == known:
            return name
    names = ", ".join(dict.fromkeys(name for name, _ in _KNOWN))
    raise tokenizer.error(f"the pre-tokenizer {shown(found)} is none of {names}; {override_hint()}")


def _definition(step: Settings) -> _Definition:
    kind = step.typed("type", str)
    settings = [step.get(key, default) for key, default in _SETTINGS.get(kind, {}).items()]
    if kind != "Split":
        return (kind, *settings)
    pattern = step.section("pattern").get("Regex")
    if not isinstance(pattern, str):
        return (kind, step.get("pattern"), *settings)
    pattern = pattern.replace("\r", r"\r").replace("\n", r"\n")
    return (kind, _CASED_LETTERS if pattern.startswith(_CASED_LETTERS) else pattern, *settings)


def byte_letters() -> dict[int, str]:
    """Return the letter for each byte: itself if that is visible, else one from U+0100 on."""
    hidden = [*range(33), *range(127, 161), 173]
    letters = {byte: chr(byte) for byte in range(256)}
    return letters | {byte: chr(256 + index) for index, byte in enumerate(hidden)}


def is_byte_level(tokenizer: Settings) -> bool:
    return any(step.get("type") == "ByteLevel" for step in steps(tokenizer, "pre_tokenizer"))


def from_json(tokenizer: Settings, override: str | None) -> Vocabulary:
    model = tokenizer.section("model")
    vocabulary = bpe_tokens(model, Algorithm.BYTE_LEVEL)
    vocabulary.pre_tokenizer = override or _pre_tokenizer_name(tokenizer)
    vocabulary.merges = string_array(read_merges(model))
    return vocabulary


def from_vocab_and_merges(
    folder: Folder, options: Settings, quirks: TokenizerQuirks, override: str | None
) -> Vocabulary:
    vocab, lines = folder.settings("vocab.json"), folder.text("merges.txt").split("\n")
    merges = [line for line in lines[lines[0].startswith("#version") :] if line]
    own_class, name = quirks.own_class or ("", "")
    is_own = options.typed("tokenizer_class", str, own_class).removesuffix("Fast") == own_class
    if not override and (not name or not is_own or options.flag("add_prefix_space")):
        raise vocab.error(f"without tokenizer.json the pre-tokenizer is unknown; {override_hint()}")
    vocabulary = Vocabulary(
        vocab.origin,
        Algorithm.BYTE_LEVEL,
        pre_tokenizer=override or name,
        merges=string_array(merges),
        framing=quirks.framing if is_own else None,
    )
    vocabulary.put(tokens_by_number(vocab).items())
    return vocabulary

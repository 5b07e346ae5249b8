"""Reading a checkpoint's tokens: byte-level BPE, or SentencePiece's BPE."""

from dataclasses import dataclass, field
from enum import IntEnum

from ..containers.folder import Folder
from ..errors import BadValueError, MissingPathError, printable
from ..parsing.settings import Settings, shown
from ..remarks import warn
from . import pre_tokenizers
from .sentencepiece import read_sentencepiece

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_NEVER_MERGED = -1e9


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass
class Vocabulary:
    origin: str
    texts: dict[int, str]
    types: dict[int, int] = field(default_factory=dict)  # where they are not NORMAL
    pre_tokenizer: str | None = None  # None for SentencePiece
    merges: list[str] = field(default_factory=list)
    scores: dict[int, float] = field(default_factory=dict)
    adds_space: bool = False

    def add(self, number: int, text: str, special: bool) -> None:
        if self.types.get(number) not in (TokenType.UNKNOWN, TokenType.BYTE):
            special |= self.types.get(number) == TokenType.CONTROL and self.texts[number] == text
            self.types[number] = TokenType.CONTROL if special else TokenType.USER_DEFINED
        self.texts[number] = text


def tokens_by_number(vocab: Settings) -> dict[int, str]:
    numbers = vocab.values.values()
    valid = set(map(type, numbers)) == {int} and min(numbers) >= 0
    texts = dict(zip(numbers, vocab.values, strict=True)) if valid else {}
    if not valid or len(texts) != len(numbers):
        raise vocab.error("the vocabulary must give each token a number of its own")
    return texts


def read_vocabulary(
    folder: Folder,
    tokenizer: Settings,
    options: Settings,
    own: tuple[str, str] | None,
    override: str | None,
) -> Vocabulary:
    """`tokenizer` is tokenizer.json, and `options` is tokenizer_config.json; both may be empty."""
    model = tokenizer.section("model")
    if not _is_byte_level(tokenizer) and folder.find("tokenizer.model"):
        vocabulary = _from_sentencepiece(folder)
    elif not _is_byte_level(tokenizer) and model.flag("byte_fallback"):
        vocabulary = _sentencepiece_from_json(tokenizer)
    elif tokenizer.values:
        vocabulary = _bpe_tokens(model)
        vocabulary.pre_tokenizer = override or pre_tokenizers.recognise(tokenizer)
    elif folder.find("vocab.json"):
        vocabulary = _from_vocab_and_merges(folder, options, own, override)
    else:
        raise MissingPathError(
            f"{printable(folder.path)} has no {' or '.join(TOKENIZER_FILES)}; copy the model's "
            "tokenizer files there."
        )
    if override and vocabulary.pre_tokenizer is None:
        raise BadValueError(
            f"--pre-tokenizer applies to byte-level BPE, and {printable(vocabulary.origin)} is a "
            "SentencePiece vocabulary."
        )
    _add_tokens(vocabulary, folder, tokenizer, options)
    return vocabulary


def _is_byte_level(tokenizer: Settings) -> bool:
    splitters = pre_tokenizers.steps(tokenizer, "pre_tokenizer")
    return any(step.get("type") == "ByteLevel" for step in splitters)


def _bpe_tokens(model: Settings) -> Vocabulary:
    if model.get("type", "BPE") != "BPE":
        raise model.wrong("type", "BPE, byte-level or SentencePiece's")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise model.wrong(key, "empty for llama.cpp")
    merges = model.typed("merges", list)
    try:  # newer files store pairs
        merges = [merge if type(merge) is str else " ".join(merge) for merge in merges]
    except TypeError:
        raise model.wrong("merges", "a list of pairs of tokens") from None
    return Vocabulary(model.origin, tokens_by_number(model.section("vocab")), merges=merges)


def _from_vocab_and_merges(
    folder: Folder, options: Settings, own: tuple[str, str] | None, override: str | None
) -> Vocabulary:
    vocab, lines = folder.settings("vocab.json"), folder.text("merges.txt").split("\n")
    merges = [line for line in lines[lines[0].startswith("#version") :] if line]
    own_class, name = own or ("", None)  # only a family's own class is trusted
    is_own = options.typed("tokenizer_class", str, own_class).removesuffix("Fast") == own_class
    if not override and (not name or not is_own or options.flag("add_prefix_space")):
        raise vocab.error(
            f"without tokenizer.json the pre-tokenizer is unknown; {pre_tokenizers.OVERRIDE}"
        )
    texts = tokens_by_number(vocab)
    return Vocabulary(vocab.origin, texts, pre_tokenizer=override or name, merges=merges)


def _from_sentencepiece(folder: Folder) -> Vocabulary:
    file = folder.open("tokenizer.model")
    model = read_sentencepiece(file)
    vocabulary = Vocabulary(file.path, {}, adds_space=model.adds_space)
    for number, (text, score, kind) in enumerate(model.pieces):
        vocabulary.texts[number], vocabulary.scores[number] = text, score
        vocabulary.types |= {} if kind == TokenType.NORMAL else {number: kind}
    if TokenType.BYTE not in vocabulary.types.values():
        raise file.error("has no byte tokens, and llama.cpp fails on text that needs them")
    if model.normalizes:
        warn(
            f"{printable(file.path)} normalizes text and llama.cpp does not, so some tokens differ."
        )
    return vocabulary


def _sentencepiece_from_json(tokenizer: Settings) -> Vocabulary:
    """llama.cpp merges by score, so a token's score is minus the rank of its first merge."""
    model = tokenizer.section("model")
    vocabulary, ranks = _bpe_tokens(model), dict[str, int]()
    for rank, merge in enumerate(vocabulary.merges):
        ranks.setdefault(merge.replace(" ", ""), rank)
    vocabulary.merges = []
    for number, text in vocabulary.texts.items():
        vocabulary.scores[number] = -ranks[text] if text in ranks else _NEVER_MERGED
        if text in _BYTE_TOKENS or text == model.get("unk_token"):
            vocabulary.types[number] = TokenType.BYTE if text in _BYTE_TOKENS else TokenType.UNKNOWN
    for stage in ("normalizer", "pre_tokenizer"):
        for step in pre_tokenizers.steps(tokenizer, stage):
            if step.get("type") == "Metaspace":
                never = step.get("prepend_scheme") == "never"
                vocabulary.adds_space |= step.flag("add_prefix_space", True) and not never
            elif step.get("prepend") == "\u2581":
                vocabulary.adds_space = True
            elif (step.get("pattern"), step.get("content")) != ({"String": " "}, "\u2581"):
                raise tokenizer.error(
                    f"llama.cpp has nothing like the step {shown(step.values)} for SentencePiece"
                )
    return vocabulary


def _add_tokens(
    vocabulary: Vocabulary, folder: Folder, tokenizer: Settings, options: Settings
) -> None:
    """Three generations of files list them; the newest has the last word."""
    if not tokenizer.values and (oldest := folder.settings("added_tokens.json")).values:
        for number, text in tokens_by_number(oldest).items():
            vocabulary.add(number, text, special=False)
    listed = options.section("added_tokens_decoder")
    for key in listed.values:
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise options.wrong("added_tokens_decoder", "keyed by token numbers")
        token = listed.section(key)
        vocabulary.add(int(key), token.typed("content", str), token.flag("special"))
    for token in tokenizer.sections("added_tokens"):
        vocabulary.add(
            token.count("id", least=0), token.typed("content", str), token.flag("special")
        )

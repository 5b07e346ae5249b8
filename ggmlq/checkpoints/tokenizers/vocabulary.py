"""What every kind of tokenizer is read into, and the parts of tokenizer.json that all share."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from itertools import islice
from typing import NamedTuple

from ...errors import BadValueError, printable
from ...files.folder import Folder
from ...model.metadata import ARRAY_HEAD, Kind, Value
from ...settings import Settings

MAX_TOKENS = 1 << 22
SPACE_MARK = "\u2581"
APPLY_IT_YOURSELF = "Remove it from that file, and apply it to each text before llama.cpp gets it"
# llama.cpp's converter takes these for control tokens, whether or not they are marked as special.
_CONTROL_NAMES = ("<pad>", "<mask>", "<2mass>", "[@BOS@]")
_CONTROL_BRACKETS = (("<|", "|>"), ("<\uff5c", "\uff5c>"), ("<unused", ">"))
# Control tokens are not printed, and llama.cpp must see these to parse Gemma 4's replies.
_PRINTED_FOR_GEMMA_4 = (
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
    "<tool_response|>", '<|"|>',
)  # fmt: skip


class Framing(NamedTuple):
    """The tokens that a tokenizer puts around every text."""

    first: str | None = None
    last: str | None = None
    doubles_last: bool = False  # between the two texts of a pair, as RoBERTa does


class TokenizerQuirks(NamedTuple):
    """What a family knows about its tokenizer that the tokenizer's files do not say."""

    # Without tokenizer.json the tokenizer's class splits the text, and only a model's own class is
    # trusted: its name, and llama.cpp's name for how it splits.
    own_class: tuple[str, str] | None = None
    # What that class puts around a text.
    framing: Framing | None = None
    # From a recognised pre-tokenizer to the name that llama.cpp gives it in this family.
    renames: Mapping[str, str] = {}
    # From a role such as "bos" or "eot" to a token's text, for roles that no file fills.
    special_tokens: Mapping[str, str] = {}
    # Gemma 4: llama.cpp merges these SentencePiece tokens by a list, and not by their scores.
    keeps_merges: bool = False
    # UMT5: its Unigram has byte tokens, which the image runtimes use and llama.cpp does not.
    keeps_byte_tokens: bool = False
    # mmBERT: llama.cpp can follow SentencePiece tokens that never merge across a space.
    splits_at_spaces: bool = False


class Algorithm(StrEnum):
    """The kinds of tokenizer, by their names in tokenizer.ggml.model."""

    BYTE_LEVEL = "gpt2"
    SENTENCEPIECE = "llama"
    SENTENCEPIECE_MERGES = "gemma4"
    WORDPIECE = "bert"
    UNIGRAM = "t5"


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
    algorithm: Algorithm
    texts: list[str | None] = field(default_factory=list)  # by number, with None in the gaps
    types: dict[int, int] = field(default_factory=dict)  # where they are not NORMAL
    scores: list[float] | None = None  # may stop short of `texts`
    pre_tokenizer: str = "default"
    merges: Value | None = None
    adds_space: bool | None = None  # None where the algorithm has no such choice
    keys: dict[str, Value] = field(default_factory=dict)  # any others under tokenizer.ggml.
    # The two that follow count only where the other files are silent.
    special_tokens: dict[str, str] = field(default_factory=dict)
    framing: Framing | None = None

    def put(self, numbered: Iterable[tuple[int, str]]) -> None:
        texts = self.texts
        for number, text in numbered:
            if number == len(texts):
                texts.append(text)
                continue
            if number >= MAX_TOKENS:
                raise BadValueError(
                    f"{printable(self.origin)} has a token numbered {number}, and the limit is "
                    f"{MAX_TOKENS}. Use the model's own tokenizer."
                )
            texts += [None] * (number + 1 - len(texts))
            texts[number] = text

    def respell(self, tokens: list[str]) -> None:
        """Change the finished list to what llama.cpp looks for, where that is not the text."""

    def set_flag(self, name: str, flag: bool) -> None:
        self.keys[name] = Value.of(Kind.BOOL, flag)


def string_array(texts: Iterable[str]) -> Value:
    """Pack texts as a GGUF array, a few at a time, which takes a fraction of the memory."""
    remaining, parts, count = iter(texts), [], 0
    while batch := list(islice(remaining, 4096)):
        parts.append(Value.array(Kind.STRING, batch).raw[ARRAY_HEAD.size :])
        count += len(batch)
    return Value(Kind.ARRAY, b"".join([ARRAY_HEAD.pack(Kind.STRING, count), *parts]))


def tokens_by_number(vocab: Settings) -> dict[int, str]:
    numbers = vocab.values.values()
    valid = set(map(type, numbers)) == {int} and min(numbers) >= 0
    texts = dict(zip(numbers, vocab.values, strict=True)) if valid else {}
    if not valid or len(texts) != len(numbers):
        raise vocab.error("the vocabulary must give each token a number of its own")
    return texts


def token_text(token: object) -> str | None:
    """Return the text of a token, which a file gives alone or inside an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def steps(tokenizer: Settings, stage: str) -> list[Settings]:
    """Return the parts of the normalizer, the pre-tokenizer or the post-processor, in order."""
    step = tokenizer.section(stage)
    if step.get("type") != "Sequence":
        return [step] if step.values else []
    lists = ("normalizers", "pretokenizers", "processors")
    return [part for key in lists for part in step.sections(key)]


def bpe_tokens(model: Settings, algorithm: Algorithm) -> Vocabulary:
    if model.get("type", "BPE") != "BPE":
        raise model.wrong("type", "BPE, Unigram or WordPiece")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise model.wrong(key, "empty for llama.cpp")
    vocabulary = Vocabulary(model.origin, algorithm)
    vocabulary.put(tokens_by_number(model.section("vocab")).items())
    return vocabulary


def read_merges(model: Settings) -> Iterator[str]:
    """Yield each merge as its two tokens with a space between them."""
    merges = model.typed("merges", list)
    try:  # newer files store pairs
        yield from (merge if type(merge) is str else " ".join(merge) for merge in merges)
    except TypeError:
        raise model.wrong("merges", "a list of pairs of tokens") from None


def add_tokens(
    vocabulary: Vocabulary, folder: Folder, tokenizer: Settings, options: Settings
) -> None:
    """Put in the tokens that were added to the trained vocabulary, and give them their types."""
    types = vocabulary.types
    for number, text, special in _added_tokens(folder, tokenizer, options):
        was_control = types.get(number) == TokenType.CONTROL and vocabulary.texts[number] == text
        vocabulary.put([(number, text)])
        if types.get(number) in (TokenType.UNKNOWN, TokenType.BYTE):
            continue
        is_control = special or was_control or _looks_like_control(text)
        if vocabulary.algorithm is Algorithm.SENTENCEPIECE_MERGES and text in _PRINTED_FOR_GEMMA_4:
            is_control = False
        types[number] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def _added_tokens(
    folder: Folder, tokenizer: Settings, options: Settings
) -> Iterator[tuple[int, str, bool]]:
    """Yield each added token's number and text, and whether it is special.

    Three generations of files list them. The newest comes last, and so has the last word.
    """
    if not tokenizer.values and (oldest := folder.settings("added_tokens.json")).values:
        for number, text in tokens_by_number(oldest).items():
            yield number, text, False
    listed = options.section("added_tokens_decoder")
    for key in listed.values:
        if not (key.isascii() and key.isdigit() and len(key) < 10):
            raise options.wrong("added_tokens_decoder", "keyed by token numbers")
        token = listed.section(key)
        yield int(key), token.typed("content", str), token.flag("special")
    for token in tokenizer.sections("added_tokens"):
        yield token.count("id", least=0), token.typed("content", str), token.flag("special")


def _looks_like_control(text: str) -> bool:
    bracketed = (
        text.startswith(left) and text.endswith(right) for left, right in _CONTROL_BRACKETS
    )
    return text in _CONTROL_NAMES or any(bracketed)

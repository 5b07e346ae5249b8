"""The parts of tokenizer.json that every algorithm shares: steps, merges and added tokens."""

from collections.abc import Iterator

from ...files.folder import Folder
from ...settings import Settings
from .vocabulary import Algorithm, TokenType, Vocabulary, tokens_by_number

APPLY_IT_YOURSELF = "Remove it from that file, and apply it to each text before llama.cpp gets it"


# llama.cpp's converter takes these for control tokens, whether or not they are marked as special.
_CONTROL_NAMES = ("<pad>", "<mask>", "<2mass>", "[@BOS@]")
_CONTROL_BRACKETS = (("<|", "|>"), ("<\uff5c", "\uff5c>"), ("<unused", ">"))
# Control tokens are not printed, and llama.cpp must see these to parse Gemma 4's replies.
_PRINTED_FOR_GEMMA_4 = (
    "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>",
    "<tool_response|>", '<|"|>',
)  # fmt: skip


def steps(tokenizer: Settings, stage: str) -> list[Settings]:
    """Return the parts of the normalizer, the pre-tokenizer or the post-processor, in order."""
    step = tokenizer.section(stage)
    if step.get("type") != "Sequence":
        return [step] if step.values else []
    lists = ("normalizers", "pretokenizers", "processors")
    return [part for key in lists for part in step.sections(key)]


def read_tokens(model: Settings, vocabulary: Vocabulary) -> None:
    """Read `model.vocab`, where that is an object that gives each token its number."""
    vocabulary.put(tokens_by_number(model.section("vocab")).items())


def bpe_tokens(model: Settings, algorithm: Algorithm) -> Vocabulary:
    if model.get("type", "BPE") != "BPE":
        raise model.wrong("type", "BPE, Unigram or WordPiece")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise model.wrong(key, "empty for llama.cpp")
    vocabulary = Vocabulary(model.origin, algorithm)
    read_tokens(model, vocabulary)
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

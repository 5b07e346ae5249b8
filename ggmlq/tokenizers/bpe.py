"""Byte-level BPE, from tokenizer.json or from vocab.json and merges.txt."""

from ..containers.folder import Folder
from ..parsing.settings import Settings
from .pre_tokenizers import override_hint, recognise
from .quirks import TokenizerQuirks
from .tokenizer_json import bpe_tokens, read_merges, steps
from .vocabulary import Algorithm, Vocabulary, string_array, tokens_by_number


def byte_letters() -> dict[int, str]:
    """The letter that stands for each byte: itself if that is visible, else one from U+0100 on."""
    hidden = [*range(33), *range(127, 161), 173]
    letters = {byte: chr(byte) for byte in range(256)}
    return letters | {byte: chr(256 + index) for index, byte in enumerate(hidden)}


def is_byte_level(tokenizer: Settings) -> bool:
    return any(step.get("type") == "ByteLevel" for step in steps(tokenizer, "pre_tokenizer"))


def from_json(tokenizer: Settings, override: str | None) -> Vocabulary:
    model = tokenizer.section("model")
    vocabulary = bpe_tokens(model, Algorithm.BYTE_LEVEL)
    vocabulary.pre_tokenizer = override or recognise(tokenizer)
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

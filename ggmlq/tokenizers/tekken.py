"""Mistral's tekken.json: byte-level BPE that ranks its tokens and lists no merges."""

from base64 import b64decode
from collections.abc import Iterator

from ..containers.folder import Folder
from ..parsing.settings import Settings, shown
from .bpe import byte_letters
from .pre_tokenizers import SPLIT_PATTERNS, override_hint
from .quirks import Framing
from .vocabulary import MAX_TOKENS, Algorithm, TokenType, Vocabulary, string_array

# Files up to version 7 do not list their special tokens, which are these.
_EARLY_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
).split()
_MAX_TOKEN_BYTES = 1024  # finding a token's merges takes time with the square of its length


def read_tekken(folder: Folder, override: str | None) -> Vocabulary:
    """The special tokens come first, and then as many ranked ones as the size allows."""
    tekken = folder.settings("tekken.json")
    config = tekken.section("config")
    special = _special_tokens(tekken, config)
    size = config.count("default_vocab_size", least=len(special), most=MAX_TOKENS)
    ranked = _ranked_tokens(tekken, size - len(special))
    return Vocabulary(
        tekken.origin,
        Algorithm.BYTE_LEVEL,
        texts=[*special, *ranked],
        types=dict.fromkeys(range(len(special)), TokenType.CONTROL),
        pre_tokenizer=override or _pre_tokenizer(config),
        merges=string_array(_merges(ranked)),
        special_tokens={"bos": "<s>", "eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
        framing=Framing(first="<s>"),
    )


def _pre_tokenizer(config: Settings) -> str:
    pattern = config.typed("pattern", str)
    for name, known in SPLIT_PATTERNS.items():
        if pattern == known:
            return name
    raise config.error(f"the pattern {shown(pattern)} is unknown; {override_hint()}")


def _special_tokens(tekken: Settings, config: Settings) -> list[str]:
    count = config.count("default_num_special_tokens", least=0, most=MAX_TOKENS)
    listed = {
        token.count("rank", least=0, most=count - 1): token.typed("token_str", str)
        for token in tekken.sections("special_tokens")
    }
    listed = listed or dict(enumerate(_EARLY_SPECIAL_TOKENS))
    return [listed.get(number, f"<SPECIAL_{number}>") for number in range(count)]


def _ranked_tokens(tekken: Settings, count: int) -> list[str]:
    letters = byte_letters()
    tokens: list[str] = []
    for entry in tekken.typed("vocab", list)[:count]:
        try:
            data = b64decode(entry["token_bytes"], validate=True)
            valid = entry["rank"] == len(tokens) and len(data) <= _MAX_TOKEN_BYTES
        except (TypeError, KeyError, ValueError):
            valid = False
        if not valid:
            raise tekken.error(
                f"vocab[{len(tokens)}] must have that rank, and token_bytes of at most "
                f"{_MAX_TOKEN_BYTES} bytes in base64, not {shown(entry)}"
            )
        tokens.append(data.decode("latin-1").translate(letters))
    return tokens


def _merges(tokens: list[str]) -> Iterator[str]:
    """Any two tokens merge if together they are a third, and its rank says how early."""
    ranks = {text: rank for rank, text in enumerate(tokens)}
    for text in tokens:
        cuts = [cut for cut in range(1, len(text)) if text[:cut] in ranks and text[cut:] in ranks]
        for _, cut in sorted((ranks[text[:cut]], cut) for cut in cuts):
            yield f"{text[:cut]} {text[cut:]}"

"""What a family knows about its tokenizer that the tokenizer's files do not say."""

from collections.abc import Mapping
from typing import NamedTuple


class Framing(NamedTuple):
    """The tokens that a tokenizer puts around every text."""

    first: str | None = None
    last: str | None = None
    doubles_last: bool = False  # between the two texts of a pair, as RoBERTa does


class TokenizerQuirks(NamedTuple):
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

"""The parts of tokenizer.json that every algorithm shares."""

from collections.abc import Iterator

from ..parsing.settings import Settings
from .vocabulary import Algorithm, Vocabulary, tokens_by_number

APPLY_IT_YOURSELF = "Remove it from that file, and apply it to each text before llama.cpp gets it"


def steps(tokenizer: Settings, stage: str) -> list[Settings]:
    """The parts of the normalizer, the pre-tokenizer or the post-processor, in their order."""
    step = tokenizer.section(stage)
    if step.get("type") != "Sequence":
        return [step] if step.values else []
    lists = ("normalizers", "pretokenizers", "processors")
    return [part for key in lists for part in step.sections(key)]


def read_tokens(model: Settings, vocabulary: Vocabulary) -> None:
    """From `model.vocab`, where that is an object that gives each token its number."""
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
    """Each merge is its two tokens with a space between them."""
    merges = model.typed("merges", list)
    try:  # newer files store pairs
        yield from (merge if type(merge) is str else " ".join(merge) for merge in merges)
    except TypeError:
        raise model.wrong("merges", "a list of pairs of tokens") from None

"""The parts of tokenizer.json that every algorithm shares."""

from collections.abc import Iterator

from ..parsing.settings import Settings
from .large_json import batches
from .vocabulary import Algorithm, Vocabulary, shared_numbers_error, tokens_by_number


def steps(tokenizer: Settings, stage: str) -> list[Settings]:
    """The parts of the normalizer, the pre-tokenizer or the post-processor, in their order."""
    step = tokenizer.section(stage)
    if step.get("type") != "Sequence":
        return [step] if step.values else []
    lists = ("normalizers", "pretokenizers", "processors")
    return [part for key in lists for part in step.sections(key)]


def read_tokens(model: Settings, vocabulary: Vocabulary) -> None:
    """From `model.vocab`, where that is an object that gives each token its number."""
    count = 0
    for batch in batches(model, "vocab", dict):
        vocabulary.put(tokens_by_number(Settings(batch, model.origin)).items())
        count += len(batch)
    if count != len(vocabulary.texts) - vocabulary.texts.count(None):
        raise shared_numbers_error(model)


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
    for batch in batches(model, "merges", list):
        try:  # newer files store pairs
            yield from [merge if type(merge) is str else " ".join(merge) for merge in batch]
        except TypeError:
            raise model.wrong("merges", "a list of pairs of tokens") from None

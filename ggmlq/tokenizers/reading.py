"""Choosing which of a folder's tokenizer files to read, and as what."""

from ..containers.folder import Folder
from ..errors import BadValueError, MissingPathError, option, printable
from ..parsing.settings import Settings
from . import bpe, sentencepiece, unigram, wordpiece
from .quirks import TokenizerQuirks
from .sentencepiece_file import read_sentencepiece
from .tekken import read_tekken
from .vocabulary import Algorithm, Vocabulary

_MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
TOKENIZER_FILES = ("tokenizer.json", *_MODEL_FILES, "tekken.json", "vocab.json", "vocab.txt")


def read_vocabulary(
    folder: Folder,
    tokenizer: Settings,
    options: Settings,
    quirks: TokenizerQuirks,
    override: str | None,
) -> Vocabulary:
    """`tokenizer` is tokenizer.json, and `options` is tokenizer_config.json; both may be empty."""
    if tokenizer.values:
        vocabulary = _with_tokenizer_json(folder, tokenizer, options, quirks, override)
    else:
        vocabulary = _from_older_files(folder, options, quirks, override)
    if not override:
        name = vocabulary.pre_tokenizer
        vocabulary.pre_tokenizer = quirks.renames.get(name, name)
    elif vocabulary.algorithm is not Algorithm.BYTE_LEVEL:
        kind = "WordPiece" if vocabulary.algorithm is Algorithm.WORDPIECE else "SentencePiece"
        raise BadValueError(
            f"{option('pre_tokenizer')} applies to byte-level BPE, and "
            f"{printable(vocabulary.origin)} is a {kind} vocabulary."
        )
    return vocabulary


def _with_tokenizer_json(
    folder: Folder,
    tokenizer: Settings,
    options: Settings,
    quirks: TokenizerQuirks,
    override: str | None,
) -> Vocabulary:
    if bpe.is_byte_level(tokenizer):
        return bpe.from_json(tokenizer, override)
    model = tokenizer.section("model")  # whose type early files do not give
    if model.get("type") == "Unigram" or isinstance(model.get("vocab"), list):
        return unigram.from_json(tokenizer)
    if model.get("type") == "WordPiece" or model.get("max_input_chars_per_word"):
        return wordpiece.from_json(tokenizer, options)
    # SentencePiece's own model has the scores, which tokenizer.json only implies.
    if not quirks.keeps_merges and folder.find("tokenizer.model"):
        return _from_model_file(folder, "tokenizer.model", options, tokenizer)
    if model.flag("byte_fallback"):
        return sentencepiece.from_json(tokenizer, quirks.keeps_merges)
    return bpe.from_json(tokenizer, override)


def _from_older_files(
    folder: Folder, options: Settings, quirks: TokenizerQuirks, override: str | None
) -> Vocabulary:
    for name in _MODEL_FILES:
        if folder.find(name):
            return _from_model_file(folder, name, options)
    if folder.find("tekken.json"):
        return read_tekken(folder, override)
    if folder.find("vocab.json"):
        return bpe.from_vocab_and_merges(folder, options, quirks, override)
    if folder.find("vocab.txt"):
        return wordpiece.from_vocab_txt(folder, options)
    raise MissingPathError(
        f"{printable(folder.path)} has no {', '.join(TOKENIZER_FILES[:-1])} or "
        f"{TOKENIZER_FILES[-1]}; copy the model's tokenizer files there."
    )


def _from_model_file(
    folder: Folder, name: str, options: Settings, tokenizer: Settings | None = None
) -> Vocabulary:
    model = read_sentencepiece(folder.open(name))
    if not model.is_unigram:
        return sentencepiece.from_model(model, tokenizer)
    if name == "spiece.model":
        return unigram.from_t5_model(model, options)
    if name == "sentencepiece.bpe.model":
        return unigram.from_xlm_roberta_model(model, options)
    return unigram.from_model(model)

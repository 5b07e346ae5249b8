"""A checkpoint's tokenizer files and chat templates, as GGUF's tokenizer.* keys.

Throughout this package, `options` is tokenizer_config.json, and `tokenizer` is tokenizer.json.
Either is empty if the file is absent.
"""

import os
import re
from collections import Counter

from ...errors import BadValueError, MissingPathError, option, printable, quoted
from ...files.folder import Folder
from ...model.metadata import Kind, Value
from ...model.naming import NAME, PHI3
from ...remarks import warn
from ...settings import Settings
from . import bpe, sentencepiece, unigram, wordpiece
from .special_tokens import (
    SpecialTokenFinder,
    give_stops_roles,
    listed_stops,
    refuse_assumed_numbers,
    stop_strings,
    suppressed_tokens,
)
from .tekken import mistral_template, read_tekken
from .vocabulary import (
    MAX_TOKENS,
    Algorithm,
    TokenizerQuirks,
    TokenType,
    Vocabulary,
    add_tokens,
    steps,
    string_array,
)

_NAMED_FOLDER = "additional_chat_templates"
_MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
TOKENIZER_FILES = ("tokenizer.json", *_MODEL_FILES, "tekken.json", "vocab.json", "vocab.txt")
_ADDED_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED)
_PHI_3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")


class Tokenizer:
    """A tokenizer is read and checked before the weights, which only decide its size."""

    def __init__(
        self,
        folder: Folder,
        config: Settings,
        generation: Settings,
        quirks: TokenizerQuirks,
        pre_tokenizer: str | None,
    ) -> None:
        """`config` is config.json, and `generation` is generation_config.json."""
        tokenizer = folder.settings("tokenizer.json")
        options = folder.settings("tokenizer_config.json")
        vocabulary = _read_vocabulary(folder, tokenizer, options, quirks, pre_tokenizer)
        add_tokens(vocabulary, folder, tokenizer, options)
        if vocabulary.algorithm is Algorithm.SENTENCEPIECE:
            vocabulary.adds_space = options.flag("add_prefix_space", bool(vocabulary.adds_space))
        _set_text_flags(vocabulary, tokenizer, options)
        self._vocabulary = vocabulary
        numbers = _numbers_by_text(vocabulary)
        self._like_fillers = {text for text in numbers if text and text.startswith("[PAD")}

        finder = SpecialTokenFinder(folder, vocabulary, numbers, tokenizer, options)
        self._special = finder.find(config, quirks)
        self._special.stops += listed_stops(vocabulary, config, generation)
        self._special.stops += stop_strings(vocabulary, numbers, generation)
        self._generation = generation
        self._templates = _read_chat_templates(folder, options)
        if not any(self._templates.values()) and vocabulary.origin.endswith("tekken.json"):
            tekken = folder.settings("tekken.json").section("config")
            self._templates = {"default": mistral_template(tekken)}
        self._is_phi_3s = _is_phi_3s(numbers, tokenizer, options)

    def metadata(self, rows: int | None) -> dict[str, Value]:
        """Return the keys for an embedding of `rows` rows; llama.cpp needs that many tokens."""
        vocabulary = self._vocabulary
        count = len(vocabulary.texts) if rows is None else rows
        self._drop_tokens_from(count)
        give_stops_roles(self._special, vocabulary)
        refuse_assumed_numbers(self._special, vocabulary, count)
        keys = self._token_keys(count) | self._special.keys()
        if vocabulary.adds_space is not None:
            keys["add_space_prefix"] = Value.of(Kind.BOOL, vocabulary.adds_space)
        if suppressed := suppressed_tokens(self._generation, count):
            keys["suppress_tokens"] = Value.array(Kind.I32, suppressed)
        keys |= vocabulary.keys
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        if self._is_phi_3s:
            metadata[NAME] = Value.of(Kind.STRING, PHI3)
        return metadata | _template_keys(self._templates)

    def _drop_tokens_from(self, count: int) -> None:
        """Drop the tokens that were added without resizing the embedding, and so are unused."""
        vocabulary = self._vocabulary
        texts, types = vocabulary.texts, vocabulary.types
        surplus = [number for number in range(count, len(texts)) if texts[number] is not None]
        if not 0 < count <= MAX_TOKENS or any(types.get(n) not in _ADDED_TYPES for n in surplus):
            raise BadValueError(
                f"{printable(vocabulary.origin)} has tokens up to number {len(texts) - 1}, and the "
                f"embedding has {count} rows (the limit is {MAX_TOKENS}). Use the model's own "
                "tokenizer."
            )
        if not surplus:
            return
        if needed := sorted(self._special.needed().intersection(surplus)):
            raise BadValueError(
                f"{printable(vocabulary.origin)}: {quoted(texts[needed[0]])} begins or ends a "
                f"text, but its number is {needed[0]} and the embedding has {count} rows. Use the "
                "model's own tokenizer, or save the model after resize_token_embeddings()."
            )
        names = ", ".join(f"{quoted(texts[number])} ({number})" for number in surplus[:8])
        more = f" and {len(surplus) - 8} more" if len(surplus) > 8 else ""
        warn(
            f"The embedding has {count} rows, so these added tokens are left out, with any role "
            f"that they have: {names}{more}."
        )
        del texts[count:]
        for number in surplus:
            del types[number]
        self._special.numbers = {role: n for role, n in self._special.numbers.items() if n < count}

    def _token_keys(self, count: int) -> dict[str, Value]:
        vocabulary = self._vocabulary
        texts = vocabulary.texts + [None] * (count - len(vocabulary.texts))
        tokens = [self._filler(n) if text is None else text for n, text in enumerate(texts)]
        vocabulary.respell(tokens)
        types = [int(TokenType.NORMAL)] * count
        for number, kind in vocabulary.types.items():
            types[number] = kind
        keys = {
            "model": Value.of(Kind.STRING, vocabulary.algorithm.value),
            "pre": Value.of(Kind.STRING, vocabulary.pre_tokenizer),
            "tokens": string_array(tokens),
            "token_type": Value.array(Kind.I32, types),
        }
        if vocabulary.algorithm is Algorithm.SENTENCEPIECE_MERGES:
            del keys["pre"]  # the model's name implies it
        if vocabulary.scores is not None:
            scores = vocabulary.scores[:count] + [0.0] * (count - len(vocabulary.scores))
            keys["scores"] = Value.array(Kind.F32, scores)
        if vocabulary.merges is not None:
            keys["merges"] = vocabulary.merges
        return keys

    def _filler(self, number: int) -> str:
        self._vocabulary.types[number] = TokenType.UNUSED
        text = f"[PAD{number}]"
        while text in self._like_fillers:
            text += "_"
        return text


def _set_text_flags(vocabulary: Vocabulary, tokenizer: Settings, options: Settings) -> None:
    if any(step.get("type") == "NFC" for step in steps(tokenizer, "normalizer")):
        vocabulary.set_flag("normalizer.nfc", True)
    # Unless told, llama.cpp takes the space out of " ." in what some BPE models write.
    cleans = options.get("clean_up_tokenization_spaces")
    if isinstance(cleans, bool) or vocabulary.algorithm is Algorithm.BYTE_LEVEL:
        vocabulary.set_flag("clean_spaces", cleans is True)


def _is_phi_3s(numbers: dict[str | None, int], tokenizer: Settings, options: Settings) -> bool:
    """Say whether the token that ends a turn swallows the white space after it, as Phi-3's does.

    llama.cpp does that only for a model whose general.name says Phi-3, whatever its architecture.
    """
    if not all(text in numbers for text in _PHI_3_TOKENS):
        return False
    listed = options.section("added_tokens_decoder")
    tokens = tokenizer.sections("added_tokens") + [listed.section(key) for key in listed.values]
    return any(token.get("content") == "<|end|>" and token.flag("rstrip") for token in tokens)


def _numbers_by_text(vocabulary: Vocabulary) -> dict[str | None, int]:
    texts = vocabulary.texts
    numbers = dict(zip(texts, range(len(texts)), strict=True))
    numbers.pop(None, None)
    # llama.cpp reads a token only up to its first NUL.
    cut_short = [text.partition("\0")[0] for text in texts if text and "\0" in text[1:]]
    clashes = [text for text in cut_short if text in numbers]
    if len(numbers) < len(texts) - texts.count(None):
        clashes = [text for text, n in Counter(texts).items() if n > 1 and text is not None]
    if clashes:
        raise BadValueError(
            f"{printable(vocabulary.origin)}: the token {quoted(clashes[0])} has two numbers, "
            "which llama.cpp refuses. Do the tokenizer's files belong together?"
        )
    return numbers


def _read_vocabulary(
    folder: Folder,
    tokenizer: Settings,
    options: Settings,
    quirks: TokenizerQuirks,
    override: str | None,
) -> Vocabulary:
    """Choose which of the folder's tokenizer files to read, and as which algorithm."""
    if tokenizer.values:
        vocabulary = _with_tokenizer_json(folder, tokenizer, options, quirks, override)
    else:
        vocabulary = _from_older_files(folder, options, quirks, override)
    if vocabulary.algorithm is Algorithm.UNIGRAM:
        unigram.settle_byte_tokens(vocabulary, tokenizer, keep=quirks.keeps_byte_tokens)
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
    if quirks.splits_at_spaces and sentencepiece.splits_at_spaces(tokenizer):
        return sentencepiece.from_json_by_words(tokenizer)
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
    model = sentencepiece.read_sentencepiece(folder.open(name))
    if not model.is_unigram:
        return sentencepiece.from_model(model, tokenizer)
    if name == "spiece.model":
        return unigram.from_t5_model(model, options)
    if name == "sentencepiece.bpe.model":
        return unigram.from_xlm_roberta_model(model, options)
    return unigram.from_model(model)


def _read_chat_templates(folder: Folder, options: Settings) -> dict[str, str]:
    """Return the templates by name. A file of its own overrules tokenizer_config.json."""
    if options.get("chat_template") is None and folder.find("chat_template.json"):
        options = folder.settings("chat_template.json")
    if isinstance(options.get("chat_template"), list):
        rows = options.sections("chat_template")
        templates = {row.typed("name", str): row.typed("template", str) for row in rows}
    elif isinstance(options.get("chat_template"), dict):
        named = options.section("chat_template")
        templates = {name: named.typed(name, str) for name in named.values}
    else:
        templates = {"default": options.typed("chat_template", str, "")}
    if folder.find("chat_template.jinja"):
        templates["default"] = folder.text("chat_template.jinja")
    for name in _named_files(folder):
        templates[name.removesuffix(".jinja")] = folder.text(f"{_NAMED_FOLDER}/{name}")
    return templates


def _named_files(folder: Folder) -> list[str]:
    """List the named templates. A local folder shows their subfolder, and the Hub its files."""
    prefix, listing = f"{_NAMED_FOLDER}/", folder.names()
    names = [name.removeprefix(prefix) for name in listing if name.startswith(prefix)]
    if _NAMED_FOLDER in listing and os.path.isdir(path := str(folder.find(_NAMED_FOLDER))):
        names = sorted(os.listdir(path))
    return [name for name in names if name.endswith(".jinja") and not name.startswith(".")]


def _template_keys(templates: dict[str, str]) -> dict[str, Value]:
    keys, names = {}, []
    if default := templates.get("default"):
        keys["tokenizer.chat_template"] = Value.of(Kind.STRING, default)
    for given, text in templates.items():
        if given != "default":
            name = re.sub(r"[^A-Za-z0-9]", "_", given)
            while name in names:
                name += "_"
            names.append(name)
            keys[f"tokenizer.chat_template.{name}"] = Value.of(Kind.STRING, text)
    if names:
        keys["tokenizer.chat_templates"] = Value.array(Kind.STRING, names)
    return keys

"""A checkpoint's tokenizer as GGUF's tokenizer.* keys."""

from collections import Counter

from ..containers.folder import Folder
from ..errors import BadValueError, printable, quoted
from ..model.metadata import Kind, Value
from ..parsing.settings import Settings
from ..remarks import warn
from .added_tokens import add_tokens, strips_spaces_as_phi_3
from .chat_templates import read_chat_templates, template_keys
from .mistral_template import mistral_template
from .quirks import TokenizerQuirks
from .reading import read_vocabulary
from .special_tokens import SpecialTokenFinder, refuse_assumed_numbers
from .stop_tokens import give_stops_roles, listed_stops, stop_strings, suppressed_tokens
from .tokenizer_json import steps
from .vocabulary import MAX_TOKENS, Algorithm, TokenType, Vocabulary, string_array

_ADDED_TYPES = (TokenType.CONTROL, TokenType.USER_DEFINED)
_PHI_3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")


class Tokenizer:
    """Read and checked before the weights, which only decide how many tokens there are."""

    def __init__(
        self,
        folder: Folder,
        config: Settings,
        generation: Settings,
        quirks: TokenizerQuirks,
        pre_tokenizer: str | None,
    ) -> None:
        """`config` is config.json, and `generation` is generation_config.json."""
        spec = folder.settings("tokenizer.json")
        options = folder.settings("tokenizer_config.json")
        vocabulary = read_vocabulary(folder, spec, options, quirks, pre_tokenizer)
        add_tokens(vocabulary, folder, spec, options)
        if vocabulary.algorithm is Algorithm.SENTENCEPIECE:
            vocabulary.adds_space = options.flag("add_prefix_space", bool(vocabulary.adds_space))
        _set_text_flags(vocabulary, spec, options)
        self._vocabulary = vocabulary
        numbers = _numbers_by_text(vocabulary)
        self._like_fillers = {text for text in numbers if text and text.startswith("[PAD")}

        finder = SpecialTokenFinder(folder, vocabulary, numbers, spec, options)
        self._special = finder.find(config, quirks)
        self._special.stops += listed_stops(vocabulary, config, generation)
        self._special.stops += stop_strings(vocabulary, numbers, generation)
        self._generation = generation
        self._templates = read_chat_templates(folder, options)
        if not any(self._templates.values()) and vocabulary.origin.endswith("tekken.json"):
            tekken = folder.settings("tekken.json").section("config")
            self._templates = {"default": mistral_template(tekken)}
        is_phi_3 = all(text in numbers for text in _PHI_3_TOKENS)
        self._strips_spaces = is_phi_3 and strips_spaces_as_phi_3(spec, options)

    def metadata(self, rows: int | None) -> dict[str, Value]:
        """`rows` is the embedding's; llama.cpp needs exactly that many tokens."""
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
        if self._strips_spaces:  # which llama.cpp does only for a model that is so named
            metadata["general.name"] = Value.of(Kind.STRING, "Phi-3")
        return metadata | template_keys(self._templates)

    def _drop_tokens_from(self, count: int) -> None:
        """A token is often added without resizing the embedding, and then it is never used."""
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
        self._special.drop_from(count)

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


def _set_text_flags(vocabulary: Vocabulary, spec: Settings, options: Settings) -> None:
    if any(step.get("type") == "NFC" for step in steps(spec, "normalizer")):
        vocabulary.set_flag("normalizer.nfc", True)
    # Unless told, llama.cpp takes the space out of " ." in what some BPE models write.
    cleans = options.get("clean_up_tokenization_spaces")
    if isinstance(cleans, bool) or vocabulary.algorithm is Algorithm.BYTE_LEVEL:
        vocabulary.set_flag("clean_spaces", cleans is True)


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

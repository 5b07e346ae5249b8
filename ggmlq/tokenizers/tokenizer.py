"""A checkpoint's tokenizer as GGUF's tokenizer.* keys."""

import re
from collections import Counter
from typing import Any

from ..containers.folder import Folder
from ..errors import BadValueError, printable, quoted
from ..model.metadata import Kind, Value
from ..parsing.settings import Settings
from .pre_tokenizers import steps
from .vocabulary import TokenType, Vocabulary, read_vocabulary

# transformers' name for each role, and GGUF's
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_MAX_TOKENS = 1 << 22


class Tokenizer:
    """Read and checked before the weights, which only decide how far it is padded."""

    def __init__(
        self,
        folder: Folder,
        config: Settings,
        own: tuple[str, str] | None,
        pre_tokenizer: str | None,
    ) -> None:
        spec, options = folder.settings("tokenizer.json"), folder.settings("tokenizer_config.json")
        older = folder.settings("special_tokens_map.json")
        vocabulary = read_vocabulary(folder, spec, options, own, pre_tokenizer)
        self._vocabulary, self._numbers = vocabulary, _numbers_by_text(vocabulary)
        self._special = self._special_tokens(options, older, config)
        is_sentencepiece = vocabulary.pre_tokenizer is None
        self._flags = {
            "add_bos_token": options.flag("add_bos_token", is_sentencepiece),
            "add_eos_token": options.flag("add_eos_token"),
        }
        if is_sentencepiece:
            self._flags["add_space_prefix"] = options.flag(
                "add_prefix_space", vocabulary.adds_space
            )
        for step in steps(spec, "post_processor"):
            self._follow_post_processor(step)
        self._templates = _chat_templates(folder, options)

    def _special_tokens(
        self, options: Settings, older: Settings, config: Settings
    ) -> dict[str, int]:
        def number_of(token: Any) -> int | None:
            text = token.get("content") if isinstance(token, dict) else token
            return self._numbers.get(text) if isinstance(text, str) else None

        vocabulary, special, named = self._vocabulary, {}, []
        for role, name in _ROLES.items():
            number = number_of(options.get(f"{role}_token", older.get(f"{role}_token")))
            named.append(number)
            fallback = config.get(f"{role}_token_id")
            fallback = fallback[0] if isinstance(fallback, list) and fallback else fallback
            if number is None and type(fallback) is int and fallback in vocabulary.texts:
                number = fallback
            if number is not None:
                special[name] = number
        for holder in (options, older):
            named += map(number_of, holder.typed("additional_special_tokens", list, []))
        for number in named:
            if number is not None and number not in vocabulary.types:
                vocabulary.types[number] = TokenType.CONTROL
        return special

    def _follow_post_processor(self, step: Settings) -> None:
        """The tokens that tokenizer.json puts around a text overrule the other files."""
        if step.get("type") != "TemplateProcessing":
            return
        items = [item.section("SpecialToken").get("id") for item in step.sections("single")]
        middle = items.index(None) if None in items else len(items)
        for role, added in (("bos", items[:middle]), ("eos", items[middle + 1 :])):
            if len(added) > 1 or not all(str(text) in self._numbers for text in added):
                raise step.wrong("single", "at most one known token on each side, for llama.cpp")
            self._flags[f"add_{role}_token"] = bool(added)
            if added:
                self._special[role] = self._numbers[str(added[0])]

    def metadata(self, rows: int | None) -> dict[str, Value]:
        """`rows` is the embedding's; llama.cpp needs exactly that many tokens."""
        vocabulary = self._vocabulary
        texts, last = vocabulary.texts, max(vocabulary.texts, default=0)
        count = last + 1 if rows is None else rows
        if not last < count <= _MAX_TOKENS:
            raise BadValueError(
                f"{printable(vocabulary.origin)} has tokens up to number {last}, and the embedding "
                f"has {count} rows (the limit is {_MAX_TOKENS}). Use the model's own tokenizer."
            )
        tokens, types = list(map(texts.get, range(count))), [int(TokenType.NORMAL)] * count
        for number in range(count) if len(texts) < count else ():
            if tokens[number] is None:
                filler = f"[PAD{number}]"
                while filler in self._numbers:
                    filler += "_"
                tokens[number], types[number] = filler, TokenType.UNUSED
        for number, kind in vocabulary.types.items():
            types[number] = kind
        keys = {
            "model": Value.of(Kind.STRING, "gpt2" if vocabulary.pre_tokenizer else "llama"),
            "pre": Value.of(Kind.STRING, vocabulary.pre_tokenizer or "default"),
            "tokens": Value.array(Kind.STRING, tokens),
            "token_type": Value.array(Kind.I32, types),
        }
        if vocabulary.pre_tokenizer:
            keys["merges"] = Value.array(Kind.STRING, vocabulary.merges)
        else:
            keys["scores"] = Value.array(
                Kind.F32, [vocabulary.scores.get(n, 0) for n in range(count)]
            )
        keys |= {f"{role}_token_id": Value.of(Kind.U32, n) for role, n in self._special.items()}
        keys |= {name: Value.of(Kind.BOOL, flag) for name, flag in self._flags.items()}
        return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | self._templates


def _numbers_by_text(vocabulary: Vocabulary) -> dict[str, int]:
    numbers = dict(zip(vocabulary.texts.values(), vocabulary.texts, strict=True))
    if len(numbers) < len(vocabulary.texts):
        [(text, _)] = Counter(vocabulary.texts.values()).most_common(1)
        raise BadValueError(
            f"{printable(vocabulary.origin)}: the token {quoted(text)} has two numbers, which "
            "llama.cpp refuses. Do the tokenizer's files belong together?"
        )
    return numbers


def _chat_templates(folder: Folder, options: Settings) -> dict[str, Value]:
    if options.get("chat_template") is None and folder.find("chat_template.json"):
        options = folder.settings("chat_template.json")
    if isinstance(options.get("chat_template"), list):
        rows = options.sections("chat_template")
        templates = {row.typed("name", str): row.typed("template", str) for row in rows}
    else:
        templates = {"default": options.typed("chat_template", str, "")}
    if folder.find("chat_template.jinja"):
        templates["default"] = folder.text("chat_template.jinja")
    default = templates.pop("default", "")
    keys = {"tokenizer.chat_template": Value.of(Kind.STRING, default)} if default else {}
    named = {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in templates.items()}
    for name, text in named.items():
        keys[f"tokenizer.chat_template.{name}"] = Value.of(Kind.STRING, text)
    if named:
        keys["tokenizer.chat_templates"] = Value.array(Kind.STRING, list(named))
    return keys

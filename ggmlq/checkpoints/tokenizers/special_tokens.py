"""The tokens that have a role: those that go around a text, and those that stop generation."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from ...errors import BadValueError, option, printable, quoted
from ...files.folder import Folder
from ...model.metadata import Kind, Value
from ...remarks import warn
from ...settings import Settings
from .vocabulary import (
    Algorithm,
    Framing,
    TokenizerQuirks,
    TokenType,
    Vocabulary,
    steps,
    token_text,
)

# GGUF's names for the roles that transformers calls otherwise. The misspelling is GGUF's.
_KEY_NAMES = {"unk": "unknown", "pad": "padding", "sep": "seperator"}
_ROLES = ("bos", "eos", "unk", "pad")
_MASKING = (Algorithm.WORDPIECE, Algorithm.UNIGRAM, Algorithm.SENTENCEPIECE_MERGES)
_END_OF_TEXT = re.compile(r"\W*(/s|eos|eod|end|end.?of.?(text|sentence))\W*", re.I)
# What llama.cpp assumes where the file is silent.
_ASSUMED = {
    Algorithm.BYTE_LEVEL: {"eos": 11},
    Algorithm.SENTENCEPIECE: {"unk": 0, "bos": 1, "eos": 2},
}
# llama.cpp stops at these by their text, so they need no key.
_KNOWN_BY_TEXT = frozenset(
    "<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <|return|> <|call|> "
    "<end_of_turn> <eos> <turn|> <|tool_response>".split()
)
# It also stops at the tokens with these roles. It gives the last three to these texts by itself.
_SPARE_ROLES = {
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# For a model that fills in code, it puts the tokens with these roles into the prompt.
_PROMPT_ROLES = ("fim_rep", "fim_sep")
_FILLS_IN = re.compile(r"\W*(\w*:?fim.(prefix|begin)|(code_)?prefix|PRE)\W*")


@dataclass
class SpecialTokens:
    numbers: dict[str, int] = field(default_factory=dict)  # by role
    added: dict[str, bool] = field(default_factory=dict)  # to every text, by role
    stops: list[int] = field(default_factory=list)  # besides "eos"

    def needed(self) -> set[int]:
        """Return the tokens that begin or end a text."""
        roles = ("bos", "eos", "eot", "eom", *(role for role in self.added if self.added[role]))
        return {self.numbers[role] for role in roles if role in self.numbers} | set(self.stops)

    def keys(self) -> dict[str, Value]:
        keys = {}
        for role, number in self.numbers.items():
            keys[f"{_KEY_NAMES.get(role, role)}_token_id"] = Value.of(Kind.U32, number)
        for role, flag in self.added.items():
            keys[f"add_{role}_token"] = Value.of(Kind.BOOL, flag)
        return keys


@dataclass
class SpecialTokenFinder:
    """Finds each role's token, and makes a control token of any that the files call special."""

    folder: Folder
    vocabulary: Vocabulary
    numbers: Mapping[str | None, int]  # by text
    tokenizer: Settings
    options: Settings
    found: SpecialTokens = field(default_factory=SpecialTokens)

    def find(self, config: Settings, quirks: TokenizerQuirks) -> SpecialTokens:
        older = self.folder.settings("special_tokens_map.json")
        masks = self.vocabulary.algorithm in _MASKING or quirks.framing is not None
        for role in (*_ROLES, "mask") if masks else _ROLES:
            self._name(role, self.options.get(f"{role}_token", older.get(f"{role}_token")))
            self._fall_back_on_config(role, config)
        for holder in (self.options, older):
            for token in holder.typed("additional_special_tokens", list, []):
                self._as_control(token)
        for role, text in {**self.vocabulary.special_tokens, **quirks.special_tokens}.items():
            if role not in self.found.numbers and not self._is_assumed(role, text):
                self._name(role, text)
        self._frame()
        return self.found

    def _as_control(self, token: object) -> int | None:
        text = token_text(token)
        number = None if text is None else self.numbers.get(text)
        if number is not None:
            self.vocabulary.types.setdefault(number, TokenType.CONTROL)
        return number

    def _name(self, role: str, token: object) -> None:
        if (number := self._as_control(token)) is not None:
            self.found.numbers[role] = number

    def _fall_back_on_config(self, role: str, config: Settings) -> None:
        number, texts = config.get(f"{role}_token_id"), self.vocabulary.texts
        number = number[0] if isinstance(number, list) and number else number
        if type(number) is int and 0 <= number < len(texts) and texts[number] is not None:
            self.found.numbers.setdefault(role, number)

    def _is_assumed(self, role: str, text: str) -> bool:
        is_llama = self.vocabulary.algorithm is Algorithm.SENTENCEPIECE
        return is_llama and self.numbers.get(text) == _ASSUMED[Algorithm.SENTENCEPIECE].get(role)

    def _frame(self) -> None:
        """Decide what is added to every text. As in transformers, tokenizer.json comes first."""
        algorithm, added = self.vocabulary.algorithm, self.found.added
        framing = _read_framing(self.tokenizer, self.numbers)
        if framing is None and (not self.tokenizer.values or algorithm is Algorithm.WORDPIECE):
            framing = self.vocabulary.framing
        if self._class_adds_bos():
            added |= {"bos": True, "eos": False}
        elif framing is not None:
            self._follow(framing)
        else:
            usual = algorithm in (Algorithm.SENTENCEPIECE, Algorithm.SENTENCEPIECE_MERGES)
            added["bos"] = self.options.flag("add_bos_token", usual)
            added["eos"] = self.options.flag("add_eos_token") and not self.tokenizer.values
        for role in ("bos", "eos"):
            if role not in self.found.numbers and algorithm is not Algorithm.SENTENCEPIECE:
                added[role] = False  # llama.cpp would abort, or add a token of its own choice
            self._warn_of_contradiction(role)
        if algorithm is Algorithm.SENTENCEPIECE_MERGES:  # as llama.cpp does whatever the file says
            added["bos"] = "bos" in self.found.numbers
        if algorithm is Algorithm.WORDPIECE:
            self._require_berts_tokens()

    def _class_adds_bos(self) -> bool:
        """DeepSeek's models were trained with a BOS token that only this class adds.

        Before transformers 5, it replaced a post-processor that has no template.
        """
        is_llamas = str(self.options.get("tokenizer_class")).startswith("LlamaTokenizer")
        kinds = [step.get("type") for step in steps(self.tokenizer, "post_processor")]
        return is_llamas and kinds == ["ByteLevel"] and self.options.flag("add_bos_token")

    def _follow(self, framing: Framing) -> None:
        numbers, added = self.found.numbers, self.found.added
        if framing.last is not None and "eos" in numbers:
            self.found.stops.append(numbers["eos"])  # though it may lose that role
        for role, text in (("bos", framing.first), ("eos", framing.last)):
            added[role] = text is not None and text in self.numbers
            self._name(role, text)
        if framing.doubles_last or self.vocabulary.algorithm is Algorithm.WORDPIECE:
            self._name("sep", framing.last)
            added["sep"] = framing.doubles_last and "sep" in numbers

    def _warn_of_contradiction(self, role: str) -> None:
        key, is_added = f"add_{role}_token", self.found.added[role]
        if self.options.flag(key, is_added) != is_added:
            said, done = ("false", "adds one") if is_added else ("true", "adds none")
            override = option("override_kv", f"tokenizer.ggml.{key}=bool:{said}")
            warn(
                f"{printable(self.options.origin)}: {key} is {said}, but the tokenizer {done}, and "
                f"so does the GGUF. To change that, pass {override}."
            )

    def _require_berts_tokens(self) -> None:
        """llama.cpp uses all three whatever the file says, and would take BERT's numbers."""
        for role, example in (("bos", "[CLS]"), ("sep", "[SEP]"), ("unk", "[UNK]")):
            if role not in self.found.numbers:
                raise BadValueError(
                    f"{printable(self.vocabulary.origin)} uses no token like {quoted(example)}, "
                    "and llama.cpp's WordPiece cannot do without one."
                )


def _read_framing(tokenizer: Settings, known: Container[str | None]) -> Framing | None:
    """Return what tokenizer.json's post-processor adds to a text, or None if it has none."""
    processors = steps(tokenizer, "post_processor")
    framing = Framing() if processors else None
    for step in processors:
        kind = step.get("type")
        if kind == "TemplateProcessing":
            framing = _from_template(step, known)
        elif kind in ("BertProcessing", "RobertaProcessing"):
            first, last = _named_token(step, "cls", known), _named_token(step, "sep", known)
            framing = Framing(first, last, doubles_last=kind == "RobertaProcessing")
    return framing


def _named_token(step: Settings, key: str, known: Container[str | None]) -> str:
    text = token_text(next(iter(step.typed(key, list)), None))
    if text is None or text not in known:
        raise step.wrong(key, "a known token and its number")
    return text


def _from_template(step: Settings, known: Container[str | None]) -> Framing:
    def items(key: str) -> list[str | None]:
        """Return a template's tokens, with None in the place of a text."""
        return [token_text(item.section("SpecialToken").get("id")) for item in step.sections(key)]

    single = items("single")
    middle = single.index(None) if None in single else len(single)
    before, after = single[:middle], single[middle + 1 :]
    for added in (before, after):
        if len(added) > 1 or any(text is None or text not in known for text in added):
            raise step.wrong("single", "at most one known token on each side, for llama.cpp")
    doubles_last = bool(after) and items("pair") == [*before, None, *after, *after, None, *after]
    return Framing(next(iter(before), None), next(iter(after), None), doubles_last)


def refuse_assumed_numbers(special: SpecialTokens, vocabulary: Vocabulary, count: int) -> None:
    """GGUF cannot say that there is no such token, so a missing EOS needs a stand-in."""
    texts = vocabulary.texts
    for role, number in _ASSUMED.get(vocabulary.algorithm, {}).items():
        is_added = special.added.get(role, False)
        text = texts[number] if number < len(texts) else None
        is_harmless = text in (None, vocabulary.special_tokens.get(role))
        if role in special.numbers or is_harmless or not (is_added or role == "eos"):
            continue
        stand_in = None if is_added else _eos_stand_in(special, vocabulary, count)
        if stand_in is None:
            raise BadValueError(
                f"{printable(vocabulary.origin)} has no {role}_token, so llama.cpp would take "
                f"token {number}, {quoted(text)}, for it. Name one in tokenizer_config.json."
            )
        special.numbers[role] = stand_in


def _eos_stand_in(special: SpecialTokens, vocabulary: Vocabulary, count: int) -> int | None:
    """Return a control token that is named as an end, or else one that a text never holds."""
    texts = vocabulary.texts + [None] * (count - len(vocabulary.texts))
    controls = sorted(n for n, kind in vocabulary.types.items() if kind == TokenType.CONTROL)
    ends = [number for number in controls if _END_OF_TEXT.fullmatch(str(texts[number]))]
    fillers = [texts.index(None)] if None in texts else []
    idle = [
        special.numbers[role] for role in ("pad", "bos") if special.numbers.get(role) in controls
    ]
    return next(iter(ends + fillers + idle), None)


def listed_stops(vocabulary: Vocabulary, config: Settings, generation: Settings) -> list[int]:
    """Return the stop tokens of generation_config.json, or else those of config.json."""
    holder = config if generation.get("eos_token_id") is None else generation
    listed, texts = holder.get("eos_token_id", []), vocabulary.texts
    numbers = listed if isinstance(listed, list) else [listed]
    if not all(type(number) is int for number in numbers):
        raise holder.wrong("eos_token_id", "a token's number, or a list of them")
    numbers = [n for n in numbers if 0 <= n < len(texts) and texts[n] is not None]
    if isinstance(listed, list) or not (holder is config or holder.get("_from_model_config")):
        return numbers
    # A lone ordinary token is the default of the model's class, left over from another vocabulary.
    return [number for number in numbers if number in vocabulary.types]


def stop_strings(
    vocabulary: Vocabulary, numbers: Mapping[str | None, int], generation: Settings
) -> list[int]:
    """Return the added tokens that `stop_strings` names; GGUF can hold no other string."""
    texts = generation.strings("stop_strings", [])
    for text in texts:
        if numbers.get(text) not in vocabulary.types:
            raise generation.error(
                f"GGUF holds only stop tokens, so llama.cpp would not stop at {quoted(text)}. "
                "Remove it from stop_strings, and give it to the runtime as a stop string"
            )
    return [numbers[text] for text in texts]


def give_stops_roles(special: SpecialTokens, vocabulary: Vocabulary) -> None:
    """Give each stop token a role at which llama.cpp stops, since GGUF has no list of them."""
    numbers, texts = special.numbers, vocabulary.texts
    if special.stops and "eos" not in numbers:
        numbers["eos"] = special.stops[0]
    covered = {numbers.get(role) for role in ("eos", *_SPARE_ROLES)}
    stops = [n for n in dict.fromkeys(special.stops) if texts[n] not in _KNOWN_BY_TEXT]
    fills_in = any(_FILLS_IN.fullmatch(str(texts[number])) for number in vocabulary.types)
    # A token that has a role by its text takes that one first.
    own_roles = {text: role for role, names in _SPARE_ROLES.items() for text in names}
    spare = [role for role in _SPARE_ROLES if not (fills_in and role in _PROMPT_ROLES)]
    for number in sorted(stops, key=lambda number: texts[number] not in own_roles):
        if number in covered:
            continue
        roles = (own_roles.get(str(texts[number])), *spare)
        role = next((role for role in roles if role and role not in numbers), None)
        if role is None:
            raise BadValueError(
                f"{printable(vocabulary.origin)}: GGUF has no place left for the stop token "
                f"{quoted(texts[number])} ({number}). Remove it from eos_token_id in "
                "generation_config.json, and give it to the runtime as a stop string."
            )
        numbers[role] = number


def suppressed_tokens(generation: Settings, count: int) -> list[int]:
    listed = generation.get("suppress_tokens")
    numbers = listed if isinstance(listed, list) else []
    return [number for number in numbers if type(number) is int and 0 <= number < count]

"""The tokens that have a role, such as beginning or ending a text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..containers.folder import Folder
from ..errors import BadValueError, option, printable, quoted
from ..model.metadata import Kind, Value
from ..parsing.settings import Settings
from ..remarks import warn
from .framing import read_framing
from .quirks import Framing, TokenizerQuirks
from .tokenizer_json import steps
from .vocabulary import Algorithm, TokenType, Vocabulary, token_text

# transformers' name for each role, and GGUF's, with its misspelling
_KEY_NAMES = {"unk": "unknown", "pad": "padding", "sep": "seperator"}
_ROLES = ("bos", "eos", "unk", "pad")
_MASKING = (Algorithm.WORDPIECE, Algorithm.UNIGRAM, Algorithm.SENTENCEPIECE_MERGES)
_END_OF_TEXT = re.compile(r"\W*(/s|eos|eod|end|end.?of.?(text|sentence))\W*", re.I)
# What llama.cpp assumes where the file is silent.
_ASSUMED = {
    Algorithm.BYTE_LEVEL: {"eos": 11},
    Algorithm.SENTENCEPIECE: {"unk": 0, "bos": 1, "eos": 2},
}


@dataclass
class SpecialTokens:
    numbers: dict[str, int] = field(default_factory=dict)  # by role
    added: dict[str, bool] = field(default_factory=dict)  # to every text, by role
    stops: list[int] = field(default_factory=list)  # besides "eos"

    def needed(self) -> set[int]:
        """Return the tokens that begin or end a text."""
        roles = ("bos", "eos", "eot", "eom", *(role for role in self.added if self.added[role]))
        return {self.numbers[role] for role in roles if role in self.numbers} | set(self.stops)

    def drop_from(self, count: int) -> None:
        self.numbers = {role: number for role, number in self.numbers.items() if number < count}

    def keys(self) -> dict[str, Value]:
        keys = {}
        for role, number in self.numbers.items():
            keys[f"{_KEY_NAMES.get(role, role)}_token_id"] = Value.of(Kind.U32, number)
        for role, flag in self.added.items():
            keys[f"add_{role}_token"] = Value.of(Kind.BOOL, flag)
        return keys


@dataclass
class SpecialTokenFinder:
    """Also makes a control token of each ordinary one that the tokenizer's files call special."""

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
        """tokenizer.json decides what is added to a text, as it does in transformers."""
        algorithm, added = self.vocabulary.algorithm, self.found.added
        framing = read_framing(self.tokenizer, self.numbers)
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

"""Unigram, as T5 and XLM-R use it, from tokenizer.json or from a SentencePiece model."""

from base64 import b64decode

from ...errors import BadValueError, printable
from ...model.metadata import ARRAY_HEAD, Kind, Value
from ...remarks import note
from ...settings import Settings, is_number, shown
from .sentencepiece import (
    BYTE_TOKENS,
    SentencePieceModel,
    doubles_first_space,
    metaspace_adds_space,
    user_defined,
)
from .vocabulary import (
    APPLY_IT_YOURSELF,
    SPACE_MARK,
    Algorithm,
    Framing,
    TokenType,
    Vocabulary,
    steps,
)

_USUAL_SPECIAL_TOKENS = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"}
_ONE_SPACE = ({"String": " "}, {"Regex": " "})
_END_SPACES = {"Regex": r"\A +| +\z"}
_SPACE_RUNS = ({"Regex": " {2,}"}, {"Regex": r"\s+"})


def from_json(tokenizer: Settings) -> Vocabulary:
    model = tokenizer.section("model")
    pieces = SentencePieceModel(tokenizer.origin, adds_space=False, trims_spaces=False)
    for entry in model.typed("vocab", list):
        is_pair = type(entry) is list and len(entry) == 2
        if not (is_pair and type(entry[0]) is str and is_number(entry[1])):
            raise model.error(f"each token must be a text and a score, not {shown(entry)}")
        pieces.texts.append(entry[0])
        pieces.scores.append(entry[1])
    pieces.types[model.count("unk_id", least=0, most=len(pieces.texts) - 1)] = TokenType.UNKNOWN
    for step in steps(tokenizer, "normalizer"):
        _follow_normalizer(step, pieces)
    for step in steps(tokenizer, "pre_tokenizer"):
        if step.get("type") == "Metaspace":
            pieces.adds_space |= metaspace_adds_space(step)
        elif step.get("type") == "WhitespaceSplit":
            pieces.trims_spaces = True
        elif numbers := user_defined(step, pieces.texts):
            pieces.types |= dict.fromkeys(numbers, TokenType.USER_DEFINED)
        else:
            raise step.error(
                f"llama.cpp has nothing like the step {shown(step.values)} for Unigram"
            )
    return from_model(pieces)


def _follow_normalizer(step: Settings, pieces: SentencePieceModel) -> None:
    replacement = step.get("content") if step.get("type") == "Replace" else None
    marks_spaces = replacement == SPACE_MARK and step.get("pattern") in _ONE_SPACE
    strips = step.get("type") == "Strip" or (step.get("pattern"), replacement) == (_END_SPACES, "")
    if step.get("type") == "Precompiled":
        try:
            pieces.character_map = b64decode(step.typed("precompiled_charsmap", str, ""))
        except ValueError:
            raise step.wrong("precompiled_charsmap", "base64") from None
    elif step.get("pattern") in _SPACE_RUNS and replacement in (" ", SPACE_MARK):
        pieces.trims_spaces = True
    elif step.get("prepend") == SPACE_MARK:
        pieces.adds_space = True
    elif step.get("type") != "NFC" and not (strips or marks_spaces or doubles_first_space(step)):
        raise step.error(
            f"llama.cpp does not apply the normalizer {shown(step.values)}, so it would give other "
            f"tokens. {APPLY_IT_YOURSELF}"
        )


def from_model(model: SentencePieceModel) -> Vocabulary:
    vocabulary = Vocabulary(model.origin, Algorithm.UNIGRAM, model.texts, model.types, model.scores)
    vocabulary.adds_space = model.adds_space
    vocabulary.special_tokens = dict(_USUAL_SPECIAL_TOKENS)
    for number, kind in model.types.items():
        if kind == TokenType.UNKNOWN:
            vocabulary.special_tokens["unk"] = str(model.texts[number])
    vocabulary.set_flag("remove_extra_whitespaces", model.trims_spaces)
    if table := model.character_map:
        if int.from_bytes(table[:4], "little") + 4 >= len(table):  # the size of its first part
            raise BadValueError(
                f"{printable(model.origin)}: the character map is cut off; download it again."
            )
        head = ARRAY_HEAD.pack(Kind.U8, len(table))
        vocabulary.keys["precompiled_charsmap"] = Value(Kind.ARRAY, head + table)
    return vocabulary


def from_t5_model(model: SentencePieceModel, options: Settings) -> Vocabulary:
    """T5's tokenizer adds the tokens that stand for gaps, counting down."""
    _require_class(options, model, "T5Tokenizer")
    vocabulary = from_model(model)
    count = 100 if options.get("extra_ids") is None else options.count("extra_ids", 0, 1 << 16)
    if "<extra_id_0>" not in model.texts:
        for index in reversed(range(count)):
            _append_control(vocabulary, f"<extra_id_{index}>")
    vocabulary.framing = Framing(last="</s>")
    return vocabulary


def from_xlm_roberta_model(model: SentencePieceModel, options: Settings) -> Vocabulary:
    """XLM-R puts fairseq's four special tokens for SentencePiece's three, so the rest move up."""
    _require_class(options, model, "XLMRobertaTokenizer")
    if model.texts[:3] != ["<unk>", "<s>", "</s>"]:
        raise BadValueError(f"{printable(model.origin)} is not XLM-R's; add tokenizer.json.")
    model.texts[:3], model.scores[:3] = ["<s>", "<pad>", "</s>", "<unk>"], [0.0] * 4
    moved = {number + 1: kind for number, kind in model.types.items() if number >= 3}
    model.types = dict.fromkeys(range(3), TokenType.CONTROL) | {3: TokenType.UNKNOWN} | moved
    vocabulary = from_model(model)
    _append_control(vocabulary, "<mask>")
    vocabulary.framing = Framing("<s>", "</s>", doubles_last=True)
    return vocabulary


def _require_class(options: Settings, model: SentencePieceModel, name: str) -> None:
    if options.typed("tokenizer_class", str, name).removesuffix("Fast") != name:
        raise options.error(
            f"only {name}'s way of numbering the tokens of {printable(model.origin)} is known, and "
            f"tokenizer_class is {shown(options.get('tokenizer_class'))}; add tokenizer.json"
        )


def _append_control(vocabulary: Vocabulary, text: str) -> None:
    vocabulary.types[len(vocabulary.texts)] = TokenType.CONTROL
    vocabulary.texts.append(text)


def settle_byte_tokens(vocabulary: Vocabulary, tokenizer: Settings, *, keep: bool) -> None:
    """Mark the byte tokens, as the image runtimes need them, or else refuse any that are in use."""
    is_marked = TokenType.BYTE in vocabulary.types.values()
    are_used = is_marked or tokenizer.section("model").flag("byte_fallback")
    if are_used and not keep:
        raise BadValueError(
            f"{printable(vocabulary.origin)} has byte tokens but is not a BPE model. llama.cpp's "
            "Unigram never uses them, so it would lose every character that has no token."
        )
    if are_used:
        note("llama.cpp reads a character that has no token as <unk>, and not as its byte tokens.")
    if keep:
        numbers = (n for n, text in enumerate(vocabulary.texts) if text in BYTE_TOKENS)
        vocabulary.types |= dict.fromkeys(numbers, TokenType.BYTE)

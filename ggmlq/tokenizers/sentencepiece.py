"""SentencePiece's BPE, from its own model or from tokenizer.json."""

from ..errors import BadValueError, printable
from ..parsing.settings import Settings, shown
from .sentencepiece_file import SentencePieceModel
from .tokenizer_json import APPLY_IT_YOURSELF, bpe_tokens, read_merges, steps
from .vocabulary import SPACE_MARK, Algorithm, TokenType, Vocabulary, string_array

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_USUAL_SPECIAL_TOKENS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_NEVER_MERGED = -1e9
_UNUSED_SCORE = -1000.0
_SPACE = {"String": " "}


class _ModelVocabulary(Vocabulary):
    def respell(self, tokens: list[str]) -> None:
        """llama.cpp looks for user-defined tokens before it turns spaces into marks."""
        marked = [
            number
            for number, kind in self.types.items()
            if kind == TokenType.USER_DEFINED and SPACE_MARK in tokens[number]
        ]
        # Where it adds a space, it would add another after each of these tokens.
        if marked and not self.adds_space:
            taken = {text for text in tokens if " " in text}
            for number in marked:
                if (text := tokens[number].replace(SPACE_MARK, " ")) not in taken:
                    tokens[number] = text
                    taken.add(text)


def from_model(model: SentencePieceModel, tokenizer: Settings | None) -> Vocabulary:
    """`tokenizer` is tokenizer.json, whose normalizer is the one that transformers applies."""
    vocabulary = _ModelVocabulary(
        model.origin, Algorithm.SENTENCEPIECE, model.texts, model.types, model.scores
    )
    vocabulary.adds_space, vocabulary.special_tokens = model.adds_space, _USUAL_SPECIAL_TOKENS
    _require_byte_tokens(vocabulary)
    if model.trims_spaces or model.character_map:
        if tokenizer is None:
            raise BadValueError(
                f"{printable(model.origin)} normalizes text, which llama.cpp cannot do for BPE, so "
                "it would give other tokens. Add the model's tokenizer.json, if that does not."
            )
        vocabulary.adds_space = _adds_space(tokenizer)  # which refuses any other step
    return vocabulary


def from_json(tokenizer: Settings, keeps_merges: bool) -> Vocabulary:
    model = tokenizer.section("model")
    vocabulary = bpe_tokens(model, Algorithm.SENTENCEPIECE)
    vocabulary.adds_space, vocabulary.special_tokens = _adds_space(tokenizer), _USUAL_SPECIAL_TOKENS
    unknown = None if keeps_merges else model.get("unk_token")
    for number, text in enumerate(vocabulary.texts):
        if text in _BYTE_TOKENS:
            vocabulary.types[number] = TokenType.BYTE
        elif text is not None and text == unknown:
            vocabulary.types[number] = TokenType.UNKNOWN
    _require_byte_tokens(vocabulary)
    if keeps_merges and not vocabulary.adds_space:
        vocabulary.algorithm = Algorithm.SENTENCEPIECE_MERGES
        vocabulary.merges = string_array(read_merges(model))
        vocabulary.scores = [_UNUSED_SCORE] * len(vocabulary.texts)
    else:
        vocabulary.scores = _scores_from_merges(model, vocabulary.texts)
    return vocabulary


def _require_byte_tokens(vocabulary: Vocabulary) -> None:
    if TokenType.BYTE not in vocabulary.types.values():
        raise BadValueError(
            f"{printable(vocabulary.origin)} has no byte tokens, and llama.cpp fails on text that "
            "needs them."
        )


def _scores_from_merges(model: Settings, texts: list[str | None]) -> list[float]:
    """llama.cpp merges by score, so a token's score is minus the rank of its first merge."""
    scores = dict.fromkeys(texts, _NEVER_MERGED)
    for rank, merge in enumerate(read_merges(model)):
        text = merge.replace(" ", "")
        if scores.get(text) == _NEVER_MERGED:
            scores[text] = -rank
    scores[None] = 0
    return [scores[text] for text in texts]


def _adds_space(tokenizer: Settings) -> bool:
    adds_space = marks_spaces = False
    for step in steps(tokenizer, "normalizer") + steps(tokenizer, "pre_tokenizer"):
        if step.get("type") == "Metaspace":
            adds_space |= metaspace_adds_space(step)
        elif step.get("prepend") == SPACE_MARK:
            adds_space = True
        elif (step.get("pattern"), step.get("content")) == (_SPACE, SPACE_MARK):
            marks_spaces = True
        elif not (marks_spaces and step.get("type") == "Split" and step.get("pattern") == _SPACE):
            # Gemma splits at spaces when none is left.
            raise tokenizer.error(
                f"llama.cpp has nothing like the step {shown(step.values)} for SentencePiece. "
                f"{APPLY_IT_YOURSELF}"
            )
    return adds_space


def metaspace_adds_space(step: Settings) -> bool:
    return step.flag("add_prefix_space", True) and step.get("prepend_scheme") != "never"

"""Making llama.cpp stop at every token at which transformers stops, and avoid those it avoids."""

import re
from collections.abc import Mapping

from ..errors import BadValueError, printable, quoted
from ..parsing.settings import Settings
from .special_tokens import SpecialTokens
from .vocabulary import Vocabulary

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


def listed_stops(vocabulary: Vocabulary, config: Settings, generation: Settings) -> list[int]:
    """Those of generation_config.json, or else of config.json."""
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

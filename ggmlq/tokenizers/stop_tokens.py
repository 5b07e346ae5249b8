"""Making llama.cpp stop at every token at which transformers stops, and avoid those it avoids."""

from ..errors import quoted
from ..parsing.settings import Settings
from ..remarks import warn
from .special_tokens import SpecialTokens
from .vocabulary import Vocabulary

# llama.cpp stops at these by their text, so they need no key.
_KNOWN_BY_TEXT = frozenset(
    "<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <|return|> <|call|> "
    "<end_of_turn> <eos> <turn|> <|tool_response>".split()
)
_SPARE_ROLES = ("eot", "eom")


def listed_stops(vocabulary: Vocabulary, config: Settings, generation: Settings) -> list[int]:
    """Those of generation_config.json, or else of config.json."""
    holder = config if generation.get("eos_token_id") is None else generation
    listed, texts = holder.get("eos_token_id", []), vocabulary.texts
    numbers = listed if isinstance(listed, list) else [listed]
    numbers = [
        n for n in numbers if type(n) is int and 0 <= n < len(texts) and texts[n] is not None
    ]
    if isinstance(listed, list) or not (holder is config or holder.get("_from_model_config")):
        return numbers
    # A lone ordinary token is the default of the model's class, left over from another vocabulary.
    return [number for number in numbers if number in vocabulary.types]


def give_stops_roles(special: SpecialTokens, vocabulary: Vocabulary) -> None:
    if special.stops and "eos" not in special.numbers:
        special.numbers["eos"] = special.stops[0]
    covered = {special.numbers.get(role) for role in ("eos", *_SPARE_ROLES)}
    spare = [role for role in _SPARE_ROLES if role not in special.numbers]
    left_out = []
    for number in dict.fromkeys(special.stops):
        text = vocabulary.texts[number]
        if number in covered or text in _KNOWN_BY_TEXT:
            continue
        if spare:
            special.numbers[spare.pop(0)] = number
        else:
            left_out.append(quoted(text))
    if left_out:
        warn(
            f"GGUF holds three stop tokens, so llama.cpp will not stop at {', '.join(left_out)}. "
            "Give the runtime each as a stop string."
        )


def suppressed_tokens(generation: Settings, count: int) -> list[int]:
    listed = generation.get("suppress_tokens")
    numbers = listed if isinstance(listed, list) else []
    return [number for number in numbers if type(number) is int and 0 <= number < count]

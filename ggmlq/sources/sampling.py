"""The sampling defaults in generation_config.json, which llama.cpp's programs start from."""

from ..containers.folder import Folder
from ..errors import BadValueError, printable
from ..model.general_keys import SAMPLING, SAMPLING_KINDS
from ..model.metadata import Kind, Value
from ..parsing.settings import Settings, is_number, shown
from ..remarks import warn

# The others have the same name in both. Of two names, the first wins.
_NAMES_IN_CONFIG = {
    "temp": ("temperature",),
    "penalty_repeat": ("penalty_repeat", "repetition_penalty"),
}
# What GGUF has no key for, and the value at which each does nothing.
_NOT_HELD = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "min_new_tokens": 0,
}


def generation_settings(folder: Folder) -> Settings:
    """A damaged file is refused, since it may name stop tokens."""
    try:
        return folder.settings("generation_config.json")
    except BadValueError as error:
        raise BadValueError(f"{error} Correct it, or download it again.") from None


def sampling_keys(folder: Folder) -> dict[str, Value]:
    config = generation_settings(folder)
    keys = {}
    for key, kind in SAMPLING_KINDS.items():
        given = [name for name in _NAMES_IN_CONFIG.get(key, (key,)) if config.get(name) is not None]
        if given:
            keys[SAMPLING + key] = _value(config, given[0], kind)
    lost = [name for name, idle in _NOT_HELD.items() if config.get(name, idle) != idle]
    if lost:
        settings = ", ".join(f"{name} = {shown(config.get(name))}" for name in lost)
        warn(f"{printable(config.origin)}: GGUF cannot hold {settings}; set that in the runtime.")
    return keys


def _value(config: Settings, name: str, kind: Kind) -> Value:
    given = config.get(name)
    if kind is Kind.STRING and isinstance(given, str) and given.isprintable():
        return Value.of(kind, given)
    if kind is Kind.F32 and is_number(given):
        return Value.of(kind, given)
    if kind is Kind.I32 and is_number(given) and given == int(given) and abs(given) < 2**31:
        return Value.of(kind, int(given))
    raise config.wrong(
        name, {Kind.STRING: "a string", Kind.F32: "a number"}.get(kind, "an integer")
    )

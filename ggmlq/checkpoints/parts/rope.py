"""Rotary position settings, from either of config.json's two spellings to llama.cpp's."""

import math
from decimal import Context, Decimal

import numpy as np

from ...model.metadata import Kind, Value
from ...model.tensor import LazyTensor
from ...model.views import constant
from ...settings import Settings, shown
from ..family import Extras

_SHARE = "partial_rotary_factor"
MAX_HEAD_SIZE = 1 << 16
# A GGUF file cannot give other values for these.
_FIXED = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


# The last bit of these three varies between C libraries, so they are computed in decimal.
def exp(x: float) -> float:
    return float(Context(prec=30, traps=[]).exp(Decimal.from_float(x)))


def log(x: float) -> float:
    return float(Context(prec=30, traps=[]).ln(Decimal.from_float(x)))


def _power(base: float, exponent: float) -> float:
    return float(Context(prec=30, traps=[]).power(*map(Decimal.from_float, (base, exponent))))


def _section_name(config: Settings) -> str:
    return "rope_scaling" if config.get("rope_scaling") else "rope_parameters"


def rope_section(config: Settings) -> Settings:
    return config.section(_section_name(config))


def with_rope_section(config: Settings, values: dict[str, object]) -> Settings:
    return config.changed(**{_section_name(config): values})


def rope_kind(config: Settings) -> object:
    rope = rope_section(config)
    return rope.get("rope_type", rope.get("type", "default"))


def rope_of_layers(config: Settings, kind: str, usual_base: float) -> Settings:
    """Returns the config as if the rotary settings of one kind of layer held for all."""
    own = config.section("rope_parameters").typed(kind, dict, {})
    return config.changed(rope_parameters=own, rope_scaling=None, rope_theta=usual_base)


def _holder_of(key: str, config: Settings) -> Settings:
    holders = (rope_section(config), config.section("rope_parameters"))
    return next((holder for holder in holders if holder.get(key) is not None), config)


def rope_settings(config: Settings, *scalings: str) -> Extras:
    """Returns the settings for rotating whole heads. `scalings` limits the kinds allowed."""
    holder = _holder_of(_SHARE, config)
    if holder.get(_SHARE, 1) != 1:
        raise holder.wrong(_SHARE, "1 for llama.cpp")
    return _base_and_scaling(config, scalings or ("linear", "yarn", "llama3"))


def partial_rope(config: Settings, *scalings: str) -> Extras:
    """Returns the settings for an architecture that may rotate only the start of each head."""
    values = _base_and_scaling(config, scalings or ("linear", "yarn")).values
    return Extras(values | {"rope.dimension_count": Value.of(Kind.U32, rotated_size(config))}, [])


def rotated_size(config: Settings) -> int:
    holder, head_size = _holder_of(_SHARE, config), config.count("head_dim", most=MAX_HEAD_SIZE)
    size = int(head_size * holder.positive(_SHARE, 1))
    if size % 2 or not 0 < size <= head_size:
        raise holder.wrong(_SHARE, f"a share that leaves an even number of a head's {head_size}")
    return size


def _base_and_scaling(config: Settings, scalings: tuple[str, ...]) -> Extras:
    """Returns the base and the scaling as metadata, but Llama 3's scaling as a tensor."""
    rope = rope_section(config)
    base = _holder_of("rope_theta", config).positive("rope_theta", 10000)
    for key, fixed in _FIXED.items():
        if rope.get(key) not in (None, fixed):
            raise rope.wrong(key, f"{shown(fixed)} for llama.cpp")
    values = {"rope.freq_base": Value.of(Kind.F32, base)}
    kind = rope_kind(config)
    if kind not in ("default", *scalings):
        raise config.error(
            f"rope scaling is {shown(kind)}, and for these layers llama.cpp has only "
            f"{', '.join(scalings)}"
        )
    if kind == "llama3":
        head_size = config.count("head_dim", most=MAX_HEAD_SIZE)
        return Extras(values, [_llama3_divisors(rope, base, head_size)])
    if kind in ("linear", "yarn"):
        values["rope.scaling.type"] = Value.of(Kind.STRING, kind)
        values["rope.scaling.factor"] = Value.of(Kind.F32, rope.positive("factor"))
    if kind == "yarn":
        original = "original_max_position_embeddings"
        length = (
            rope.count(original) if rope.get(original) else config.count("max_position_embeddings")
        )
        values["rope.scaling.original_context_length"] = Value.of(Kind.U32, length)
    return Extras(values, [])


def _llama3_divisors(rope: Settings, base: float, head_size: int) -> LazyTensor:
    """Returns divisors that slow the frequencies which turn seldom in the original context."""
    factor, context = rope.positive("factor"), rope.count("original_max_position_embeddings")
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        raise rope.wrong("high_freq_factor", "at least low_freq_factor")
    divisors = []
    for pair in range(head_size // 2):
        turns = context / (math.tau * _power(base, 2 * pair / head_size))
        kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
        divisors.append(1 / (kept + (1 - kept) / factor))
    return constant("rope_freqs.weight", np.array(divisors, np.float32))

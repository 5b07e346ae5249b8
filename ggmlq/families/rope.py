"""Rotary position settings, from either of config.json's two spellings to llama.cpp's."""

import math

import numpy as np

from ..model.metadata import Kind, Value
from ..model.tensor import LazyTensor
from ..model.views import constant
from ..parsing.settings import Settings, shown

_MAX_HEAD_SIZE = 1 << 16
# A GGUF file cannot give other values for these.
_FIXED = {
    "partial_rotary_factor": 1,
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


def rope_settings(config: Settings) -> tuple[dict[str, Value], list[LazyTensor]]:
    """Keys without the architecture's prefix, and the tensor that Llama 3's scaling needs."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    holders = (rope, config.section("rope_parameters"), config)
    with_base = next((holder for holder in holders if holder.get("rope_theta") is not None), config)
    base = with_base.positive("rope_theta", 10000)
    for holder, key in ((config, "partial_rotary_factor"), *((rope, key) for key in _FIXED)):
        if holder.get(key) not in (None, _FIXED[key]):
            raise holder.wrong(key, f"{shown(_FIXED[key])} for llama.cpp")
    values = {"rope.freq_base": Value.of(Kind.F32, base)}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        head_size = config.count("head_dim", most=_MAX_HEAD_SIZE)
        return values, [_llama3_divisors(rope, base, head_size)]
    if kind in ("linear", "yarn"):
        values["rope.scaling.type"] = Value.of(Kind.STRING, kind)
        values["rope.scaling.factor"] = Value.of(Kind.F32, rope.positive("factor"))
    elif kind != "default":
        raise config.error(f"rope scaling {shown(kind)} is none of linear, yarn and llama3")
    if kind == "yarn":
        original = "original_max_position_embeddings"
        length = (
            rope.count(original) if rope.get(original) else config.count("max_position_embeddings")
        )
        values["rope.scaling.original_context_length"] = Value.of(Kind.U32, length)
    return values, []


def _llama3_divisors(rope: Settings, base: float, head_size: int) -> LazyTensor:
    """Frequencies that turn few times in the original context slow down; fast ones stay."""
    factor, context = rope.positive("factor"), rope.count("original_max_position_embeddings")
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        raise rope.wrong("high_freq_factor", "at least low_freq_factor")
    divisors = []
    for pair in range(head_size // 2):
        turns = context / (math.tau * base ** (2 * pair / head_size))
        kept = 1.0 if turns >= high else 0.0 if turns <= low else (turns - low) / (high - low)
        divisors.append(1 / (kept + (1 - kept) / factor))
    return constant("rope_freqs.weight", np.array(divisors, np.float32))

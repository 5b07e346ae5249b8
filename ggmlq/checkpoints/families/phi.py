"""Phi-3, Phi-3.5 and Phi-4.

llama.cpp strips the spaces after Phi-3's special tokens only if the model's name says "Phi-3". That
goes by the tokenizer, which other families borrow, so `tokenizers/` and `model/naming.py`
see to it.
"""

import math

import numpy as np

from ...model import views
from ...model.metadata import Kind, Value
from ...model.tensor import LazyTensor
from ...settings import Settings, is_number
from ..family import Extras, Family, Table
from ..parts.rope import log, partial_rope, rope_kind, rope_section, rotated_size
from ..parts.tables import module, varied
from .llama import llama_table

_ORIGINAL = "original_max_position_embeddings"
_LONGROPE = ("longrope", "su", "yarn")  # The first checkpoints used the other two names.


class Phi3(Family):
    architecture = "phi3"
    lacks_window = True

    @property
    def table(self) -> Table:
        layer, width, inner = "model.layers.{n}", "hidden_size", "intermediate_size"
        fused = "num_attention_heads * head_dim + 2 * num_key_value_heads * head_dim"
        table = llama_table(
            reorder=False,
            requires={"attention_bias": [False], "mlp_bias": [False], "lm_head_bias": [False]},
            max_position_embeddings=4096,
            rms_norm_eps=1e-5,
        )
        return varied(
            table | {"rope": False},
            changes=dict.fromkeys(["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"]),
            rules=[
                module(f"{layer}.self_attn.qkv_proj", "blk.{n}.attn_qkv", fused, width),
                module(f"{layer}.mlp.gate_up_proj", "blk.{n}.ffn_up", f"2 * {inner}", width),
            ],
        )

    def extras(self, config: Settings) -> Extras:
        head_size = config.count("hidden_size / num_attention_heads")
        if config.count("head_dim") != head_size:
            raise config.wrong("head_dim", f"{head_size} for llama.cpp")
        rope = rope_section(config)
        holder = next((one for one in (config, rope) if one.get(_ORIGINAL) is not None), None)
        original = holder.count(_ORIGINAL, least=2) if holder else 4096
        tensors = []
        if rope_kind(config) in _LONGROPE:
            plain = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
            values = partial_rope(config.changed(rope_scaling=plain)).values
            factor = _attention_factor(config, original)
            values["rope.scaling.attn_factor"] = Value.of(Kind.F32, factor)
            tensors = [_divisors(config, "long"), _divisors(config, "short")]
        else:
            values = partial_rope(config, "longrope").values
        window = config.count("sliding_window", least=0) if config.get("sliding_window") else 0
        values["attention.sliding_window"] = Value.of(Kind.U32, window)
        values["rope.scaling.original_context_length"] = Value.of(Kind.U32, original)
        return Extras(values, tensors)


def _divisors(config: Settings, length: str) -> LazyTensor:
    rope, key, pairs = rope_section(config), f"{length}_factor", rotated_size(config) // 2
    factors = rope.typed(key, list)
    if len(factors) != pairs or not all(is_number(factor) and factor > 0 for factor in factors):
        raise rope.wrong(key, f"a list of {pairs} positive numbers")
    return views.constant(f"rope_factors_{length}.weight", np.array(factors, np.float32))


def _attention_factor(config: Settings, original: int) -> float:
    rope = rope_section(config)
    stretch = rope.positive("factor", config.count("max_position_embeddings") / original)
    usual = math.sqrt(1 + log(stretch) / log(original)) if stretch > 1 else 1.0
    return rope.positive("attention_factor", usual)

"""Ministral 3: Llama's layers, with queries that grow with their position."""

from ...model.metadata import Kind, Value
from ...settings import Settings
from ..family import Extras, Family, Table
from ..parts.rope import rope_kind, rope_section, rope_settings
from .llama import llama_table

_USUAL_ROPE = {
    "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
    "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
}  # fmt: skip
_BETAS = {"beta_fast": 32, "beta_slow": 1}


class Ministral3(Family):
    architecture = "mistral3"
    lacks_window = True

    @property
    def table(self) -> Table:
        table = llama_table(
            vocab_size=131072,
            hidden_size=4096,
            num_attention_heads=32,
            intermediate_size=14336,
            num_hidden_layers=34,
            num_key_value_heads=8,
            head_dim=128,
            max_position_embeddings=262144,
            rms_norm_eps=1e-5,
        )
        return table | {"rope": False}

    def extras(self, config: Settings) -> Extras:
        if not rope_section(config).values:
            config = config.changed(rope_parameters=_USUAL_ROPE)
        rope = rope_section(config)
        followed = dict.fromkeys([*_BETAS, "mscale", "mscale_all_dim"])
        values, tensors = rope_settings(config.changed(rope_scaling={**rope.values, **followed}))
        numbers = {}
        if rope_kind(config) == "yarn":
            numbers = {
                f"rope.scaling.yarn_{key}": rope.positive(key, _BETAS[key]) for key in _BETAS
            }
            if rope.get("mscale") and rope.get("mscale_all_dim"):  # Neither counts alone.
                numbers["rope.scaling.yarn_log_multiplier"] = rope.positive("mscale_all_dim")
                if rope.number("mscale") != 1:
                    raise rope.wrong("mscale", "1 for llama.cpp")
        if growth := rope.number("llama_4_scaling_beta", 0):
            numbers["attention.temperature_scale"] = growth
            length = rope.count("original_max_position_embeddings")
            values["rope.scaling.original_context_length"] = Value.of(Kind.U32, length)
        return Extras(values | {key: Value.of(Kind.F32, x) for key, x in numbers.items()}, tensors)

"""SmolLM3: Llama, but for every fourth layer, which has no rotary positions."""

from ...runtimes.layer_rules import with_period
from ...settings import Settings
from ..family import Extras, Family, Table
from ..parts.layer_kinds import layer_count
from ..parts.rope import rope_settings
from .llama import llama_table

_PERIOD = 4  # llama.cpp knows no other.


class SmolLM3(Family):
    architecture = "smollm3"
    lacks_window = True

    @property
    def table(self) -> Table:
        table = llama_table(
            requires={"attention_bias": [False], "mlp_bias": [False]},
            vocab_size=128256,
            hidden_size=2048,
            intermediate_size=11008,
            num_hidden_layers=36,
            num_attention_heads=16,
            num_key_value_heads=4,
            max_position_embeddings=32768,
            rope_theta=2_000_000,
            tie_word_embeddings=True,
            use_sliding_window=False,
            no_rope_layer_interval=_PERIOD,
        )
        return table | {"rope": False}

    def extras(self, config: Settings) -> Extras:
        count, key = layer_count(config), "no_rope_layers"
        if config.get(key) is None:
            key = "no_rope_layer_interval"
            unrotated = with_period(config.count(key), count)
        else:
            unrotated = [not rotates for rotates in config.typed(key, list)[:count]]
        if unrotated != with_period(_PERIOD, count):
            raise config.wrong(key, "such that just every fourth layer lacks rope, for llama.cpp")
        return rope_settings(config, "linear", "yarn")

"""SmolLM3: Llama, but for every fourth layer, which has no rotary positions."""

from ...settings import Settings
from ..family import Extras, Family, Table
from ..parts.layer_kinds import require_rope_in_three_of_four
from ..parts.rope import rope_settings
from .llama import llama_table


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
        )
        return table | {"rope": False}

    def extras(self, config: Settings) -> Extras:
        require_rope_in_three_of_four(config)
        return rope_settings(config, "linear", "yarn")

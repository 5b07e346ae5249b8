"""SmolLM3: Llama, but for every fourth layer, which has no rotary positions."""

from ...settings import Settings
from ..family import Extras, Family, LayerPattern
from ..parts.layer_kinds import layer_count, with_period
from ..parts.rope import rope_settings
from ..parts.tables import FEED_FORWARD, PRE_NORM
from .llama import llama_table, with_context_in_window

_PERIOD = 4  # llama.cpp knows no other


def _extras(config: Settings) -> Extras:
    count, key = layer_count(config), "no_rope_layers"
    if config.get(key) is None:
        key = "no_rope_layer_interval"
        unrotated = with_period(config.count(key), count)
    else:
        unrotated = [not rotates for rotates in config.typed(key, list)[:count]]
    if unrotated != with_period(_PERIOD, count):
        raise config.wrong(key, "such that just every fourth layer lacks rope, for llama.cpp")
    return rope_settings(config, "linear", "yarn")


_TABLE = llama_table(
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
FAMILIES = [
    Family(
        architecture="smollm3",
        model_types=("smollm3",),
        extras=_extras,
        table=_TABLE | {"rope": False},
        finish=with_context_in_window,
        norm_before=PRE_NORM,
        matrices_before=FEED_FORWARD,
        can_lose_heads=lambda model: True,
        layer_patterns=(LayerPattern("no rotary positions", _PERIOD),),
    )
]

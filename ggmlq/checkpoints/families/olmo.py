"""OLMo 2 and 3, which normalise what each block puts out, and not what it takes in."""

import math

from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.layer_kinds import FULL, SLIDING, WINDOW_KEY, window_metadata
from ..parts.rope import (
    log,
    rope_kind,
    rope_of_layers,
    rope_section,
    rope_settings,
    with_rope_section,
)
from ..parts.tables import module, varied, with_own_output
from .llama import llama_table, require_usual_head_size, whole_norm_rules


class Olmo2(Family):
    architecture = "olmo2"

    @property
    def table(self) -> Table:
        table = llama_table(
            reorder=False,
            requires={"attention_bias": [False]},
            rms_norm_eps=1e-5,
            max_position_embeddings=2048,
        )
        after = "model.layers.{n}.post_feedforward_layernorm"
        return varied(
            table | {"rope": False},
            changes={"attn_norm": None, "ffn_norm": {"to": "blk.{n}.post_attention_norm.weight"}},
            rules=[*whole_norm_rules(), module(after, "blk.{n}.post_ffw_norm", "hidden_size")],
        )

    def extras(self, config: Settings) -> Extras:
        require_usual_head_size(config)
        # The window of 0 tells a layer edit that all layers are alike.
        return Extras(_rope(config) | {WINDOW_KEY: Value.of(Kind.U32, 0)}, [])

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        return with_own_output(model)


class Olmo3(Olmo2):
    """Most of OLMo 3's layers have a sliding window, and only the others scale their rope."""

    @property
    def table(self) -> Table:
        table = varied(super().table, metadata={WINDOW_KEY: "sliding_window"})
        table["defaults"] |= {"sliding_window": 4096, "rope_theta": 500_000}
        return table

    def extras(self, config: Settings) -> Extras:
        require_usual_head_size(config)
        values = window_metadata(config, 4, 4)
        if config.section("rope_parameters").get(FULL) is None:  # One section serves both kinds.
            return Extras(values | _rope(config), [])
        base = config.positive("rope_theta")
        full = rope_of_layers(config, FULL, base)
        if added := config.section("rope_scaling").values:  # transformers lays it over the section.
            full = with_rope_section(full, {**rope_section(full).values, **added})
        values |= _rope(full)
        sliding = rope_settings(rope_of_layers(config, SLIDING, base), "default").values
        if sliding["rope.freq_base"] != values["rope.freq_base"]:
            raise config.wrong("rope_parameters", "of one rope_theta in all layers for llama.cpp")
        return Extras(values, [])


def _rope(config: Settings) -> dict[str, Value]:
    """Returns the rope's metadata. OLMo 3 spells out YaRN's usual attention_factor."""
    rope = rope_section(config)
    if rope_kind(config) == "yarn":
        usual = 1 + log(rope.positive("factor")) / 10
        if math.isclose(rope.number("attention_factor", usual), usual, rel_tol=1e-6):
            config = with_rope_section(config, {**rope.values, "attention_factor": None})
    return rope_settings(config, "linear", "yarn").values

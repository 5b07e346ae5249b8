"""Gemma 2, Gemma 3 and EmbeddingGemma."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...runtimes.layer_rules import (
    QUERY_SCALE_KEY,
    gemma_divisor,
)
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Step, Table
from ..parts.layer_kinds import FULL, SLIDING, WINDOW_KEY, layer_count, window_metadata
from ..parts.rope import rope_of_layers, rope_settings
from ..parts.tables import PLUS_ONE, module, require_tied_output, stated_scale, varied
from .llama import llama_table

_NORMS = ("output_norm", "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
_BIDIRECTIONAL = "use_bidirectional_attention"


@dataclass(frozen=True)
class _Gemma(Family):
    """llama.cpp takes no scale for Gemma's attention, so the queries make up any difference."""

    stated_query_scale: float | None = None  # A converted file has this in place of a config.

    def for_file(self, model: LazyModel) -> Family | None:
        return replace(self, stated_query_scale=stated_scale(model, QUERY_SCALE_KEY))

    def _query_scale(self, config: Settings) -> float:
        if self.stated_query_scale is not None:
            return self.stated_query_scale
        sizes = map(config.count, ("hidden_size", "num_attention_heads", "head_dim"))
        divisor = gemma_divisor(self.architecture, layer_count(config), *sizes)
        # It is rounded as a file stores it, so that both ways back give the same weights.
        return float(np.float32(math.sqrt(divisor / config.positive("query_pre_attn_scalar"))))

    def _scale_metadata(self, config: Settings) -> dict[str, Value]:
        scale = self._query_scale(config)
        return {} if scale == 1 else {QUERY_SCALE_KEY: Value.of(Kind.F32, scale)}

    def _table(self, *, head_norms: bool, **defaults: Any) -> Table:
        table = gemma_table(
            head_norms=head_norms, sliding_window=4096, query_pre_attn_scalar=256, **defaults
        )
        scaling = Step(
            lambda tensor, config: views.scaled(tensor, self._query_scale(config)),
            lambda tensor, config: views.scaled(tensor, 1 / self._query_scale(config)),
        )
        changes: dict[str, Table] = {norm: {"steps": [PLUS_ONE]} for norm in _NORMS}
        if head_norms:
            changes["attn_q_norm"] = {"steps": [PLUS_ONE, scaling]}
            changes["attn_k_norm"] = {"steps": [PLUS_ONE]}
        else:
            changes["attn_q"] = {"steps": [scaling]}
        return varied(table, changes=changes)


class Gemma2(_Gemma):
    architecture = "gemma2"

    @property
    def table(self) -> Table:
        return self._table(
            head_norms=False,
            vocab_size=256000,
            max_position_embeddings=8192,
            attn_logit_softcapping=50,
            final_logit_softcapping=30,
        )

    def extras(self, config: Settings) -> Extras:
        values = rope_settings(config, "linear").values | window_metadata(config, 2, 2)
        if WINDOW_KEY in values:
            raise config.wrong("layer_types", f"partly {SLIDING} for llama.cpp")
        for key in ("attn_logit_softcapping", "final_logit_softcapping"):
            if config.values.get(key, 0) is None:
                raise config.error(f"{config.name(key)} is null, but llama.cpp always caps Gemma 2")
            values[key] = Value.of(Kind.F32, config.positive(key))
        return Extras(self._scale_metadata(config) | values, [])

    def check(self, model: LazyModel) -> None:
        require_tied_output(model, "Gemma 2")


class Gemma3(_Gemma):
    architecture = "gemma3"

    @property
    def table(self) -> Table:
        return self._table(
            head_norms=True,
            vocab_size=262208,
            max_position_embeddings=131072,
            rope_theta=1_000_000,
            rope_local_base_freq=10_000,
            sliding_window_pattern=6,
        )

    @property
    def other_forms(self) -> tuple[Family, ...]:
        return (EmbeddingGemma(),)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Family:
        return EmbeddingGemma() if checkpoint.config.get(_BIDIRECTIONAL) is True else self

    def extras(self, config: Settings) -> Extras:
        if config.get("attn_logit_softcapping") is not None:
            raise config.wrong("attn_logit_softcapping", "null for llama.cpp")
        full = rope_of_layers(config, FULL, config.positive("rope_theta"))
        if config.get("rope_scaling"):
            full = full.changed(rope_scaling=config.get("rope_scaling"))
        sliding = rope_of_layers(config, SLIDING, config.positive("rope_local_base_freq"))
        values = rope_settings(full, "linear").values
        values["rope.freq_base_swa"] = rope_settings(sliding, "default").values["rope.freq_base"]
        values |= window_metadata(config, config.count("sliding_window_pattern"), 6)
        if config.get("final_logit_softcapping"):
            values |= final_cap(config)
        return Extras(self._scale_metadata(config) | values, [])


class EmbeddingGemma(Gemma3):
    architecture = "gemma-embedding"

    @property
    def table(self) -> Table:
        table = super().table
        return table | {"requires": table["requires"] | {_BIDIRECTIONAL: [True]}}

    def extras(self, config: Settings) -> Extras:
        extras = super().extras(config)
        if WINDOW_KEY in extras.values:
            raise config.wrong("layer_types", f"partly {SLIDING} for llama.cpp")
        return extras


def gemma_table(*, head_norms: bool, **defaults: Any) -> Table:
    """Returns Llama's table, with a norm after each block as well as before it."""
    usual: Table = {
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256,
        "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True,
    }  # fmt: skip
    table = llama_table(reorder=False, head_norms=head_norms, **usual | defaults)
    requires = {
        "hidden_activation": ["gelu_pytorch_tanh", "gelu_new"],
        "attention_bias": [False],
        _BIDIRECTIONAL: [False, "vision"],
    }
    layer = "model.layers.{n}"
    return varied(
        table | {"requires": requires, "rope": False},
        changes={"ffn_norm": {"to": "blk.{n}.post_attention_norm.weight"}},
        rules=[
            module(f"{layer}.pre_feedforward_layernorm", "blk.{n}.ffn_norm", "hidden_size"),
            module(f"{layer}.post_feedforward_layernorm", "blk.{n}.post_ffw_norm", "hidden_size"),
        ],
        metadata={WINDOW_KEY: "sliding_window"},
    )


def final_cap(config: Settings) -> dict[str, Value]:
    """Returns the metadata that caps the logits, where zero means no cap."""
    cap = config.number("final_logit_softcapping", 0)
    return {"final_logit_softcapping": Value.of(Kind.F32, cap)}

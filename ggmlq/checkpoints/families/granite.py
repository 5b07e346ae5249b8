"""Granite 3 and 4, with or without experts, and the hybrids of Granite 4, which have Mamba 2."""

import re
from dataclasses import dataclass

from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import (
    LAYER,
    check_expert_counts,
    routed_rules,
    stacked_experts,
    with_feed_forward,
)
from ..parts.layer_kinds import FULL, LINEAR, layer_count
from ..parts.recurrent import KEY_HEADS, check_mamba2, mamba2_table, size_by_layer, where
from ..parts.tables import module, picked, varied
from .llama import Llama, llama_table

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_COUNT, _SHARED = "num_local_experts", "shared_intermediate_size"
_POSITIONS = "position_embedding_type"
_ATTENTION_KINDS, _MAMBA_KINDS = {"attention", FULL}, {"mamba", LINEAR}
_MAMBA_SIZES = {
    "inner": "mamba_expand * hidden_size", "heads": "mamba_n_heads", "groups": "mamba_n_groups",
    "kernel": "mamba_d_conv",
}  # fmt: skip
_DEFAULTS: Table = {
    "max_position_embeddings": 2048, _COUNT: 8, "num_experts_per_tok": 2, _SHARED: 1024,
    "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
    "mamba_expand": 2,
}  # fmt: skip
# The published names of the experts' parts, then those of transformers 5, as the table has them.
_EXPERTS_NAMES = {
    ".block_sparse_moe.input_linear.weight": ".mlp.experts.gate_up_proj",
    ".block_sparse_moe.output_linear.weight": ".mlp.experts.down_proj",
    ".block_sparse_moe.router.layer": ".mlp.gate",
    ".block_sparse_moe.router": ".mlp.gate",
    ".block_sparse_moe.experts": ".mlp.experts",
}


class Granite(Llama):
    architecture = "granite"

    def extras(self, config: Settings) -> Extras:
        # llama.cpp takes zero for absent, so they must be positive.
        numbers = {key: config.positive(name, 1) for key, name in _MULTIPLIERS.items()}
        return Extras({key: Value.of(Kind.F32, number) for key, number in numbers.items()}, [])


@dataclass(frozen=True)
class GraniteMoe(Granite):
    routed: bool = True  # It has routed experts.
    shared: bool = False  # It has a feed-forward block that every token passes.

    architecture = "granitemoe"

    @property
    def table(self) -> Table:
        rules: list[Table] = []
        metadata: Table = {}
        if self.routed:
            rules += routed_rules(_COUNT, "intermediate_size")
            metadata |= {"expert_count": _COUNT, "expert_used_count": "num_experts_per_tok"}
        if self.shared:
            rules += _shared_rules("_shexp" if self.routed else "")
            metadata[f"{'expert_shared_' if self.routed else ''}feed_forward_length"] = _SHARED
        table = llama_table(qkv_bias="attention_bias", output_bias="attention_bias", **_DEFAULTS)
        return with_feed_forward(table, rules, metadata)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Family:
        return GraniteMoe(shared=self.shared and bool(checkpoint.config.get(_SHARED)))

    def extras(self, config: Settings) -> Extras:
        if self.routed:
            check_expert_counts(config, _COUNT)
        return super().extras(config)

    def rename(self, name: str) -> str:
        for theirs, ours in _EXPERTS_NAMES.items():
            name = name.replace(theirs, ours)
        return name

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return stacked_experts(stored, checkpoint)

    def for_file(self, model: LazyModel) -> Family | None:
        routed = model.count_setting("expert_count") > 0
        shared = not routed or model.count_setting("expert_shared_feed_forward_length") > 0
        return type(self)(routed, shared)

    def stored_name(self, name: str, model: LazyModel) -> str:
        name = re.sub(r"\.mlp\.experts\.0\.(gate|up)_proj\.", ".mlp.input_linear.", name)
        name = name.replace(".mlp.experts.0.down_proj.", ".mlp.output_linear.")
        name = name.replace(".mlp.gate.", ".mlp.router.layer.")
        return name.replace(".mlp.", ".block_sparse_moe.")


@dataclass(frozen=True)
class Granite4(GraniteMoe):
    """The model type of all of Granite 4. This form has neither experts nor Mamba layers."""

    routed: bool = False
    shared: bool = True

    architecture = "granite"

    @property
    def other_forms(self) -> tuple[Family, ...]:
        return (GraniteHybrid(),)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Family:
        config = checkpoint.config
        routed = config.get(_COUNT, _DEFAULTS[_COUNT]) != 0
        if not set(_kinds(config)) <= _ATTENTION_KINDS:
            return GraniteHybrid(routed)
        if routed and config.get(_POSITIONS) != "rope":
            raise config.wrong(_POSITIONS, '"rope" for llama.cpp, with experts and without Mamba')
        return GraniteMoe(shared=True) if routed else self

    def extras(self, config: Settings) -> Extras:
        rotates = Value.of(Kind.BOOL, config.get(_POSITIONS) == "rope")
        return Extras(super().extras(config).values | {"rope.scaling.finetuned": rotates}, [])

    def for_file(self, model: LazyModel) -> Family | None:
        # llama.cpp's converter writes this switch for no earlier Granite.
        has_switch = f"{self.architecture}.rope.scaling.finetuned" in model.metadata
        return super().for_file(model) if has_switch else None


class GraniteHybrid(Granite4):
    architecture = "granitehybrid"

    @property
    def table(self) -> Table:
        rules, metadata = mamba2_table(f"{LAYER}.mamba", state="mamba_d_state", **_MAMBA_SIZES)
        attention = ["attn_q", "attn_k", "attn_v", "attn_output"]
        table = varied(
            super().table,
            changes={part: {"in_layers": _attends} for part in attention},
            rules=where(lambda config, layer: not _attends(config, layer), rules),
            metadata=metadata,
        )
        table["requires"] |= {
            "mamba_expand": [2],
            "mamba_conv_bias": [True],
            "mamba_proj_bias": [False],
        }
        return table

    def extras(self, config: Settings) -> Extras:
        kinds, count = _kinds(config), layer_count(config)
        known = set(kinds) <= _ATTENTION_KINDS | _MAMBA_KINDS
        if len(kinds) != count or not known or _ATTENTION_KINDS.isdisjoint(kinds):
            raise config.wrong(
                "layer_types", f"mamba or attention for each of {count} layers, with some attention"
            )
        check_mamba2(config, **_MAMBA_SIZES)
        key_heads = size_by_layer(config, "num_key_value_heads", _attends)
        return Extras(super().extras(config).values | {KEY_HEADS: key_heads}, [])


def _kinds(config: Settings) -> list[str]:
    return config.strings("layer_types", config.get("layers_block_type", ["mamba"]))


def _attends(config: Settings, layer: int) -> bool:
    return not _ATTENTION_KINDS.isdisjoint(_kinds(config)[layer : layer + 1])


def _shared_rules(ending: str) -> list[Table]:
    block, width = f"{LAYER}.shared_mlp", "hidden_size"
    return [
        module(f"{block}.input_linear", f"blk.{{n}}.ffn_gate{ending}", _SHARED, width,
               steps=[picked(lambda config: (2, [0]))]),
        module(f"{block}.input_linear", f"blk.{{n}}.ffn_up{ending}", _SHARED, width,
               steps=[picked(lambda config: (2, [1]))]),
        module(f"{block}.output_linear", f"blk.{{n}}.ffn_down{ending}", width, _SHARED),
    ]  # fmt: skip

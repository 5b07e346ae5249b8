"""Nemotron-H, Nemotron Nano 2 and Nemotron 3, where each layer is one block of one kind.

The kinds are Mamba 2, attention without positions, and a feed-forward block or experts.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import LAYER, check_expert_counts, expert_groups, stacked_experts
from ..parts.recurrent import (
    KEY_HEADS,
    LayerTest,
    check_mamba2,
    mamba2_table,
    size_by_layer,
    where,
    without_prediction_head,
)
from ..parts.tables import module

_WIDTH, _MIXER = "hidden_size", f"{LAYER}.mixer"
_PATTERN, _KINDS = "hybrid_override_pattern", "layers_block_type"
_MAMBA, _ATTENTION, _DENSE, _EXPERTS = "M*-E"
_LETTERS = {
    "mamba": _MAMBA, "linear_attention": _MAMBA, "attention": _ATTENTION,
    "full_attention": _ATTENTION, "mlp": _DENSE, "moe": _EXPERTS,
}  # fmt: skip
_SIZES = {
    "inner": "mamba_num_heads * mamba_head_dim", "heads": "mamba_num_heads", "groups": "n_groups",
    "kernel": "conv_kernel",
}  # fmt: skip
_OLD_KEYS = {
    "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit", "mamba_conv_bias": "use_conv_bias",
}  # fmt: skip
_DEFAULTS: Table = {
    "vocab_size": 131072, _WIDTH: 4096, "num_attention_heads": 32, "num_key_value_heads": 8,
    "head_dim": "attention_head_dim", "attention_head_dim": 128, "max_position_embeddings": 4096,
    "intermediate_size": 21504, "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64,
    "n_groups": 8, "conv_kernel": 4, "layer_norm_epsilon": 1e-5, "n_routed_experts": 8,
    "num_experts_per_tok": 2, "moe_intermediate_size": 7688, "moe_latent_size": _WIDTH,
    "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1, "n_group": 1,
    "topk_group": 1,
}  # fmt: skip
_REQUIRES: Table = {
    "mlp_hidden_act": ["relu2"], "mamba_hidden_act": ["silu", "swish"], "use_conv_bias": [True],
    "use_bias": [False], "attention_bias": [False], "sliding_window": [None],
}  # fmt: skip


class NemotronH(Family):
    architecture = "nemotron_h"

    @property
    def table(self) -> Table:
        rules = _feed_forward_rules(_MIXER, "", "intermediate_size", _WIDTH, bias="mlp_bias")
        return _table(where(_is(_DENSE), rules), {"feed_forward_length": "intermediate_size"})

    @property
    def other_forms(self) -> tuple[Family, ...]:
        return (NemotronHMoe(),)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Family:
        if _EXPERTS not in _pattern(checkpoint.config):
            return self
        return NemotronHMoe(latent=checkpoint.config.get("moe_latent_size") is not None)

    def configure(self, checkpoint: Checkpoint) -> Settings:
        config, pattern = checkpoint.config, _pattern(checkpoint.config)
        renamed = {new: config.get(old) for old, new in _OLD_KEYS.items() if old in config.values}
        return config.changed(**renamed, **{_PATTERN: pattern}, num_hidden_layers=len(pattern))

    def extras(self, config: Settings) -> Extras:
        check_mamba2(config, **_SIZES)
        kinds = set(config.typed(_PATTERN, str))
        if not kinds >= {_MAMBA, _ATTENTION} or kinds >= {_DENSE, _EXPERTS}:
            raise config.error(
                "llama.cpp needs layers of Mamba and of attention, and takes either plain "
                "feed-forward blocks or experts, not both"
            )
        inner = "moe_intermediate_size" if _EXPERTS in kinds else "intermediate_size"
        values = {
            KEY_HEADS: size_by_layer(config, "num_key_value_heads", _is(_ATTENTION)),
            "feed_forward_length": size_by_layer(config, inner, _is(_DENSE + _EXPERTS)),
        }
        return Extras(values, [])

    def rename(self, name: str) -> str:
        name = re.sub(r"^backbone\.", "model.", name)
        name = re.sub(r"^model\.embedding\.", "model.embeddings.", name)
        return f"{name}.weight" if name.endswith(".experts.up_proj") else name

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return stacked_experts(without_prediction_head(stored), checkpoint)

    def stored_name(self, name: str, model: LazyModel) -> str:
        return re.sub(r"^model\.", "backbone.", name)

    def config_changes(
        self, config: Settings, changes: dict[str, Any], layers: Sequence[int]
    ) -> dict[str, Any]:
        if not layers:
            return changes
        pattern = config.typed(_PATTERN, str)
        return changes | {_PATTERN: "".join(pattern[layer] for layer in layers)}


@dataclass(frozen=True)
class NemotronHMoe(NemotronH):
    latent: bool = False  # The routed experts work on a narrower projection of their input.

    architecture = "nemotron_h_moe"

    @property
    def table(self) -> Table:
        count, inner, latent = "n_routed_experts", "moe_intermediate_size", "moe_latent_size"
        shared = "moe_shared_expert_intermediate_size"
        rules = [
            module(f"{_MIXER}.gate", "blk.{n}.ffn_gate_inp", count, _WIDTH, float32=True),
            {"from": f"{_MIXER}.gate.e_score_correction_bias", "to": "blk.{n}.exp_probs_b.bias",
             "shape": [count]},
            *_feed_forward_rules(f"{_MIXER}.experts", "_exps", inner, latent, count),
            *_feed_forward_rules(f"{_MIXER}.shared_experts", "_shexp", shared, _WIDTH),
        ]  # fmt: skip
        metadata = {
            "expert_count": count,
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": inner,
            "expert_shared_count": 1,
            "expert_shared_feed_forward_length": shared,
            "expert_weights_scale": {"float": "routed_scaling_factor"},
        }
        if self.latent:
            rules += [
                module(f"{_MIXER}.fc1_latent_proj", "blk.{n}.ffn_latent_down", latent, _WIDTH),
                module(f"{_MIXER}.fc2_latent_proj", "blk.{n}.ffn_latent_up", _WIDTH, latent),
            ]
            metadata[latent] = latent
        table = _table(where(_is(_EXPERTS), rules), metadata)
        return table | {"requires": _REQUIRES | {"mlp_bias": [False]}}

    def extras(self, config: Settings) -> Extras:
        check_expert_counts(config, "n_routed_experts")
        config.positive("routed_scaling_factor")  # llama.cpp would take 0 for 1.
        groups, used = expert_groups(config)
        values = {
            "expert_weights_norm": Value.of(Kind.BOOL, config.flag("norm_topk_prob", True)),
            "expert_group_count": Value.of(Kind.U32, groups),
            "expert_group_used_count": Value.of(Kind.U32, used),
        }
        return Extras(super().extras(config).values | values, [])

    def for_file(self, model: LazyModel) -> Family:
        return NemotronHMoe(latent=model.count_setting("moe_latent_size") > 0)


def _pattern(config: Settings) -> str:
    """Returns a letter for each layer, from whichever key transformers would take them."""
    key = next((key for key in ("layer_types", _KINDS) if config.get(key) is not None), _PATTERN)
    if key == _PATTERN:
        pattern = config.typed(key, str)
    else:
        pattern = "".join(_LETTERS.get(kind, "?") for kind in config.strings(key))
    if not pattern or not set(pattern) <= set(_LETTERS.values()):
        kinds = dict.fromkeys(_LETTERS.values()) if key == _PATTERN else _LETTERS
        raise config.wrong(key, f"made of {', '.join(kinds)}")
    return pattern


def _is(letters: str) -> LayerTest:
    return lambda config, layer: config.typed(_PATTERN, str)[layer] in letters


def _feed_forward_rules(
    source: str, ending: str, inner: str, width: str, *experts: str, **operations: Any
) -> list[Table]:
    shapes = {"up": (inner, width), "down": (width, inner)}
    return [
        module(f"{source}.{x}_proj", f"blk.{{n}}.ffn_{x}{ending}", *experts, *shape, **operations)
        for x, shape in shapes.items()
    ]


def _table(feed_forward: list[Table], metadata: Table) -> Table:
    mamba, of_mamba = mamba2_table(_MIXER, state="ssm_state_size", **_SIZES)
    heads, kv_heads = "num_attention_heads", "num_key_value_heads"
    queries, keys = f"{heads} * head_dim", f"{kv_heads} * head_dim"
    # Nothing rotates, but llama.cpp's converter reorders the rows, and adapters must fit its files.
    attention = [
        module(f"{_MIXER}.q_proj", "blk.{n}.attn_q", queries, _WIDTH, rotary=heads),
        module(f"{_MIXER}.k_proj", "blk.{n}.attn_k", keys, _WIDTH, rotary=kv_heads),
        module(f"{_MIXER}.v_proj", "blk.{n}.attn_v", keys, _WIDTH),
        module(f"{_MIXER}.o_proj", "blk.{n}.attn_output", _WIDTH, queries),
    ]
    return {
        "optional_prefix": "model.",
        "layers": "num_hidden_layers",
        "defaults": _DEFAULTS,
        "requires": _REQUIRES,
        "metadata": {
            "block_count": "num_hidden_layers",
            "context_length": "max_position_embeddings",
            "embedding_length": _WIDTH,
            "attention.head_count": heads,
            KEY_HEADS: kv_heads,
            "attention.key_length": "head_dim",
            "attention.value_length": "head_dim",
            "attention.layer_norm_epsilon": {"float": "layer_norm_epsilon"},
            "attention.layer_norm_rms_epsilon": {"float": "layer_norm_epsilon"},
            "vocab_size": "vocab_size",
            **of_mamba,
            **metadata,
        },
        "tensors": [
            module("model.embeddings", "token_embd", "vocab_size", _WIDTH),
            module("lm_head", "output", "vocab_size", _WIDTH, tied_to="model.embeddings.weight"),
            module("model.norm_f", "output_norm", _WIDTH),
            module(f"{LAYER}.norm", "blk.{n}.attn_norm", _WIDTH),
            *where(_is(_MAMBA), mamba),
            *where(_is(_ATTENTION), attention),
            *feed_forward,
        ],
    }

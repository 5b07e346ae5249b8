"""LFM2 and LFM2.5, with or without experts: gated short convolutions, and attention in between."""

from collections.abc import Sequence
from typing import Any

from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import (
    LAYER,
    check_expert_counts,
    feed_forward_rules,
    named_projections,
    numbered_projections,
    stacked_experts,
)
from ..parts.layer_kinds import FULL, full_attention, layer_count
from ..parts.recurrent import KERNEL, KEY_HEADS, size_by_layer, where
from ..parts.rope import rope_settings
from ..parts.tables import module, varied
from ..tokenizers.vocabulary import TokenizerQuirks
from .llama import llama_table, require_usual_head_size

_WIDTH, _INNER, _CONVOLUTION = "hidden_size", "intermediate_size", "conv"
_FEED_FORWARD = f"{LAYER}.feed_forward"
_SOURCES = {
    "attn_norm": "operator_norm", "ffn_norm": "ffn_norm", "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm", "attn_k_norm": "self_attn.k_layernorm",
    "ffn_gate": "feed_forward.w1", "ffn_down": "feed_forward.w2", "ffn_up": "feed_forward.w3",
}  # fmt: skip
_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output", "attn_q_norm", "attn_k_norm")
_DEFAULTS: Table = {
    "vocab_size": 65536, _WIDTH: 2560, _INNER: 12288, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128000,
    "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3, "tie_word_embeddings": True,
}  # fmt: skip
_EXPERTS_DEFAULTS: Table = {
    _WIDTH: 2048, _INNER: 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2,
    "num_experts": 32, "num_experts_per_tok": 4,
}  # fmt: skip


class Lfm2(Family):
    architecture = "lfm2"
    tokenizer = TokenizerQuirks(renames={"llama-bpe": "lfm2"})

    @property
    def table(self) -> Table:
        changes: dict[str, Table] = {
            part: {"from": f"{LAYER}.{source}.weight"} for part, source in _SOURCES.items()
        }
        for part in _ATTENTION:
            changes[part] = changes.get(part, {}) | {"in_layers": _attends}
        changes["output_norm"] = {
            "from": "model.embedding_norm.weight",
            "to": "token_embd_norm.weight",
        }
        source, target = f"{LAYER}.conv", "blk.{n}.shortconv"
        convolution = [
            module(f"{source}.in_proj", f"{target}.in_proj", f"3 * {_WIDTH}", _WIDTH),
            module(f"{source}.conv", f"{target}.conv", _WIDTH, "conv_L_cache", steps=[KERNEL],
                   float32=True),
            module(f"{source}.out_proj", f"{target}.out_proj", _WIDTH, _WIDTH),
        ]  # fmt: skip
        table = llama_table(reorder=False, head_norms=True, **_DEFAULTS)
        return varied(
            table | {"rope": False, "requires": {"conv_bias": [False]}},
            changes=changes,
            rules=where(lambda config, layer: not _attends(config, layer), convolution),
            metadata={
                "attention.layer_norm_rms_epsilon": {"float": "norm_eps"},
                "shortconv.l_cache": "conv_L_cache",
            },
        )

    def configure(self, checkpoint: Checkpoint) -> Settings:
        config = _with_new_names(checkpoint.config)
        size = config.count(_INNER if config.get("block_ff_dim") is None else "block_ff_dim")
        if config.flag("block_auto_adjust_ff_dim", True):
            size = 2 * size // 3
            if config.values.get("block_ffn_dim_multiplier", 1) is not None:
                multiple = max(int(config.positive("block_multiple_of", 256)), 1)
                size = int(config.positive("block_ffn_dim_multiplier", 1) * size)
                size = -(-size // multiple) * multiple
        return config.changed(intermediate_size=size)

    def extras(self, config: Settings) -> Extras:
        if len(set(full_attention(config, _CONVOLUTION, 1))) == 1:
            raise config.error(f"the layers are alike, but llama.cpp needs both conv and {FULL}")
        require_usual_head_size(config)
        config.count("conv_L_cache", least=2)
        values = rope_settings(config, "linear", "yarn").values
        values[KEY_HEADS] = size_by_layer(config, "num_key_value_heads", _attends)
        return Extras(values, [])

    def check_runnable(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        if any("Bidirectional" in name for name in config.strings("architectures", [])):
            raise config.error(
                "architectures names an encoder, and ggmlq converts only the causal LFM2. Convert "
                "it with llama.cpp's convert_hf_to_gguf.py, and give ggmlq that file"
            )

    def config_changes(
        self, config: Settings, changes: dict[str, Any], layers: Sequence[int]
    ) -> dict[str, Any]:
        if layers:
            kinds = config.strings("layer_types")
            changes = changes | {"layer_types": [kinds[layer] for layer in layers]}
            if config.get("full_attn_idxs") is not None:
                changes["full_attn_idxs"] = [
                    n for n, old in enumerate(layers) if kinds[old] == FULL
                ]
        if "tie_word_embeddings" in changes:
            changes = changes | {"tie_embedding": False}
        if _INNER in changes:
            changes = changes | {"block_ff_dim": changes[_INNER], "block_auto_adjust_ff_dim": False}
        return changes


class Lfm2Moe(Lfm2):
    architecture = "lfm2moe"

    @property
    def table(self) -> Table:
        count, inner = "num_experts", "moe_intermediate_size"
        routed = [
            module(f"{_FEED_FORWARD}.gate", "blk.{n}.ffn_gate_inp", count, _WIDTH, float32=True),
            {"from": f"{_FEED_FORWARD}.expert_bias", "to": "blk.{n}.exp_probs_b.bias",
             "shape": [count]},
            *feed_forward_rules(f"{_FEED_FORWARD}.experts", "_exps", inner, count),
        ]  # fmt: skip
        table = varied(
            super().table,
            changes={f"ffn_{x}": {"in_layers": _is_dense} for x in ("gate", "up", "down")},
            rules=where(lambda config, layer: not _is_dense(config, layer), routed),
            metadata={
                "expert_count": count,
                "expert_used_count": "num_experts_per_tok",
                "expert_feed_forward_length": inner,
                "expert_gating_func": 2,  # a sigmoid
            },
        )
        table["defaults"] |= _EXPERTS_DEFAULTS
        table["requires"] |= {
            "norm_topk_prob": [True],
            "use_expert_bias": [True],
            "routed_scaling_factor": [1],
        }
        return table

    def configure(self, checkpoint: Checkpoint) -> Settings:
        return _with_new_names(checkpoint.config, _EXPERTS_DEFAULTS)

    def extras(self, config: Settings) -> Extras:
        check_expert_counts(config, "num_experts")
        dense = config.count("num_dense_layers", least=0, most=layer_count(config))
        values = {"leading_dense_block_count": Value.of(Kind.U32, dense)}
        return Extras(super().extras(config).values | values, [])

    def rename(self, name: str) -> str:
        return named_projections(name)

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return stacked_experts(stored, checkpoint)

    def stored_name(self, name: str, model: LazyModel) -> str:
        return numbered_projections(name)


def _with_new_names(stated: Settings, defaults: Table | None = None) -> Settings:
    """Returns the config with its defaults, and with the keys that replaced the first LFM2's."""
    config = Settings(stated.values, stated.origin, _DEFAULTS | (defaults or {}), stated.path)
    if config.get("tie_embedding") is not None:
        config = config.changed(tie_word_embeddings=config.flag("tie_embedding"))
    if config.get("layer_types") is None:
        layers = range(layer_count(config))
        full = layers if config.get("full_attn_idxs") is None else config.indices("full_attn_idxs")
        config = config.changed(layer_types=[FULL if n in full else _CONVOLUTION for n in layers])
    return config


def _attends(config: Settings, layer: int) -> bool:
    return config.strings("layer_types")[layer : layer + 1] == [FULL]


def _is_dense(config: Settings, layer: int) -> bool:
    return layer < config.count("num_dense_layers", least=0)

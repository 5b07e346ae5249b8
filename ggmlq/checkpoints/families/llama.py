"""Llama and Mistral, and the table that their many relatives vary."""

from typing import Any

from ...settings import Settings
from ..family import Checkpoint, Family, Table
from ..parts.tables import module, with_defaults

# Multimodal checkpoints leave out whatever equals transformers' defaults.
_USUAL_SIZES = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32,
}  # fmt: skip
_MISTRAL_SIZES = {
    "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072
}  # fmt: skip


class Llama(Family):
    architecture = "llama"
    usual_sizes = _USUAL_SIZES

    @property
    def table(self) -> Table:
        return llama_table(
            qkv_bias="attention_bias",
            output_bias="attention_bias",
            mlp_bias="mlp_bias",
            max_position_embeddings=2048,
        )

    def configure(self, checkpoint: Checkpoint) -> Settings:
        config = checkpoint.config  # which has a path if it is a section of a multimodal one
        return with_defaults(config, self.usual_sizes) if config.path else config


class Mistral(Llama):
    lacks_window = True
    usual_sizes = _USUAL_SIZES | _MISTRAL_SIZES

    @property
    def table(self) -> Table:
        return llama_table()


def llama_table(
    *,
    reorder: bool = True,
    qkv_bias: bool | str = False,
    output_bias: bool | str = False,
    mlp_bias: bool | str = False,
    head_norms: bool = False,
    requires: Table | None = None,
    **defaults: Any,
) -> Table:
    """Returns the table of a decoder like Llama. A bias is a flag, or the config's key for one.

    Without `reorder`, llama.cpp must rotate the architecture's rows as transformers does.
    """
    layer, width, inner = "model.layers.{n}", "hidden_size", "intermediate_size"
    heads, kv_heads = "num_attention_heads", "num_key_value_heads"
    queries, keys = f"{heads} * head_dim", f"{kv_heads} * head_dim"
    attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    norms = [module(f"{attention}.{x}_norm", f"blk.{{n}}.attn_{x}_norm", "head_dim") for x in "qk"]
    return {
        "optional_prefix": "model.",
        "layers": "num_hidden_layers",
        "rope": True,
        "defaults": {kv_heads: heads, "head_dim": f"{width} / {heads}", "rms_norm_eps": 1e-6}
        | defaults,
        "requires": {"hidden_act": ["silu", "swish"], **(requires or {})},
        "metadata": {
            "block_count": "num_hidden_layers",
            "context_length": "max_position_embeddings",
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.key_length": "head_dim",
            "attention.value_length": "head_dim",
            "attention.layer_norm_rms_epsilon": {"float": "rms_norm_eps"},
            "rope.dimension_count": "head_dim",
            "vocab_size": "vocab_size",
        },
        "tensors": [
            module("model.embed_tokens", "token_embd", "vocab_size", width),
            module("lm_head", "output", "vocab_size", width, tied_to="model.embed_tokens.weight"),
            module("model.norm", "output_norm", width),
            module(f"{layer}.input_layernorm", "blk.{n}.attn_norm", width),
            module(f"{layer}.post_attention_layernorm", "blk.{n}.ffn_norm", width),
            module(f"{attention}.q_proj", "blk.{n}.attn_q", queries, width, bias=qkv_bias,
                    rotary=heads if reorder else None),
            module(f"{attention}.k_proj", "blk.{n}.attn_k", keys, width, bias=qkv_bias,
                    rotary=kv_heads if reorder else None),
            module(f"{attention}.v_proj", "blk.{n}.attn_v", keys, width, bias=qkv_bias),
            module(f"{attention}.o_proj", "blk.{n}.attn_output", width, queries, bias=output_bias),
            module(f"{mlp}.gate_proj", "blk.{n}.ffn_gate", inner, width, bias=mlp_bias),
            module(f"{mlp}.up_proj", "blk.{n}.ffn_up", inner, width, bias=mlp_bias),
            module(f"{mlp}.down_proj", "blk.{n}.ffn_down", width, inner, bias=mlp_bias),
            *(norms if head_norms else []),
            {"from": "*.rotary_emb.inv_freq", "drop": True},
        ],
    }  # fmt: skip


def whole_norm_rules() -> list[Table]:
    """Returns the rules for norms of the queries and the keys that span all heads."""
    attention = "model.layers.{n}.self_attn"
    return [
        module(f"{attention}.{x}_norm", f"blk.{{n}}.attn_{x}_norm", f"{heads} * head_dim")
        for x, heads in (("q", "num_attention_heads"), ("k", "num_key_value_heads"))
    ]


def require_usual_head_size(config: Settings) -> None:
    """Refuses heads that do not add up to the model's width, which some architectures assume."""
    if config.count("head_dim * num_attention_heads") != config.count("hidden_size"):
        raise config.wrong("head_dim", "hidden_size / num_attention_heads for llama.cpp")

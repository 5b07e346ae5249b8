"""Llama and Mistral, and the table that their many relatives vary."""

from dataclasses import replace
from functools import partial
from typing import Any

from ...errors import option
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...remarks import note
from ...settings import Settings
from ..family import Checkpoint, Family, Table
from ..parts.layer_kinds import SLIDING
from ..parts.tables import FEED_FORWARD, PRE_NORM, module

# Multimodal checkpoints leave out whatever equals transformers' defaults.
_USUAL_SIZES = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32,
}  # fmt: skip
_WINDOWED_UNLESS_NULL = ("mistral", "ministral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe")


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
    """Without `reorder`, llama.cpp must rotate the architecture's rows as transformers does."""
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


def _sliding_window(config: Settings) -> int:
    """Gives the window that transformers applies in some layer, or 0."""
    model_type = config.get("model_type")
    if model_type in _WINDOWED_UNLESS_NULL and "sliding_window" not in config.values:
        config = config.changed(sliding_window=4096)
    slides = model_type in ("mistral", "ministral") or config.get("use_sliding_window", True)
    if config.get("layer_types") is not None:
        slides = slides and SLIDING in config.strings("layer_types")
    elif slides and model_type in ("qwen2", "qwen3"):
        slides = config.number("max_window_layers", 28) < config.count("num_hidden_layers")
    return config.count("sliding_window") if slides and config.get("sliding_window") else 0


def with_context_in_window(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    """llama.cpp has no sliding window for these architectures, so it is right only within one."""
    window, context = _sliding_window(checkpoint.config), model.count_setting("context_length")
    if not 0 < window < context:
        return model
    key = f"{model.architecture}.context_length"
    note(
        f"The context ends at the sliding window of {window} tokens, which llama.cpp lacks. For "
        f"more, with results unlike the model's, set {key} with {option('override_kv')}."
    )
    return replace(model, metadata=model.metadata | {key: Value.of(Kind.U32, window)})


def _with_usual_sizes(checkpoint: Checkpoint, **own: int) -> Settings:
    config = checkpoint.config
    is_section = bool(config.path)
    usual = _USUAL_SIZES | own if is_section else {}
    return config.changed(**{key: size for key, size in usual.items() if config.get(key) is None})


LLAMA = Family(
    architecture="llama",
    model_types=("llama",),
    configure=_with_usual_sizes,
    table=llama_table(
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        mlp_bias="mlp_bias",
        max_position_embeddings=2048,
    ),
    norm_before=PRE_NORM,
    matrices_before=FEED_FORWARD,
    can_lose_heads=lambda model: True,
    is_70b=lambda layers, shared_keys: layers == 80 and shared_keys,
)

MISTRAL = replace(
    LLAMA,
    model_types=("mistral", "ministral"),
    configure=partial(
        _with_usual_sizes,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    ),
    table=llama_table(),
    finish=with_context_in_window,
)
FAMILIES = [LLAMA, MISTRAL]

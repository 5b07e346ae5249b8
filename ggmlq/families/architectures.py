"""The built-in mappings, by config.json's model_type. They have the form of a user's mapping.

Defaults are those of transformers, which leaves them out of some config files.
"""

from functools import cache
from typing import Any

from .mapping import VERSION, TensorMapping, parse_mapping

Table = dict[str, Any]

# Says which table made a GGUF file, where its architecture does not.
MODEL_TYPE_KEY = "ggmlq.model_type"


def _module(source: str | list[str], target: str, *shape: str | int, **operations: Any) -> Table:
    sources = [f"{name}.weight" for name in ([source] if isinstance(source, str) else source)]
    return {"from": sources, "to": f"{target}.weight", "shape": shape, **operations}


def _llama_family(
    architecture: str,
    *,
    qkv_bias: bool | str = False,
    output_bias: bool | str = False,
    mlp_bias: bool | str = False,
    head_norms: bool = False,
    requires: Table | None = None,
    **defaults: Any,
) -> Table:
    layer, width, inner = "model.layers.{n}", "hidden_size", "intermediate_size"
    heads, kv_heads = "num_attention_heads", "num_key_value_heads"
    queries, keys = f"{heads} * head_dim", f"{kv_heads} * head_dim"
    reorder = architecture == "llama"  # llama.cpp rotates Qwen's rows as transformers does
    attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
    norms = [_module(f"{attention}.{x}_norm", f"blk.{{n}}.attn_{x}_norm", "head_dim") for x in "qk"]
    return {
        "architecture": architecture,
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
            _module("model.embed_tokens", "token_embd", "vocab_size", width),
            _module("lm_head", "output", "vocab_size", width, tied_to="model.embed_tokens.weight"),
            _module("model.norm", "output_norm", width),
            _module(f"{layer}.input_layernorm", "blk.{n}.attn_norm", width),
            _module(f"{layer}.post_attention_layernorm", "blk.{n}.ffn_norm", width),
            _module(f"{attention}.q_proj", "blk.{n}.attn_q", queries, width, bias=qkv_bias,
                    rotary=heads if reorder else None),
            _module(f"{attention}.k_proj", "blk.{n}.attn_k", keys, width, bias=qkv_bias,
                    rotary=kv_heads if reorder else None),
            _module(f"{attention}.v_proj", "blk.{n}.attn_v", keys, width, bias=qkv_bias),
            _module(f"{attention}.o_proj", "blk.{n}.attn_output", width, queries, bias=output_bias),
            _module(f"{mlp}.gate_proj", "blk.{n}.ffn_gate", inner, width, bias=mlp_bias),
            _module(f"{mlp}.up_proj", "blk.{n}.ffn_up", inner, width, bias=mlp_bias),
            _module(f"{mlp}.down_proj", "blk.{n}.ffn_down", width, inner, bias=mlp_bias),
            *(norms if head_norms else []),
            {"from": "*.rotary_emb.inv_freq", "drop": True},
        ],
    }  # fmt: skip


def _gpt2() -> Table:
    layer, width, inner = "transformer.h.{n}", "n_embd", "n_inner"
    conv1d: Table = {"transpose": True, "bias": True}
    return {
        "architecture": "gpt2",
        "optional_prefix": "transformer.",
        "layers": "n_layer",
        "defaults": {inner: "4 * n_embd", "n_positions": "n_ctx", "layer_norm_epsilon": 1e-5,
                     "vocab_size": 50257, "tie_word_embeddings": True},
        "requires": {
            "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"],
            "scale_attn_weights": [True],
            "scale_attn_by_inverse_layer_idx": [False],
        },
        "metadata": {
            "block_count": "n_layer",
            "context_length": "n_positions",
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": "n_head",
            "attention.layer_norm_epsilon": {"float": "layer_norm_epsilon"},
        },
        "tensors": [
            _module("transformer.wte", "token_embd", "vocab_size", width),
            _module("lm_head", "output", "vocab_size", width, tied_to="transformer.wte.weight"),
            _module("transformer.wpe", "position_embd", "n_positions", width, float32=True),
            _module("transformer.ln_f", "output_norm", width, bias=True),
            _module(f"{layer}.ln_1", "blk.{n}.attn_norm", width, bias=True),
            _module(f"{layer}.ln_2", "blk.{n}.ffn_norm", width, bias=True),
            _module(f"{layer}.attn.c_attn", "blk.{n}.attn_qkv", "3 * n_embd", width, **conv1d),
            _module(f"{layer}.attn.c_proj", "blk.{n}.attn_output", width, width, **conv1d),
            _module(f"{layer}.mlp.c_fc", "blk.{n}.ffn_up", inner, width, **conv1d),
            _module(f"{layer}.mlp.c_proj", "blk.{n}.ffn_down", width, inner, **conv1d),
            {"from": f"{layer}.attn.bias", "drop": True},
            {"from": f"{layer}.attn.masked_bias", "drop": True},
        ],
    }  # fmt: skip


def _opt() -> Table:
    """OPT is GPT-2 with ReLU, and GELU(kx) / k is within 0.17 / k of ReLU(x).

    Dividing fc2 by all of k would make its blocks' scales subnormal. So the residual stream keeps
    a part of the factor, which no layer norm sees.
    """
    sharpness, residual = 64, 8  # k, and that part; powers of two, so that scaling is exact
    decoder, width, inner = "model.decoder", "hidden_size", "ffn_dim"
    layer, embedding = f"{decoder}.layers.{{n}}", f"{decoder}.embed_tokens"
    qkv = [f"{layer}.self_attn.{x}_proj" for x in "qkv"]
    return {
        "architecture": "gpt2",
        "optional_prefix": "model.",
        "layers": "num_hidden_layers",
        "defaults": {"vocab_size": 50272, "tie_word_embeddings": True},
        "requires": {
            "activation_function": ["relu"],
            "do_layer_norm_before": [True],
            "_remove_final_layer_norm": [False],
            "enable_bias": [True],
            "layer_norm_elementwise_affine": [True],
        },
        "metadata": {
            MODEL_TYPE_KEY: {"string": "opt"},
            "block_count": "num_hidden_layers",
            "context_length": "max_position_embeddings",
            "embedding_length": width,
            "feed_forward_length": inner,
            "attention.head_count": "num_attention_heads",
            "attention.layer_norm_epsilon": 1e-5 * residual**2,
        },
        "tensors": [
            _module(embedding, "token_embd", "vocab_size", width, scale=residual),
            _module("lm_head", "output", "vocab_size", width, scale=residual,
                    tied_to=f"{embedding}.weight"),
            _module(f"{decoder}.embed_positions", "position_embd", "max_position_embeddings", width,
                    rows=[2], scale=residual, float32=True),
            _module(f"{decoder}.final_layer_norm", "output_norm", width, bias=True,
                    scale=1 / residual),
            _module(f"{layer}.self_attn_layer_norm", "blk.{n}.attn_norm", width, bias=True),
            _module(f"{layer}.final_layer_norm", "blk.{n}.ffn_norm", width, bias=True),
            _module(qkv, "blk.{n}.attn_qkv", f"3 * {width}", width, bias=True),
            _module(f"{layer}.self_attn.out_proj", "blk.{n}.attn_output", width, width, bias=True,
                    scale=residual),
            _module(f"{layer}.fc1", "blk.{n}.ffn_up", inner, width, bias=True, scale=sharpness),
            _module(f"{layer}.fc2", "blk.{n}.ffn_down", width, inner, scale=residual / sharpness),
            {"from": f"{layer}.fc2.bias", "to": "blk.{n}.ffn_down.bias", "shape": [width],
             "scale": residual},
        ],
    }  # fmt: skip


def _whisper_layers(side: str, attentions: dict[str, str]) -> list[Table]:
    width, inner = "d_model", "4 * d_model"  # the loader knows no other
    modules: list[tuple[str, str, tuple[str, ...]]] = [
        ("final_layer_norm", "mlp_ln", (width,)),
        ("fc1", "mlp.0", (inner, width)),
        ("fc2", "mlp.2", (width, inner)),
    ]
    for source, target in attentions.items():
        modules.append((f"{source}_layer_norm", f"{target}_ln", (width,)))
        for short, long in (("q", "query"), ("k", "key"), ("v", "value"), ("out", "out")):
            modules.append((f"{source}.{short}_proj", f"{target}.{long}", (width, width)))
    return [
        _module(f"model.{side}.layers.{{n}}.{source}", f"{side}.blocks.{{n}}.{target}", *shape,
                bias=not target.endswith("key"), layers=f"{side}_layers")
        for source, target, shape in modules
    ]  # fmt: skip


def _whisper() -> Table:
    width, embedding = "d_model", "model.decoder.embed_tokens"
    return {
        "architecture": "whisper",
        "optional_prefix": "model.",
        "defaults": {"tie_word_embeddings": True, "num_mel_bins": 80, "vocab_size": 51865,
                     "max_source_positions": 1500, "max_target_positions": 448},
        "requires": {"activation_function": ["gelu"], "scale_embedding": [False]},
        "metadata": {  # the legacy header, in its order
            "n_vocab": "vocab_size",
            "n_audio_ctx": "max_source_positions",
            "n_audio_state": width,
            "n_audio_head": "encoder_attention_heads",
            "n_audio_layer": "encoder_layers",
            "n_text_ctx": "max_target_positions",
            "n_text_state": width,
            "n_text_head": "decoder_attention_heads",
            "n_text_layer": "decoder_layers",
            "n_mels": "num_mel_bins",
        },
        "tensors": [
            _module(embedding, "decoder.token_embedding", "vocab_size", width),
            _module("proj_out", "proj_out", "vocab_size", width, tied_to=f"{embedding}.weight"),
            _module("model.encoder.conv1", "encoder.conv1", width, "num_mel_bins", 3),
            _module("model.encoder.conv2", "encoder.conv2", width, width, 3),
            *({"from": f"model.encoder.{conv}.bias", "to": f"encoder.{conv}.bias",
               "shape": [width, 1]} for conv in ("conv1", "conv2")),
            *({"from": f"model.{side}.embed_positions.weight", "to": f"{side}.positional_embedding",
               "shape": [f"max_{end}_positions", width], "float32": True}
              for side, end in (("encoder", "source"), ("decoder", "target"))),
            _module("model.encoder.layer_norm", "encoder.ln_post", width, bias=True),
            _module("model.decoder.layer_norm", "decoder.ln", width, bias=True),
            *_whisper_layers("encoder", {"self_attn": "attn"}),
            *_whisper_layers("decoder", {"self_attn": "attn", "encoder_attn": "cross_attn"}),
        ],
    }  # fmt: skip


TABLES: dict[str, Table] = {
    "llama": _llama_family(
        "llama", qkv_bias="attention_bias", output_bias="attention_bias", mlp_bias="mlp_bias",
        max_position_embeddings=2048,
    ),
    "mistral": _llama_family("llama"),
    "qwen2": _llama_family("qwen2", qkv_bias=True, use_sliding_window=False),
    "qwen3": _llama_family(
        "qwen3", head_norms=True, requires={"attention_bias": [False]}, head_dim=128,
        use_sliding_window=False,
    ),
    "gpt2": _gpt2(),
    "opt": _opt(),
    "whisper": _whisper(),
}  # fmt: skip


@cache
def built_in(model_type: str) -> TensorMapping:
    return parse_mapping({"version": VERSION, **TABLES[model_type]}, f"the {model_type} mapping")

"""Tiny models with recurrent layers, under their published names and settings, in NumPy alone."""

import math

import numpy as np
from safetensors.numpy import save_file

from .checkpoints import checkpoint as llama_checkpoint
from .checkpoints import write_json

WIDTH, INNER, EXPERTS, TOKENS, LAYERS = 64, 96, 4, 720, 4
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 16
NGRAM_SIZES = [101, 103, 107, 109]  # the first primes from ngram_vocab_size_base on

_COMMON = {
    "hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS,
    "num_hidden_layers": LAYERS, "vocab_size": TOKENS, "max_position_embeddings": 512,
    "bos_token_id": 0, "eos_token_id": 1,
}  # fmt: skip
_LFM2 = {"conv_L_cache": 3, "conv_bias": False, "norm_eps": 1e-5, "rope_theta": 1e6}
_GRANITE = {
    "attention_multiplier": 0.4, "embedding_multiplier": 3, "residual_multiplier": 0.7,
    "logits_scaling": 0.5, "intermediate_size": 32, "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2, "rms_norm_eps": 1e-5, "rope_theta": 10000, "hidden_act": "silu",
    "tie_word_embeddings": True,
}  # fmt: skip
_GRANITE_H = _GRANITE | {
    "model_type": "granitemoehybrid", "architectures": ["GraniteMoeHybridForCausalLM"],
    "layer_types": ["mamba", "attention", "mamba", "mamba"], "position_embedding_type": "nope",
    "shared_intermediate_size": INNER, "mamba_expand": 2, "mamba_n_heads": 8, "mamba_d_head": 16,
    "mamba_n_groups": 1, "mamba_d_state": 16, "mamba_d_conv": 4, "mamba_chunk_size": 32,
}  # fmt: skip
_NEMOTRON = {
    "model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"], "head_dim": 32,
    "intermediate_size": INNER, "mamba_num_heads": 12, "mamba_head_dim": 16, "n_groups": 2,
    "ssm_state_size": 16, "conv_kernel": 4, "chunk_size": 32, "layer_norm_epsilon": 1e-5,
    "time_step_limit": [0.0, math.inf], "mlp_hidden_act": "relu2", "tie_word_embeddings": False,
    "num_hidden_layers": 5,
}  # fmt: skip
_NEMOTRON_MOE = _NEMOTRON | {
    "hybrid_override_pattern": "ME*ME", "n_routed_experts": EXPERTS, "num_experts_per_tok": 2,
    "n_shared_experts": 1, "moe_intermediate_size": INNER, "n_group": 1, "topk_group": 1,
    "moe_shared_expert_intermediate_size": 32, "routed_scaling_factor": 2.5, "norm_topk_prob": True,
}  # fmt: skip
_QWEN = {
    "head_dim": 32, "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "rms_norm_eps": 1e-6,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
    "linear_num_value_heads": 6, "num_experts": EXPERTS, "num_experts_per_tok": 2,
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": INNER,
    "tie_word_embeddings": False,
}  # fmt: skip
CONFIGS = {
    "lfm2": _LFM2 | {
        "model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"], "full_attn_idxs": [1, 3],
        "block_ff_dim": 130, "block_auto_adjust_ff_dim": True, "block_multiple_of": 32,
        "block_ffn_dim_multiplier": 1.0,
    },
    "lfm2_moe": _LFM2 | {
        "model_type": "lfm2_moe", "architectures": ["Lfm2MoeForCausalLM"], "num_dense_layers": 1,
        "layer_types": ["conv", "conv", "full_attention", "conv"], "intermediate_size": INNER,
        "moe_intermediate_size": 32, "num_experts": EXPERTS, "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.0, "use_expert_bias": True, "norm_topk_prob": True,
    },
    "granitemoe": _GRANITE | {
        "model_type": "granitemoe", "architectures": ["GraniteMoeForCausalLM"],
    },
    "granitemoeshared": _GRANITE | {
        "model_type": "granitemoeshared", "architectures": ["GraniteMoeSharedForCausalLM"],
        "shared_intermediate_size": INNER,
    },
    "granite-h": _GRANITE_H | {
        "num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": INNER,
    },
    "granite-h-moe": _GRANITE_H | {"mamba_n_groups": 2},
    "nemotron_h": _NEMOTRON | {"hybrid_override_pattern": "M-*M-"},
    "nemotron_h-moe": _NEMOTRON_MOE,
    "nemotron_h-latent": _NEMOTRON_MOE | {"moe_latent_size": 32},
    "qwen3_next": _QWEN | {
        "model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"], "rope_theta": 1e7,
        "intermediate_size": INNER, "partial_rotary_factor": 0.25, "norm_topk_prob": True,
        "mlp_only_layers": [], "decoder_sparse_step": 1,
    },
    "qwen4_exp": _QWEN | {
        "model_type": "qwen4_exp_text", "architectures": ["Qwen4ExpForCausalLM"],
        "layer_types": ["linear_attention"] * 3 + ["full_attention"], "output_gate_type": "sigmoid",
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1], "mrope_interleaved": True,
        },
        "hc_count": 3, "hc_lowrank": 32, "indexer_n_heads": 8, "indexer_kv_heads": 1,
        "indexer_head_dim": 16, "indexer_budget": 16, "indexer_compress_ratio": 4,
        "ple_layer_ids": [2], "ple_embed_dim": WIDTH, "ple_conv_kernel_size": 4, "ngram_size": 3,
        "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 12,
        "make_ngram_vocab_size_divisible_by": 12,
    },
}  # fmt: skip


def _under(owner, shapes):
    return {f"{owner}.{name}": shape for name, shape in shapes.items()}


def _weights(**shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _attention(size=HEAD_SIZE, *, gated=False, output="o_proj"):
    queries, keys = HEADS * size, (KV_HEADS * size, WIDTH)
    return _weights(
        q_proj=((1 + gated) * queries, WIDTH),
        k_proj=keys,
        v_proj=keys,
        **{output: (WIDTH, queries)},
    )


def _block(inner, down, *inputs, width=WIDTH):
    return _weights(**{down: (width, inner)}, **dict.fromkeys(inputs, (inner, width)))


def _experts(block):
    shapes = _weights(gate=(EXPERTS, WIDTH))
    for number in range(EXPERTS):
        shapes |= _under(f"experts.{number}", block)
    return shapes


def _mamba(inner, heads, groups):
    channels = inner + 2 * groups * 16
    return {"conv1d.bias": channels, "dt_bias": heads, "A_log": heads, "D": heads} | _weights(
        in_proj=(inner + channels + heads, WIDTH),
        conv1d=(channels, 1, 4),
        norm=inner,
        out_proj=(WIDTH, inner),
    )


def _lfm2_layer(config, number):
    shapes = _weights(operator_norm=WIDTH, ffn_norm=WIDTH)
    if number in config.get("full_attn_idxs", [2]):
        norms = _weights(q_layernorm=HEAD_SIZE, k_layernorm=HEAD_SIZE)
        shapes |= _under("self_attn", _attention(output="out_proj") | norms)
    else:
        square = (WIDTH, WIDTH)
        parts = _weights(in_proj=(3 * WIDTH, WIDTH), conv=(WIDTH, 1, 3), out_proj=square)
        shapes |= _under("conv", parts)
    if number < config.get("num_dense_layers", LAYERS):
        return shapes | _under("feed_forward", _block(INNER, "w2", "w1", "w3"))
    routed = _experts(_block(32, "w2", "w1", "w3")) | {"expert_bias": EXPERTS}
    return shapes | _under("feed_forward", routed)


def _granite_layer(config, number):
    shapes = _weights(input_layernorm=WIDTH, post_attention_layernorm=WIDTH)
    if "layer_types" in config and config["layer_types"][number] == "mamba":
        shapes |= _under("mamba", _mamba(2 * WIDTH, 8, config["mamba_n_groups"]))
    else:
        shapes |= _under("self_attn", _attention())
    if config["num_local_experts"]:
        stacks = _weights(input_linear=(EXPERTS, 64, WIDTH), output_linear=(EXPERTS, WIDTH, 32))
        shapes |= _under("block_sparse_moe", stacks | {"router.layer.weight": (EXPERTS, WIDTH)})
    if "shared_intermediate_size" in config:
        parts = _weights(input_linear=(2 * INNER, WIDTH), output_linear=(WIDTH, INNER))
        shapes |= _under("shared_mlp", parts)
    return shapes


def _nemotron_layer(config, number):
    latent = config.get("moe_latent_size", WIDTH)
    routed = _experts(_block(INNER, "down_proj", "up_proj", width=latent))
    routed |= _under("shared_experts", _block(32, "down_proj", "up_proj"))
    if latent != WIDTH:
        routed |= _weights(fc1_latent_proj=(latent, WIDTH), fc2_latent_proj=(WIDTH, latent))
    mixers = {
        "M": _mamba(192, 12, 2),
        "*": _attention(32),
        "-": _block(INNER, "down_proj", "up_proj"),
        "E": routed | {"gate.e_score_correction_bias": EXPERTS},
    }
    return _weights(norm=WIDTH) | _under("mixer", mixers[config["hybrid_override_pattern"][number]])


def _stream_mixer(*, injects=True):
    streams = 3 * WIDTH
    return _weights(
        hc_norm=streams,
        input_mix_weight_down=(32, streams),
        input_mix_weight_up=(streams, 32),
        **{"block_inject_weight": (3, streams)} if injects else {},
    )


def _qwen_layer(config, number):
    is_next, is_full = config["model_type"] == "qwen3_next", number == 3
    gated = "down_proj", "gate_proj", "up_proj"
    mlp = _experts(_block(32, *gated)) | _under("shared_expert", _block(INNER, *gated))
    shapes = _under("mlp", mlp | _weights(shared_expert_gate=(1, WIDTH)))
    if is_full:
        shapes |= _under("self_attn", _attention(32, gated=True) | _weights(q_norm=32, k_norm=32))
    else:
        inputs = {"qkvz": 256, "ba": 12} if is_next else {"qkv": 160, "z": 96, "a": 6, "b": 6}
        linear = _weights(conv1d=(160, 1, 4), norm=16, out_proj=(WIDTH, 96))
        linear |= {f"in_proj_{name}.weight": (rows, WIDTH) for name, rows in inputs.items()}
        shapes |= _under("linear_attn", linear | {"dt_bias": 6, "A_log": 6})
    if is_next:
        return shapes | _weights(input_layernorm=WIDTH, post_attention_layernorm=WIDTH)
    for block in ("attn", "mlp"):
        shapes |= _under(f"{block}_hyper_connection", _stream_mixer())
    if is_full:
        indexer = _weights(index_qk_proj=(9 * 16, WIDTH), q_layernorm=16, k_layernorm=16)
        shapes |= _under("self_attn.indexer", indexer)
    if number + 1 in config["ple_layer_ids"]:
        streams = 3 * WIDTH
        ngrams = _weights(
            key_proj=(streams, WIDTH), value_proj=(WIDTH, WIDTH), conv1d=(streams, 1, 4),
            norm_key=streams, norm_query=streams, norm_conv=streams,
        )  # fmt: skip
        shards = {f"ple_embedding.ngram_embedding.shard_{n}.weight": (35, 16) for n in range(12)}
        shapes |= _under("ple", ngrams | shards)
    return shapes


def _shapes(config):
    family = config["model_type"][:4]
    root, embedding, norm, layer = {
        "lfm2": ("model", "embed_tokens", "embedding_norm", _lfm2_layer),
        "gran": ("model", "embed_tokens", "norm", _granite_layer),
        "nemo": ("backbone", "embeddings", "norm_f", _nemotron_layer),
        "qwen": ("model", "embed_tokens", "norm", _qwen_layer),
    }[family]
    shapes = _weights(**{embedding: (TOKENS, WIDTH)})
    if "hc_count" in config:
        shapes |= _under("hyper_connection_mixer", _stream_mixer(injects=False))
    else:
        shapes |= _weights(**{norm: WIDTH})
    for number in range(config["num_hidden_layers"]):
        shapes |= _under(f"layers.{number}", layer(config, number))
    output = {} if config.get("tie_word_embeddings", True) else _weights(lm_head=(TOKENS, WIDTH))
    return _under(root, shapes) | output


def _prediction_head(config):
    if config["model_type"] == "nemotron_h":
        shapes = _under("layers.0", _nemotron_layer(config, 2) | _weights(enorm=WIDTH, hnorm=WIDTH))
        return _under("mtp", shapes | _under("layers.1", _nemotron_layer(config, 1)))
    shapes = _under("layers.0", _qwen_layer(config, 3)) | _weights(pre_fc_norm_embedding=WIDTH)
    if config["model_type"] == "qwen3_next":
        shapes |= _weights(fc=(WIDTH, 2 * WIDTH), pre_fc_norm_hidden=WIDTH, norm=WIDTH)
    else:
        square = (WIDTH, WIDTH)
        shapes |= _weights(fc_embedding=square, fc_hidden=square, pre_fc_norm_hidden=3 * WIDTH)
        shapes |= _under("hyper_connection_mixer", _stream_mixer(injects=False))
    return _under("mtp", shapes)


def build(case, *, with_head=False, **changes):
    """The config and the tensors. All are random, and large enough that a mix-up shows."""
    config, rng = _COMMON | CONFIGS[case] | changes, np.random.default_rng(0)
    tensors = {}
    for name, shape in (_shapes(config) | (_prediction_head(config) if with_head else {})).items():
        values = rng.standard_normal(shape, np.float32)
        adds_one = case.startswith("qwen") and "linear_attn" not in name
        is_gain = name.endswith(("weight", ".D")) and not adds_one
        tensors[name] = values * 0.2 + is_gain if values.ndim == 1 else values * shape[-1] ** -0.5
        if name.endswith("A_log"):  # slow enough that the state matters
            tensors[name] -= 2
    for layer in config.get("ple_layer_ids", ()):
        hashing = {
            "layer_multipliers": [2**45 + 12345, 2**44 + 777, 2**46 + 99],
            "ngram_heads_vocab_sizes": NGRAM_SIZES,
            "ngram_heads_offsets": np.cumsum([0, *NGRAM_SIZES[:-1]]),
        }
        arrays = {name: np.array(values, np.int64) for name, values in hashing.items()}
        tensors |= _under(f"model.layers.{layer - 1}.ple.ple_embedding", arrays)
    return config, tensors


def save(folder, config, tensors):
    llama_checkpoint(folder)  # for its tokenizer
    write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors")
    return folder


def checkpoint(folder, case, **changes):
    return save(folder, *build(case, **changes))

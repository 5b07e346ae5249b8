"""Tiny checkpoints of the decoder families, with names and configs as their makers publish them."""

import numpy as np
from safetensors.numpy import save_file

from .checkpoints import BYTE_LEVEL, write_json

WIDTH, INNER, HEADS, KV_HEADS, HEAD, TOKENS = 64, 96, 4, 2, 32, 720
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SIZES = {
    "hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS, "vocab_size": TOKENS, "max_position_embeddings": 2048,
    "num_hidden_layers": 4, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None,
}  # fmt: skip
_GEMMA = {"head_dim": HEAD, "query_pre_attn_scalar": HEAD, "sliding_window": 12}
_GEMMA4 = {
    "model_type": "gemma4_text", "head_dim": 16, "global_head_dim": HEAD, "sliding_window": 12,
    "num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 0,
    "vocab_size_per_layer_input": TOKENS, "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 300.0},
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    },
}  # fmt: skip
_GRANITE = {
    "attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6,
    "logits_scaling": 4.0,
}  # fmt: skip
_GRANITE4 = _GRANITE | {
    "model_type": "granitemoehybrid", "num_local_experts": 0, "num_experts_per_tok": 0,
    "layer_types": ["attention"] * 4, "shared_intermediate_size": INNER, "mamba_n_heads": 8,
    "mamba_n_groups": 1, "mamba_d_head": 16, "mamba_expand": 2, "mamba_d_conv": 4,
    "mamba_d_state": 16,
}  # fmt: skip
_PHI4_MINI = {
    "model_type": "phi3", "partial_rotary_factor": 0.75, "tie_word_embeddings": True,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
                     "long_factor": [1.5, 3.0, 5.0, 9.0, 20.0, 40.0]},
}  # fmt: skip
_YARN = {
    "rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16,
    "rope_theta": 100.0, "beta_fast": 2.0, "beta_slow": 0.1, "mscale": 1.0, "mscale_all_dim": 0.5,
    "llama_4_scaling_beta": 0.3,
}  # fmt: skip
CONFIGS = {
    "gemma2": _GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 3.0,
                        "final_logit_softcapping": 4.0},
    "gemma3": _GEMMA | {"model_type": "gemma3_text", "num_hidden_layers": 6,
                        "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4-e": _GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2,
                           "use_double_wide_mlp": True, "final_logit_softcapping": 4.0},
    "gemma4-moe": _GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2,
                             "moe_intermediate_size": 32},
    "gpt_neox": {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 500},
    "granite": _GRANITE | {"model_type": "granite"},
    "granite4": _GRANITE4 | {"position_embedding_type": "rope", "tie_word_embeddings": True},
    "ministral": {"model_type": "ministral", "head_dim": HEAD, "sliding_window": 1024},
    "ministral3": {"model_type": "ministral3", "head_dim": HEAD, "rope_parameters": _YARN},
    "phi3": {"model_type": "phi3", "original_max_position_embeddings": 2048},
    "phi4-long": _PHI4_MINI | {"original_max_position_embeddings": 16},
    "qwen3_5": {"model_type": "qwen3_5_text", "head_dim": HEAD, "full_attention_interval": 4,
                "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16,
                "linear_value_head_dim": 16,
                "rope_parameters": {"rope_type": "default", "rope_theta": 100.0,
                                    "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}},
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 5},
}  # fmt: skip
_TIED = ("gemma", "smollm3")


def _weights(**modules):
    return {f"{name.replace('__', '.')}.weight": shape for name, shape in modules.items()}


def _attention(head, kv_heads=KV_HEADS, *, norms=False):
    shapes = _weights(
        self_attn__q_proj=(HEADS * head, WIDTH), self_attn__o_proj=(WIDTH, HEADS * head),
        self_attn__k_proj=(kv_heads * head, WIDTH), self_attn__v_proj=(kv_heads * head, WIDTH),
    )  # fmt: skip
    return shapes | (_weights(self_attn__q_norm=head, self_attn__k_norm=head) if norms else {})


def _mlp(inner=INNER):
    return _weights(
        mlp__gate_proj=(inner, WIDTH), mlp__up_proj=(inner, WIDTH), mlp__down_proj=(WIDTH, inner)
    )


def _llama_layer(config, number):
    return _attention(config.get("head_dim", WIDTH // HEADS)) | _mlp()


def _gemma_layer(config, number):
    norms = _weights(pre_feedforward_layernorm=WIDTH, post_feedforward_layernorm=WIDTH)
    return norms | _attention(HEAD, norms=config["model_type"] != "gemma2") | _mlp()


def _gemma4_layer(config, number):
    full = config["layer_types"][number] == FULL
    shares = number >= config["num_hidden_layers"] - config["num_kv_shared_layers"]
    kv_heads = config.get("num_global_key_value_heads", KV_HEADS) if full else KV_HEADS
    shapes = _gemma_layer(config, number) | {"layer_scalar": 1}
    shapes |= _attention(HEAD if full else 16, kv_heads, norms=True)
    shapes |= _mlp(2 * INNER if shares and config.get("use_double_wide_mlp") else INNER)
    if shares or (full and config.get("attention_k_eq_v")):
        del shapes["self_attn.v_proj.weight"]
    if shares:
        del shapes["self_attn.k_proj.weight"], shapes["self_attn.k_norm.weight"]
    if size := config["hidden_size_per_layer_input"]:
        shapes |= _weights(per_layer_input_gate=(size, WIDTH), per_layer_projection=(WIDTH, size))
        shapes |= _weights(post_per_layer_input_norm=WIDTH)
    if config.get("enable_moe_block"):
        shapes |= {"experts.gate_up_proj": (4, 64, WIDTH), "experts.down_proj": (4, WIDTH, 32)}
        shapes |= {"router.scale": WIDTH, "router.per_expert_scale": 4}
        shapes |= _weights(router__proj=(4, WIDTH), pre_feedforward_layernorm_2=WIDTH)
        shapes |= _weights(post_feedforward_layernorm_1=WIDTH, post_feedforward_layernorm_2=WIDTH)
    return shapes


def _neox_layer(config, number):
    shapes = _weights(
        attention__query_key_value=(3 * WIDTH, WIDTH), attention__dense=(WIDTH, WIDTH),
        mlp__dense_h_to_4h=(INNER, WIDTH), mlp__dense_4h_to_h=(WIDTH, INNER),
        input_layernorm=(WIDTH,), post_attention_layernorm=(WIDTH,),
    )  # fmt: skip
    return shapes | {name.replace("weight", "bias"): shape[0] for name, shape in shapes.items()}


def _granite4_layer(config, number):
    return _attention(WIDTH // HEADS) | _weights(
        shared_mlp__input_linear=(2 * INNER, WIDTH), shared_mlp__output_linear=(WIDTH, INNER)
    )


def _phi_layer(config, number):
    return _weights(
        self_attn__qkv_proj=(2 * WIDTH, WIDTH), self_attn__o_proj=(WIDTH, WIDTH),
        mlp__gate_up_proj=(2 * INNER, WIDTH), mlp__down_proj=(WIDTH, INNER),
    )  # fmt: skip


def _qwen3_5_layer(config, number):
    if (number + 1) % config["full_attention_interval"] == 0:
        gated = _weights(self_attn__q_proj=(2 * HEADS * HEAD, WIDTH))
        return _attention(HEAD, norms=True) | gated | _mlp()
    block = _weights(
        in_proj_qkv=(160, WIDTH), in_proj_z=(96, WIDTH), in_proj_a=(6, WIDTH), in_proj_b=(6, WIDTH),
        conv1d=(160, 1, 4), norm=16, out_proj=(WIDTH, 96),
    ) | {"dt_bias": 6, "A_log": 6}  # fmt: skip
    return {f"linear_attn.{name}": shape for name, shape in block.items()} | _mlp()


_LAYERS = {
    "gemma2": _gemma_layer, "gemma3_text": _gemma_layer, "gemma4_text": _gemma4_layer,
    "gemma4_unified_text": _gemma4_layer, "gpt_neox": _neox_layer, "phi3": _phi_layer,
    "granitemoehybrid": _granite4_layer, "qwen3_5_text": _qwen3_5_layer,
}  # fmt: skip


def _shapes(config):
    model_type, count = config["model_type"], config["num_hidden_layers"]
    root, shapes = "model", _weights(model__embed_tokens=(TOKENS, WIDTH), model__norm=WIDTH)
    if model_type == "gpt_neox":
        root, shapes = "gpt_neox", {"gpt_neox.final_layer_norm.bias": WIDTH}
        shapes |= _weights(gpt_neox__embed_in=(TOKENS, WIDTH), gpt_neox__final_layer_norm=WIDTH)
    if not config.get("tie_word_embeddings", model_type.startswith(_TIED)):
        shapes["embed_out.weight" if root == "gpt_neox" else "lm_head.weight"] = (TOKENS, WIDTH)
    if size := config.get("hidden_size_per_layer_input"):
        shapes |= _weights(
            model__embed_tokens_per_layer=(TOKENS, count * size),
            model__per_layer_model_projection=(count * size, WIDTH),
            model__per_layer_projection_norm=size,
        )
    for number in range(count):
        layer = _weights(input_layernorm=WIDTH, post_attention_layernorm=WIDTH)
        layer |= _LAYERS.get(model_type, _llama_layer)(config, number)
        shapes |= {f"{root}.layers.{number}.{name}": shape for name, shape in layer.items()}
    return shapes


def build(case, **changes):
    """The config and the tensors. Norms and biases are random too, so that a mix-up shows."""
    config, rng = _SIZES | CONFIGS[case] | changes, np.random.default_rng(0)
    adds_one = config["model_type"] in ("gemma2", "gemma3_text", "qwen3_5_text")
    tensors = {}
    for name, shape in _shapes(config).items():
        values = rng.standard_normal(shape, np.float32)
        is_gain = name.endswith("weight") and (not adds_one or "linear_attn.norm" in name)
        if values.ndim == 1:
            tensors[name] = values * 0.2 + (is_gain or "scal" in name)
        else:
            tensors[name] = values * values.shape[-1] ** -0.5
        if config["model_type"].startswith("gemma4") and "q_norm" in name:
            tensors[name] *= 0.4  # nothing else scales its attention
        if name.endswith("A_log"):  # slow enough that the state matters
            tensors[name] -= 2
    return config, tensors


def save(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors")
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "Ġ": 3}, "merges": [["a", "b"]]}
    write_json(folder / "tokenizer.json", {"pre_tokenizer": BYTE_LEVEL, "model": model})
    return folder


def with_prediction_head(config, tensors):
    """Qwen3.5's, made of its first layer of full attention."""
    layer = f"model.layers.{config['full_attention_interval'] - 1}."
    head = {n.replace(layer, "mtp.layers.0."): -t for n, t in tensors.items() if layer in n}
    for number, norm in enumerate(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")):
        head[f"mtp.{norm}.weight"] = tensors["model.norm.weight"] + number
    head["mtp.fc.weight"] = np.tile(tensors[f"{layer}mlp.up_proj.weight"][:WIDTH], 2)
    return config | {"mtp_num_hidden_layers": 1}, tensors | head


def with_layers(config, tensors, layers):
    """The checkpoint of a model that has these layers of another."""
    count, model_type = config["num_hidden_layers"], config["model_type"]
    config = config | {"num_hidden_layers": len(layers)}
    periods = {"gemma2": (SLIDING, 2), "gemma3_text": (SLIDING, 6), "qwen3_5_text": (LINEAR, 4)}
    if "layer_types" in config:
        config["layer_types"] = [config["layer_types"][old] for old in layers]
    elif model_type in periods:
        kind, period = periods[model_type]
        config["layer_types"] = [kind if (old + 1) % period else FULL for old in layers]
    if shared := config.get("num_kv_shared_layers"):
        config["num_kv_shared_layers"] = sum(old >= count - shared for old in layers)
    kept = {name: values for name, values in tensors.items() if ".layers." not in name}
    for name, axis in (("embed_tokens_per_layer", 1), ("per_layer_model_projection", 0)):
        if (values := kept.get(f"model.{name}.weight")) is not None:
            runs = np.split(values, count, axis)
            kept[f"model.{name}.weight"] = np.concatenate([runs[old] for old in layers], axis)
    for new, old in enumerate(layers):
        own = (name for name in tensors if f".layers.{old}." in name)
        kept |= {name.replace(f".{old}.", f".{new}."): tensors[name].copy() for name in own}
    return config, kept

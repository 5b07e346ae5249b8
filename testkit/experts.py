"""Tiny mixtures of experts under their published names, written with NumPy alone."""

import json
import math
import os
import re

import numpy as np
from safetensors.numpy import save_file

from .checkpoints import checkpoint, framed, random_tensors, write_json

WIDTH, INNER, EXPERTS, LAYERS, TOKENS = 64, 96, 4, 4, 300
HEADS, HEAD_SIZE, RANK, ROTATED, VALUE_SIZE = 2, 32, 32, 8, 64
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)

_COMMON = {
    "hidden_size": WIDTH, "intermediate_size": INNER, "moe_intermediate_size": INNER,
    "num_attention_heads": HEADS, "num_hidden_layers": LAYERS, "vocab_size": TOKENS,
    "max_position_embeddings": 128, "num_experts_per_tok": 2,
}  # fmt: skip
_DEEPSEEK = {
    "n_routed_experts": EXPERTS, "n_shared_experts": 1, "first_k_dense_replace": 1,
    "kv_lora_rank": RANK, "qk_nope_head_dim": HEAD_SIZE, "qk_rope_head_dim": ROTATED,
    "v_head_dim": VALUE_SIZE,
}  # fmt: skip
SETTINGS = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen2_moe": {"num_experts": EXPERTS, "shared_expert_intermediate_size": INNER},
    "qwen3_moe": {"num_experts": EXPERTS, "norm_topk_prob": True},
    "qwen3_5_moe_text": {
        "num_experts": EXPERTS, "shared_expert_intermediate_size": INNER, "head_dim": HEAD_SIZE,
        "full_attention_interval": 2, "linear_num_key_heads": 1, "linear_num_value_heads": HEADS,
        "linear_key_head_dim": HEAD_SIZE, "linear_value_head_dim": HEAD_SIZE,
    },
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None},
    "deepseek_v3": _DEEPSEEK | {"q_lora_rank": RANK, "n_group": 2, "topk_group": 1},
    "glm4_moe": {"n_routed_experts": EXPERTS, "use_qk_norm": True},
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": HEAD_SIZE},
}  # fmt: skip


def _weights(owner, **shapes):
    return {f"{owner}.{name}.weight": shape for name, shape in shapes.items()}


def _gated(owner, inner=INNER):
    return _weights(
        owner, gate_proj=(inner, WIDTH), up_proj=(inner, WIDTH), down_proj=(WIDTH, inner)
    )


def _attention(model_type, layer):
    if model_type == "qwen3_5_moe_text" and layer % 2 == 0:
        shapes = _weights(
            "linear_attn", in_proj_qkv=(2 * WIDTH, WIDTH), in_proj_z=(WIDTH, WIDTH),
            in_proj_a=(HEADS, WIDTH), in_proj_b=(HEADS, WIDTH), conv1d=(2 * WIDTH, 1, 4),
            norm=(HEAD_SIZE,), out_proj=(WIDTH, WIDTH),
        )  # fmt: skip
        return shapes | {"linear_attn.dt_bias": (HEADS,), "linear_attn.A_log": (HEADS,)}
    if model_type.startswith("deepseek"):
        queries = HEADS * (HEAD_SIZE + ROTATED)
        low_rank = {
            "q_a_proj": (RANK, WIDTH),
            "q_a_layernorm": (RANK,),
            "q_b_proj": (queries, RANK),
        }
        return _weights(
            "self_attn",
            **low_rank if model_type == "deepseek_v3" else {"q_proj": (queries, WIDTH)},
            kv_a_proj_with_mqa=(RANK + ROTATED, WIDTH),
            kv_a_layernorm=(RANK,),
            kv_b_proj=(HEADS * (HEAD_SIZE + VALUE_SIZE), RANK),
            o_proj=(WIDTH, HEADS * VALUE_SIZE),
        )
    shapes = {f"self_attn.{x}_proj.weight": (WIDTH, WIDTH) for x in "qkvo"}
    biased = {"qwen2_moe": "qkv", "gpt_oss": "qkvo"}.get(model_type, "")
    shapes |= {f"self_attn.{x}_proj.bias": (WIDTH,) for x in biased}
    if model_type == "qwen3_5_moe_text":
        shapes["self_attn.q_proj.weight"] = (2 * WIDTH, WIDTH)
    if model_type in ("qwen3_moe", "qwen3_5_moe_text", "glm4_moe"):
        shapes |= _weights("self_attn", q_norm=(HEAD_SIZE,), k_norm=(HEAD_SIZE,))
    return shapes | ({"self_attn.sinks": (HEADS,)} if model_type == "gpt_oss" else {})


def _feed_forward(model_type, layer, experts, inner):
    if model_type == "gpt_oss":
        return {
            "mlp.router.weight": (experts, WIDTH),
            "mlp.router.bias": (experts,),
            "mlp.experts.gate_up_proj": (experts, WIDTH, 2 * inner),
            "mlp.experts.gate_up_proj_bias": (experts, 2 * inner),
            "mlp.experts.down_proj": (experts, inner, WIDTH),
            "mlp.experts.down_proj_bias": (experts, WIDTH),
        }
    like_deepseek = "n_routed_experts" in SETTINGS[model_type]
    if like_deepseek and layer == 0:
        return _gated("mlp", inner)
    shapes = {"mlp.gate.weight": (experts, WIDTH)}
    for number in range(experts):
        shapes |= _gated(f"mlp.experts.{number}", inner)
    if like_deepseek:
        shapes |= _gated("mlp.shared_experts", inner)
    if model_type in ("deepseek_v3", "glm4_moe"):
        shapes["mlp.gate.e_score_correction_bias"] = (experts,)
    if "shared_expert_intermediate_size" in SETTINGS[model_type]:
        shapes |= _gated("mlp.shared_expert") | {"mlp.shared_expert_gate.weight": (1, WIDTH)}
    return shapes


def shapes_of(model_type, layers=LAYERS, experts=EXPERTS, inner=INNER):
    """With experts one by one, except gpt-oss's, and Mixtral's under the others' names."""
    shapes = _weights("model", embed_tokens=(TOKENS, WIDTH), norm=(WIDTH,))
    shapes["lm_head.weight"] = (TOKENS, WIDTH)
    for n in range(layers):
        layer = {"input_layernorm.weight": (WIDTH,), "post_attention_layernorm.weight": (WIDTH,)}
        layer |= _attention(model_type, n) | _feed_forward(model_type, n, experts, inner)
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    return shapes


def mixtral_name(name):
    for number, projection in enumerate(("gate_proj", "down_proj", "up_proj"), 1):
        name = name.replace(projection, f"w{number}")
    return name.replace(".mlp.", ".block_sparse_moe.")


def stack(tensors, layer, projection, ending="weight"):
    pattern = re.compile(rf"model\.layers\.{layer}\.mlp\.experts\.\d+\.{projection}_proj\.{ending}")
    return np.stack([values for name, values in tensors.items() if pattern.fullmatch(name)])


def fused(tensors):
    """As transformers 5 holds them."""
    result = {name: x for name, x in tensors.items() if ".experts." not in name}
    for name in tensors:
        if found := re.fullmatch(
            r"(model\.layers\.(\d+)\.mlp\.experts)\.0\.up_proj\.weight(.*)", name
        ):
            owner, layer, scale = found.groups()
            gate, up, down = (
                stack(tensors, layer, x, f"weight{scale}") for x in ("gate", "up", "down")
            )
            result[f"{owner}.gate_up_proj{scale}"] = np.concatenate([gate, up], axis=1)
            result[f"{owner}.down_proj{scale}"] = down
    return result


def as_mxfp4(tensors, seed=0):
    """Gives gpt-oss's stacks random codes. Returns the tensors as published, and as floats."""
    rng = np.random.default_rng(seed)
    published, floats = dict(tensors), dict(tensors)
    for name in tensors:
        if re.search(r"experts\.\w+_proj$", name):
            experts, inputs, outputs = published.pop(name).shape
            codes = rng.integers(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
            exponents = rng.integers(120, 124, codes.shape[:-1], np.uint8)
            published[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            published[f"{name}_scales"] = exponents
            values = np.ldexp(FP4[codes], exponents[..., None].astype(np.int32) - 127)
            floats[name] = values.reshape(experts, outputs, inputs).transpose(0, 2, 1).copy()
    return published, floats


def write_settings(folder, model_type, **settings):
    """All but the weights."""
    checkpoint(folder)
    config = {"model_type": model_type, **_COMMON, **SETTINGS[model_type], **settings}
    write_json(folder / "config.json", config)


def save(folder, tensors):
    save_file(tensors, folder / "model.safetensors")


def sparse_safetensors(path, tensors):
    """Zeros that take no room, from (dtype, shape)."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * {"F32": 4, "BF16": 2}.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    framed(path, json.dumps(header).encode())
    os.truncate(path, path.stat().st_size + end)


def mixture(folder, model_type, layers=LAYERS, **settings):
    """Returns the tensors, named as by `shapes_of`."""
    write_settings(folder, model_type, **{"num_hidden_layers": layers} | settings)
    tensors = random_tensors(shapes_of(model_type, layers))
    rename = mixtral_name if model_type == "mixtral" else str
    save(folder, {rename(name): values for name, values in tensors.items()})
    return tensors

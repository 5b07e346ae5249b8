"""Tiny multimodal checkpoints: one written with NumPy alone, and each family from transformers."""

import numpy as np
from safetensors.numpy import load_file, save_file

from . import decoders
from .checkpoints import WIDTH, checkpoint, random_tensors, write_json
from .models import read_json

TOWER, TILE, PATCH = 32, 32, 8
PROCESSING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}


def smolvlm(folder, change=None, **vision):
    """`change` may edit the tensors before they are saved. Returns them."""
    text = checkpoint(folder)
    layer = {f"self_attn.{x}_proj": (TOWER, TOWER) for x in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": (TOWER,), "layer_norm2": (TOWER,)}
    layer |= {"mlp.fc1": (48, TOWER), "mlp.fc2": (TOWER, 48)}
    modules = {f"encoder.layers.0.{name}": shape for name, shape in layer.items()}
    modules |= {"embeddings.patch_embedding": (TOWER, 3, PATCH, PATCH), "post_layernorm": (TOWER,)}
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in modules.items()}
    shapes["embeddings.position_embedding.weight"] = (16, TOWER)
    shapes = {f"model.vision_model.{name}": shape for name, shape in shapes.items()}
    shapes["model.connector.modality_projection.proj.weight"] = (WIDTH, 4 * TOWER)
    tensors = {name.replace("model.", "model.text_model."): t for name, t in text.items()}
    tensors |= random_tensors(shapes, seed=2)
    if change:
        change(tensors)
    save_file(tensors, folder / "model.safetensors")
    sizes = {
        "hidden_size": TOWER, "intermediate_size": 48, "num_hidden_layers": 1,
        "num_attention_heads": 2, "image_size": TILE, "patch_size": PATCH,
    }  # fmt: skip
    sections = {"text_config": read_json(folder / "config.json")}
    sections["vision_config"] = sizes | vision
    write_json(folder / "config.json", {"model_type": "idefics3", **sections})
    write_json(folder / "preprocessor_config.json", PROCESSING)
    write_json(folder / "chat_template.json", {"chat_template": "{{ messages[0].content }}"})
    return tensors


_SIZES = {"hidden_size": TOWER, "intermediate_size": 96}
_SIGLIP = _SIZES | {
    "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 64, "patch_size": PATCH
}  # fmt: skip
_QWEN = _SIZES | {"depth": 4, "num_heads": 2, "out_hidden_size": WIDTH}
_QWEN3 = _QWEN | {"patch_size": PATCH, "num_position_embeddings": 25}
_DEEPSTACK = _QWEN3 | {"deepstack_visual_indexes": [1, 2]}
_GEMMA4 = _SIZES | {
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16,
    "patch_size": 4, "position_embedding_size": 64,
}  # fmt: skip
_CONFORMER = {
    "hidden_size": TOWER, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 96,
    "subsampling_conv_channels": [128, 4],
}  # fmt: skip
_UNIFIED = {"patch_size": 4, "mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}


def _text(case="granite", **changes):
    config = decoders.build(case)[0]
    if case == "granite":  # only for its sizes
        config = {key: size for key, size in config.items() if key.startswith(("num", "hid", "vo"))}
        config |= {"intermediate_size": 96, "bos_token_id": 0, "eos_token_id": 1}
    return config | {"pad_token_id": 0} | changes


def _rotating(sections, **changes):
    rope = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": sections}
    return _text(rope_parameters=rope, **changes)


def cases():
    """By name: the model type, the text model's settings, the tower's, and any others."""
    qwen2 = _rotating([2, 3, 3], rms_norm_eps=1e-12)  # llama.cpp takes 0 for it.
    qwen3 = _rotating([6, 5, 5], head_dim=32)
    clipped = _GEMMA4 | {"use_clipped_linears": True}
    square = _SIGLIP | {"intermediate_size": TOWER, "image_size": 76}  # with pixels left over
    return {
        "idefics3": ("idefics3", _text(model_type="llama"), _SIGLIP, {"scale_factor": 2}),
        "smolvlm-square": ("smolvlm", _text(model_type="llama"), square, {"scale_factor": 3}),
        "gemma3": ("gemma3", _text("gemma3"), _SIGLIP, {"mm_tokens_per_image": 16}),
        "gemma4": ("gemma4", _text("gemma4-e"), clipped, {"audio_config": _CONFORMER}),
        "gemma4-deaf": ("gemma4", _text("gemma4"), _GEMMA4 | {"standardize": True}, {}),
        "gemma4_unified": ("gemma4_unified", _text("gemma4", model_type="gemma4_unified_text"),
                           _UNIFIED, {"audio_config": {}}),
        "mistral3": ("mistral3", _text("ministral3"), _SIGLIP | {
            "model_type": "pixtral", "hidden_act": "silu", "image_size": 256}, {}),
        "qwen2_vl": ("qwen2_vl", qwen2, {
            "depth": 3, "num_heads": 2, "embed_dim": TOWER, "hidden_size": WIDTH}, {}),
        "qwen2_5_vl": ("qwen2_5_vl", qwen2, _QWEN | {"fullatt_block_indexes": [1, 3]}, {}),
        "qwen3_vl": ("qwen3_vl", qwen3, _DEEPSTACK, {}),
        "qwen3_vl_moe": ("qwen3_vl_moe", qwen3 | _EXPERTS, _DEEPSTACK, {}),
        "qwen3_5": ("qwen3_5", _text("qwen3_5"), _QWEN3, {}),
    }  # fmt: skip


def from_transformers(folder, case):
    """Every value is random and large, so that a mix-up shows."""
    import torch
    import transformers

    from .oracles import bpe_tokenizer

    model_type, text, vision, others = cases()[case]
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(vision), **others
    )
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, values in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            values.fill_((1.5 + torch.rand(())) * (-1 if name.endswith("_min") else 1))
        elif values.ndim == 1:
            values.normal_(1.0 if values.mean() > 0.5 or "std_scale" in name else 0.0, 0.2)
            values *= 0.4 if model_type.startswith("gemma4") and "q_norm" in name else 1
        else:
            is_stack = "experts" in name or "pos" in name
            values.normal_(0, (values.shape[-1] if is_stack else np.prod(values.shape[1:])) ** -0.5)
    model.save_pretrained(folder)
    tokenizer = bpe_tokenizer()
    tokenizer.add_special_tokens(["[IMG_BREAK]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {})
    own = {"do_normalize": True, "image_seq_length": 16, "size": {"longest_edge": 128}}
    write_json(folder / "preprocessor_config.json", PROCESSING | own)


def as_published(folder):
    """Gives a checkpoint of transformers 5 the older names and settings that are on the Hub."""
    config, tensors = read_json(folder / "config.json"), load_file(folder / "model.safetensors")
    if config["model_type"] == "gemma3":
        tensors = {n.replace("tower.", "tower.vision_model."): t for n, t in tensors.items()}
    if config["model_type"].startswith("qwen2"):
        config = config.pop("text_config") | config
        rope = config.pop("rope_parameters")
        config["rope_scaling"] = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        config["rope_theta"] = rope["rope_theta"]
    if config["model_type"] == "qwen3_vl_moe":
        for name in (name for name in tensors if ".experts." in name):
            if tensors[name].shape[1 if name.endswith("gate_up_proj") else 2] != WIDTH:
                tensors[name] = tensors[name].transpose(0, 2, 1).copy()
    write_json(folder / "config.json", config)
    save_file(tensors, folder / "model.safetensors")

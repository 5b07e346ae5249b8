"""Small image and video models: Flux under its authors' names, and others built by diffusers."""

import numpy as np


def flux_tensors(width=256, dtype=np.float32):
    """One block of each kind, with the real model's inputs and head size."""
    linears = {"img_in": (width, 64), "txt_in": (width, 256), "final_layer.linear": (64, width)}
    linears["final_layer.adaLN_modulation.1"] = (2 * width, width)
    for name, inputs in (("time_in", 256), ("guidance_in", 256), ("vector_in", 768)):
        linears |= {f"{name}.in_layer": (width, inputs), f"{name}.out_layer": (width, width)}
    per_stream = {"mod.lin": (6, 1), "attn.qkv": (3, 1), "attn.proj": (1, 1)}
    per_stream |= {"mlp.0": (4, 1), "mlp.2": (1, 4)}
    multiples = {
        f"double_blocks.0.{stream}_{name}": shape
        for stream in ("img", "txt")
        for name, shape in per_stream.items()
    }
    single = {"linear1": (7, 1), "linear2": (1, 5), "modulation.lin": (3, 1)}
    multiples |= {f"single_blocks.0.{name}": shape for name, shape in single.items()}
    linears |= {name: (a * width, b * width) for name, (a, b) in multiples.items()}

    random, tensors = np.random.default_rng(0), {}
    for name, (rows, columns) in linears.items():
        tensors[f"{name}.weight"] = random.standard_normal((rows, columns), "f4") * columns**-0.5
        tensors[f"{name}.bias"] = random.normal(0, 0.1, rows)
    for module in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        for kind in ("query", "key"):
            tensors[f"{module}.norm.{kind}_norm.scale"] = random.normal(1, 0.1, 128)
    return {name: values.astype(dtype) for name, values in tensors.items()}


def diffusers_model(family):
    """A model whose weights are large enough for every block to matter, and inputs for it."""
    import diffusers
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, inputs = DIFFUSERS_BUILDERS[family](diffusers, torch)
    with torch.no_grad():
        for name, values in model.named_parameters():
            if values.ndim == 1:
                values.normal_(float(name.endswith("weight")), 0.1)
            else:
                values.normal_(0, values[0].numel() ** -0.5)
    return model.eval(), inputs


_HEADS = {"num_attention_heads": 2, "attention_head_dim": 128}


def _flux(diffusers, torch):
    model = diffusers.FluxTransformer2DModel(
        num_layers=2, num_single_layers=2, joint_attention_dim=256, pooled_projection_dim=256,
        guidance_embeds=True, **_HEADS,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(1, 16, 64),
        "encoder_hidden_states": torch.randn(1, 8, 256),
        "pooled_projections": torch.randn(1, 256),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.zeros(8, 3),
    }


def _sd3(diffusers, torch):
    model = diffusers.SD3Transformer2DModel(
        num_layers=2, joint_attention_dim=256, caption_projection_dim=256, qk_norm="rms_norm",
        pooled_projection_dim=256, pos_embed_max_size=8, sample_size=8, **_HEADS,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(1, 16, 8, 8),
        "encoder_hidden_states": torch.randn(1, 8, 256),
        "pooled_projections": torch.randn(1, 256),
        "timestep": torch.tensor([500.0]),
    }


def _sdxl(diffusers, torch):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 256), layers_per_block=1, cross_attention_dim=256,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), use_linear_projection=True,
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), addition_embed_type="text_time",
        addition_time_embed_dim=32, projection_class_embeddings_input_dim=256,
    )  # fmt: skip
    return model, {
        "sample": torch.randn(1, 4, 8, 8),
        "timestep": 500,
        "encoder_hidden_states": torch.randn(1, 8, 256),
        "added_cond_kwargs": {"text_embeds": torch.randn(1, 64), "time_ids": torch.rand(1, 6)},
    }


def _wan(diffusers, torch):
    model = diffusers.WanTransformer3DModel(num_layers=2, text_dim=256, ffn_dim=512, **_HEADS)
    return model, {
        "hidden_states": torch.randn(1, 16, 2, 4, 4),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 8, 256),
    }


def _qwen_image(diffusers, torch):
    model = diffusers.QwenImageTransformer2DModel(num_layers=2, joint_attention_dim=256, **_HEADS)
    return model, {
        "hidden_states": torch.randn(1, 16, 64),
        "encoder_hidden_states": torch.randn(1, 8, 256),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [(1, 4, 4)],
    }


def _z_image(diffusers, torch):
    model = diffusers.ZImageTransformer2DModel(
        dim=256, n_layers=2, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=256
    )
    return model, {
        "x": [torch.randn(16, 1, 8, 8)],
        "t": torch.tensor([0.5]),
        "cap_feats": [torch.randn(8, 256)],
    }


def _sd1(diffusers, torch):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 256), layers_per_block=1, cross_attention_dim=256,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    text = torch.randn(1, 8, 256)
    return model, {"sample": torch.randn(1, 4, 8, 8), "timestep": 5, "encoder_hidden_states": text}


def _prompted(torch, *latent):
    return {
        "hidden_states": torch.randn(1, *latent),
        "encoder_hidden_states": torch.randn(1, 8, 256),
        "timestep": torch.tensor([0.5]),
    }


def _lumina_2(diffusers, torch):
    model = diffusers.Lumina2Transformer2DModel(
        hidden_size=256, num_layers=2, num_refiner_layers=1, num_attention_heads=2, num_kv_heads=2,
        axes_dim_rope=(32, 48, 48), cap_feat_dim=256,
    )  # fmt: skip
    return model, _prompted(torch, 16, 8, 8) | {"encoder_attention_mask": torch.ones(1, 8).bool()}


def _ltx(diffusers, torch):
    model = diffusers.LTXVideoTransformer3DModel(
        num_layers=2, cross_attention_dim=256, caption_channels=256, **_HEADS
    )
    sizes = {"num_frames": 1, "height": 4, "width": 4, "encoder_attention_mask": torch.ones(1, 8)}
    return model, _prompted(torch, 16, 128) | sizes


def _hunyuan_video(diffusers, torch):
    model = diffusers.HunyuanVideoTransformer3DModel(
        num_layers=1, num_single_layers=1, text_embed_dim=256, **_HEADS
    )
    return model, _prompted(torch, 16, 2, 4, 4) | {
        "encoder_attention_mask": torch.ones(1, 8),
        "pooled_projections": torch.randn(1, 768),
        "guidance": torch.tensor([3.5]),
    }


def _hidream(diffusers, torch):
    model = diffusers.HiDreamImageTransformer2DModel(
        patch_size=2, in_channels=16, num_layers=1, num_single_layers=1, text_emb_dim=256,
        caption_channels=[256, 256], llama_layers=[0, 1], axes_dims_rope=(64, 32, 32),
        max_resolution=(8, 8), num_routed_experts=2, **_HEADS,
    )  # fmt: skip
    return model, {
        "hidden_states": torch.randn(1, 16, 8, 8),
        "timesteps": torch.tensor([500.0]),
        "encoder_hidden_states_t5": torch.randn(1, 8, 256),
        "encoder_hidden_states_llama3": torch.randn(2, 1, 8, 256),
        "pooled_embeds": torch.randn(1, 256),
    }


def _cosmos(diffusers, torch):
    model = diffusers.CosmosTransformer3DModel(
        num_layers=2, text_embed_dim=256, concat_padding_mask=False, max_size=(4, 8, 8), **_HEADS
    )
    return model, _prompted(torch, 16, 2, 4, 4)


def _aura_flow(diffusers, torch):
    model = diffusers.AuraFlowTransformer2DModel(
        num_mmdit_layers=1, num_single_dit_layers=1, joint_attention_dim=256, sample_size=8,
        caption_projection_dim=256, pos_embed_max_size=16, **_HEADS,
    )  # fmt: skip
    return model, _prompted(torch, 4, 8, 8)


# Each key is an architecture, and after a slash the model, where there are several.
DIFFUSERS_BUILDERS = {
    "flux": _flux, "sd3": _sd3, "sdxl": _sdxl, "wan": _wan, "qwen_image": _qwen_image,
    "lumina2/z-image": _z_image, "lumina2": _lumina_2, "sd1": _sd1, "ltxv": _ltx,
    "hyvid": _hunyuan_video, "hidream": _hidream, "cosmos": _cosmos, "aura": _aura_flow,
}  # fmt: skip

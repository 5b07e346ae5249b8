"""Stable Diffusion 3 and 3.5."""

from .image import image_family

FAMILIES = [
    image_family(
        "sd3",
        "Stable Diffusion 3",
        classes=("SD3Transformer2DModel",),
        signs=("joint_blocks.0.x_block.attn.qkv.weight",),
        diffusers_signs=(
            "transformer_blocks.0.attn.add_q_proj.weight",
            "pos_embed.proj.weight",
            "time_text_embed.text_embedder.linear_1.weight",
            "proj_out.weight",
        ),
        ends="final_layer norm_out proj_out",
    )
]

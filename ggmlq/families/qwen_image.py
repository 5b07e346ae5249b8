"""Qwen-Image, whose authors use diffusers' names."""

from .image import image_family

FAMILIES = [
    image_family(
        "qwen_image",
        "Qwen-Image",
        classes=("QwenImageTransformer2DModel",),
        signs=("transformer_blocks.0.img_mod.1.weight", "txt_norm.weight", "proj_out.weight"),
        ends="img_in txt_in norm_out proj_out",
    )
]

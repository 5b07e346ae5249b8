"""Stable Diffusion XL's U-Net.

Its convolutions keep their shapes and stay floats. ComfyUI-GGUF's own converter reshapes them to
quantize them, but then neither diffusers nor stable-diffusion.cpp can load the file.
"""

from .image import image_family

FAMILIES = [
    image_family(
        "sdxl",
        "Stable Diffusion XL",
        classes=("UNet2DConditionModel",),
        signs=("label_emb.0.0.weight", "input_blocks.0.0.weight", "out.2.weight"),
        diffusers_signs=("add_embedding.linear_1.weight", "conv_in.weight", "conv_out.weight"),
        unless=(  # Stable Video Diffusion
            "input_blocks.1.0.time_mixer.mix_factor",
            "mid_block.resnets.0.time_mixer.mix_factor",
        ),
        ends="label_emb",
        keeps_prefix=True,
    )
]

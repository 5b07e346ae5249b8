"""Flux, and the models that ComfyUI-GGUF loads as Flux: Flux 2 and Chroma."""

from .image import image_family

FAMILIES = [
    image_family(
        "flux",
        "Flux",
        classes=("FluxTransformer2DModel",),
        signs=("double_blocks.0.img_attn.proj.weight", "txt_in.weight"),
        diffusers_signs=(
            "transformer_blocks.0.attn.norm_added_k.weight",
            "single_transformer_blocks.0.proj_mlp.weight",
            "x_embedder.weight",
            "proj_out.weight",
        ),
        ends="img_in txt_in time_in vector_in guidance_in final_layer distilled_guidance_layer "
        "double_stream_modulation_img double_stream_modulation_txt single_stream_modulation "
        "norm_out proj_out",
    )
]

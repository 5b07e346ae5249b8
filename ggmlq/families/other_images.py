"""ComfyUI-GGUF's other architectures. Only Lumina 2 is recognised; the rest must be named."""

from .image import image_family

_ENDS = "final_layer final_linear norm_out proj_out"

FAMILIES = [
    image_family(name, name, ends=_ENDS, keeps_prefix=True)
    for name in ("aura", "cosmos", "hidream", "hyvid", "ltxv", "sd1")
] + [
    image_family(
        "lumina2",
        "Lumina 2 or Z-Image",
        classes=("ZImageTransformer2DModel",),
        signs=("cap_embedder.1.weight", "context_refiner.0.attention.qkv.weight"),
        diffusers_signs=("cap_embedder.1.weight", "all_x_embedder.2-1.weight", "x_pad_token"),
        ends=f"{_ENDS} all_final_layer",
    ),
    # Under this loader's name, a model of any family may get any of ggml's types.
    image_family(
        "stable-diffusion.cpp",
        "stable-diffusion.cpp",
        ends=f"{_ENDS} all_final_layer img_in txt_in time_in vector_in guidance_in label_emb "
        "time_projection img_emb head",
    ),
]

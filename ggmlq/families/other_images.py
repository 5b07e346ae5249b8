"""ComfyUI-GGUF's other architectures. They are not recognised, and must be named."""

from .image import image_family

FAMILIES = [
    image_family(name, name, ends="final_layer final_linear norm_out proj_out", keeps_prefix=True)
    for name in ("aura", "cosmos", "hidream", "hyvid", "ltxv", "lumina2", "sd1")
]

"""Wan 2.1 and 2.2, which make video. The patch embedding has rank 5, and keeps it."""

from .image import image_family

FAMILIES = [
    image_family(
        "wan",
        "Wan",
        classes=("WanModel", "VaceWanModel", "WanTransformer3DModel", "WanVACETransformer3DModel"),
        signs=("blocks.0.self_attn.norm_q.weight", "text_embedding.2.weight", "head.modulation"),
        diffusers_signs=(
            "blocks.0.scale_shift_table",
            "condition_embedder.time_proj.weight",
            "patch_embedding.weight",
        ),
        ends="time_projection img_emb head motion_encoder proj_out",
    )
]

"""SigLIP, the tower of SmolVLM and of Gemma 3."""

from ...settings import Settings
from ..family import Table
from ..parts.tables import module
from .encoder import BLOCK, INNER, WIDTH, patch_rule, vision_metadata


def with_patches_per_side(config: Settings) -> Settings:
    """Pixels that fill no whole patch are ignored, as in SmolVLM's 384 by 14."""
    return config.changed(patches_per_side=config.count("image_size") // config.count("patch_size"))


def siglip_table(kind: str, tower: str, rules: list[Table], **defaults: int) -> Table:
    """Returns the table of the module `tower`, with the `rules` of what follows it."""
    layer = f"{tower}.encoder.layers.{{n}}"
    positions = "patches_per_side * patches_per_side"
    return {
        "layers": "num_hidden_layers",
        "defaults": {
            INNER: 3072, "num_hidden_layers": 12, "image_size": 224, "layer_norm_eps": 1e-6,
            "hidden_act": "gelu_pytorch_tanh", **defaults,
        },
        "metadata": vision_metadata(kind, "layer_norm_eps"),
        "tensors": [
            patch_rule(f"{tower}.embeddings.patch_embedding", bias=True),
            module(f"{tower}.embeddings.position_embedding", "v.position_embd", positions, WIDTH,
                   float32=True),
            module(f"{layer}.layer_norm1", f"{BLOCK}.ln1", WIDTH, bias=True),
            module(f"{layer}.layer_norm2", f"{BLOCK}.ln2", WIDTH, bias=True),
            *(module(f"{layer}.self_attn.{x}_proj", f"{BLOCK}.attn_{x}", WIDTH, WIDTH, bias=True)
              for x in ("q", "k", "v", "out")),
            module(f"{layer}.mlp.fc1", f"{BLOCK}.ffn_up", INNER, WIDTH, bias=True),
            module(f"{layer}.mlp.fc2", f"{BLOCK}.ffn_down", WIDTH, INNER, bias=True),
            module(f"{tower}.post_layernorm", "v.post_ln", WIDTH, bias=True),
            {"from": f"{tower}.embeddings.position_ids", "drop": True},
            {"from": f"{tower}.head.*", "drop": True},  # It pools for SigLIP's own training.
            *rules,
        ],
    }  # fmt: skip

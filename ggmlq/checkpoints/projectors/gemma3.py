"""Gemma 3: SigLIP, whose patches are averaged down to a fixed number of tokens."""

from ...model.metadata import Kind, Value
from ...settings import Settings
from ..family import Table
from ..parts.tables import PLUS_ONE, module
from .encoder import TEXT_WIDTH, WIDTH, Encoder, activation_flag, square_root
from .siglip import siglip_table, with_patches_per_side

_USUAL_POOLING = 4  # which llama.cpp assumes


class Gemma3(Encoder):
    modules = ("vision_tower", "multi_modal_projector")
    was_misnamed = True
    processor, is_square = "Gemma3ImageProcessorPil", True

    @property
    def table(self) -> Table:
        norm = "multi_modal_projector.mm_soft_emb_norm"
        projection = {
            "from": "multi_modal_projector.mm_input_projection_weight",
            "to": "mm.input_projection.weight",
            "shape": [WIDTH, TEXT_WIDTH],
            "float32": True,
        }
        rules = [module(norm, "mm.soft_emb_norm", WIDTH, steps=[PLUS_ONE]), projection]
        sizes = {WIDTH: 768, "num_attention_heads": 12, "patch_size": 16}
        return siglip_table("gemma3", "vision_tower", rules, **sizes)

    def rename(self, name: str) -> str:
        return name.replace("vision_tower.vision_model", "vision_tower")  # before transformers 5

    def configure(self, config: Settings, whole: Settings) -> Settings:
        tokens = whole.changed(mm_tokens_per_image=whole.get("mm_tokens_per_image", 256))
        side = square_root(tokens, "mm_tokens_per_image")
        return with_patches_per_side(config).changed(tokens_per_side=side)

    def values(self, config: Settings, processing: Settings) -> dict[str, Value]:
        values = activation_flag(config)
        pooling = config.count("patches_per_side / tokens_per_side")
        if pooling != _USUAL_POOLING:
            values["vision.projector.scale_factor"] = Value.of(Kind.U32, pooling)
        return values

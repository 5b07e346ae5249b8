"""SmolVLM and Idefics 3: SigLIP on each tile, whose neighbouring patches are then joined."""

from ...model.metadata import Kind, Value
from ...settings import Settings
from ..family import Table
from ..parts.tables import module
from .encoder import TEXT_WIDTH, WIDTH, Encoder, activation_flag
from .siglip import siglip_table, with_patches_per_side

_USUAL_TILES = 4  # along a picture's longer side


class SmolVlm(Encoder):
    modules = ("vision_model", "connector")
    was_misnamed = True
    processor, is_square = "Idefics3ImageProcessorPil", True

    @property
    def table(self) -> Table:
        joined = f"{WIDTH} * scale_factor * scale_factor"
        rule = module("connector.modality_projection.proj", "mm.model.fc", TEXT_WIDTH, joined)
        sizes = {WIDTH: 1152, "num_attention_heads": 16, "patch_size": 32}
        table = siglip_table("idefics3", "vision_model", [rule], **sizes)
        table["metadata"]["vision.projector.scale_factor"] = "scale_factor"
        return table

    def configure(self, config: Settings, whole: Settings) -> Settings:
        return with_patches_per_side(config).changed(scale_factor=whole.get("scale_factor", 2))

    def values(self, config: Settings, processing: Settings) -> dict[str, Value]:
        tile, size = config.count("image_size"), processing.section("size")
        edge = size.count("longest_edge") if size.get("longest_edge") else _USUAL_TILES * tile
        if not processing.flag("do_image_splitting", True):
            edge = tile
        return activation_flag(config) | {"vision.preproc_image_size": Value.of(Kind.U32, edge)}

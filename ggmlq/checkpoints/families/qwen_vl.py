"""The text models of Qwen2-VL, 2.5-VL and 3-VL, which rotate by a token's time, row and column."""

from ...model import views
from ...model.metadata import Kind, Value
from ...model.tensor import LazyTensor
from ...runtimes.layer_rules import DEEPSTACK_KEY
from ...settings import Settings
from ..family import Checkpoint, Extras, Table
from ..parts.rope import rope_kind, rope_section, with_rope_section
from .llama import llama_table
from .qwen import Qwen2, qwen3_table
from .qwen_moe import Qwen3Moe

DEEPSTACK, _SECTIONS = "deepstack_visual_indexes", "mrope_section"
_QWEN3_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128000}


class Qwen2Vl(Qwen2):
    architecture = "qwen2vl"

    @property
    def table(self) -> Table:
        defaults: Table = {
            "rope_theta": 1e6,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 32768,
        }
        return llama_table(reorder=False, qkv_bias=True, use_sliding_window=False, **defaults)

    def configure(self, checkpoint: Checkpoint) -> Settings:
        config = checkpoint.config
        if rope_kind(config) != "mrope":  # This is the first checkpoints' word for no scaling.
            return config
        return with_rope_section(config, {**rope_section(config).values, "rope_type": "default"})

    def extras(self, config: Settings) -> Extras:
        return Extras(_rope_sections(config, [16, 24, 24]), [])


class Qwen3Vl(Qwen2):
    architecture = "qwen3vl"

    @property
    def table(self) -> Table:
        return qwen3_table(head_dim=128, **_QWEN3_DEFAULTS)

    def extras(self, config: Settings) -> Extras:
        return Extras(_qwen3_values(config), [])


class Qwen3VlMoe(Qwen3Moe):
    architecture = "qwen3vlmoe"

    @property
    def table(self) -> Table:
        table = super().table
        del table["requires"]["norm_topk_prob"]  # This model always normalises.
        table["defaults"] |= _QWEN3_DEFAULTS
        return table

    def extras(self, config: Settings) -> Extras:
        return Extras(super().extras(config).values | _qwen3_values(config), [])

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        """The published stacks have their inputs first. As in transformers, the shape tells."""
        width, inner = map(checkpoint.config.count, ("hidden_size", "moe_intermediate_size"))
        shapes = {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}

        def outputs_first(tensor: LazyTensor) -> LazyTensor:
            shape = shapes.get(tensor.name.rpartition(".experts.")[2])
            is_turned = tensor.size and tensor.shape[1:] != shape == tensor.shape[:0:-1]
            return views.each_transposed(tensor) if is_turned else tensor

        return super().prepare(list(map(outputs_first, stored)), checkpoint)


def deepstack_layers(vision_config: Settings) -> list[int]:
    """Returns the tower's layers whose results are added to the text model's first layers."""
    if vision_config.get(DEEPSTACK) is None:
        return [8, 16, 24]
    return vision_config.indices(DEEPSTACK)


def _qwen3_values(config: Settings) -> dict[str, Value]:
    has_tower = config.get("vision_config") is not None
    count = len(deepstack_layers(config.section("vision_config"))) if has_tower else 0
    return _rope_sections(config, [24, 20, 20]) | {DEEPSTACK_KEY: Value.of(Kind.U32, count)}


def _rope_sections(config: Settings, usual: list[int]) -> dict[str, Value]:
    rope, pairs = rope_section(config), config.count("head_dim / 2")
    sections = usual if rope.get(_SECTIONS) is None else rope.indices(_SECTIONS)
    if len(sections) != 3 or sum(sections) != pairs:
        raise rope.wrong(_SECTIONS, f"a list of three sizes that add up to {pairs}")
    return {"rope.dimension_sections": Value.array(Kind.I32, [*sections, 0])}

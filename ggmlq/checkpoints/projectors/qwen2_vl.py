"""Qwen2-VL and Qwen2.5-VL, which take a picture of any size as two equal frames of a video."""

from dataclasses import replace

from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import Tensors
from ...runtimes.layer_rules import period_of
from ...settings import Settings
from ..family import Table
from ..parts.tables import module
from .encoder import (
    AS_IN_CLIP,
    BLOCK,
    INNER,
    TEXT_WIDTH,
    WIDTH,
    Encoder,
    activation_flag,
    check_rope_base,
    gated_rules,
    patch_rule,
    reshaped,
    vision_metadata,
)

LAYER, PATCHES, MERGED = "visual.blocks.{n}", "visual.patch_embed.proj", f"4 * {WIDTH}"
_FRAMES = 2
_UNUSED_IMAGE_SIZE = 560  # llama.cpp needs the key.


class QwenEncoder(Encoder):
    """What the towers of all generations share."""

    modules = ("visual", "vision_tower")
    processor = "Qwen2VLImageProcessorPil"

    def rename(self, name: str) -> str:
        return name.replace("vision_tower", "visual")  # MLX has its own name for it.

    def prepare(self, tensors: Tensors, config: Settings, text_model: LazyModel) -> Tensors:
        """Splits the convolution over both frames into one for each."""
        name, width, side = f"{PATCHES}.weight", config.count(WIDTH), config.count("patch_size")
        if name not in tensors:
            return tensors
        stored = width, 3, _FRAMES, side, side
        planes = reshaped(tensors[name], stored, (width * 3 * _FRAMES, side * side))
        first, second = (
            replace(views.row_runs(planes, _FRAMES, frame, 1), shape=(width, 3, side, side))
            for frame in range(_FRAMES)
        )
        return tensors | {name: first, f"{name}.1": second}


class Qwen2Vl(QwenEncoder):
    usual_processing = AS_IN_CLIP
    was_misnamed = True

    @property
    def table(self) -> Table:
        rules = [
            module(f"{LAYER}.mlp.fc1", f"{BLOCK}.ffn_up", INNER, WIDTH, bias=True),
            module(f"{LAYER}.mlp.fc2", f"{BLOCK}.ffn_down", WIDTH, INNER, bias=True),
            *_attention_and_merger(norm_bias=True),
        ]
        defaults = {"mlp_ratio": 4, INNER: f"mlp_ratio * {WIDTH}", "hidden_act": "quick_gelu"}
        return qwen_table("qwen2vl_merger", rules, defaults, norm_bias=True)

    def configure(self, config: Settings, whole: Settings) -> Settings:
        return config.changed(hidden_size=config.get("embed_dim", 1280), intermediate_size=None)

    def values(self, config: Settings, processing: Settings) -> dict[str, Value]:
        check_rope_base(config, 10000)
        return activation_flag(config)


class Qwen25Vl(QwenEncoder):
    usual_processing = AS_IN_CLIP
    was_misnamed = True

    @property
    def table(self) -> Table:
        rules = gated_rules(f"{LAYER}.mlp", bias=True) + _attention_and_merger(norm_bias=False)
        defaults = {
            WIDTH: 3584, INNER: 3420, "hidden_act": "silu", "fullatt_block_indexes": [7, 15, 23, 31]
        }  # fmt: skip
        table = qwen_table("qwen2.5vl_merger", rules, defaults, norm_bias=False)
        table["requires"]["window_size"] = [112]
        return table

    def values(self, config: Settings, processing: Settings) -> dict[str, Value]:
        check_rope_base(config, 10000)
        full = config.indices("fullatt_block_indexes")
        period = period_of([n in full for n in range(config.count("depth", most=1 << 16))], 8)
        if period is None:
            raise config.wrong("fullatt_block_indexes", "every so many layers for llama.cpp")
        return activation_flag(config) | {"vision.n_wa_pattern": Value.of(Kind.U32, period)}


def qwen_table(kind: str, rules: list[Table], defaults: Table, *, norm_bias: bool) -> Table:
    sizes = {"image_size": _UNUSED_IMAGE_SIZE, "patch_size": 14, "depth": 32, "num_heads": 16}
    counts = {"vision.block_count": "depth", "vision.attention.head_count": "num_heads"}
    second_frame = {"from": f"{PATCHES}.weight.1", "to": "v.patch_embd.weight.1"}
    return {
        "layers": "depth",
        "defaults": sizes | defaults,
        "requires": {"spatial_merge_size": [2], "temporal_patch_size": [_FRAMES]},
        "metadata": vision_metadata(kind, 1e-6) | counts,
        "tensors": [
            patch_rule(PATCHES),
            patch_rule(PATCHES) | second_frame,
            module(f"{LAYER}.norm1", f"{BLOCK}.ln1", WIDTH, bias=norm_bias),
            module(f"{LAYER}.norm2", f"{BLOCK}.ln2", WIDTH, bias=norm_bias),
            module(f"{LAYER}.attn.proj", f"{BLOCK}.attn_out", WIDTH, WIDTH, bias=True),
            {"from": "*.inv_freq", "drop": True},
            *rules,
        ],
    }


def _attention_and_merger(*, norm_bias: bool) -> list[Table]:
    thirds = {"q": [0, WIDTH], "k": [WIDTH, f"2 * {WIDTH}"], "v": [f"2 * {WIDTH}"]}
    return [
        *(
            module(f"{LAYER}.attn.qkv", f"{BLOCK}.attn_{x}", WIDTH, WIDTH, bias=True, rows=rows)
            for x, rows in thirds.items()
        ),
        module("visual.merger.ln_q", "v.post_ln", WIDTH, bias=norm_bias),
        module("visual.merger.mlp.0", "mm.0", MERGED, MERGED, bias=True),
        module("visual.merger.mlp.2", "mm.2", TEXT_WIDTH, MERGED, bias=True),
    ]

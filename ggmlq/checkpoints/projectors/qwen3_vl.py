"""Qwen3-VL and Qwen3.5. Some of Qwen3-VL's layers also feed the text model's first layers."""

import re
from dataclasses import dataclass

from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import Tensors
from ...settings import Settings
from ..families.qwen_vl import DEEPSTACK, deepstack_layers
from ..family import Table
from ..parts.tables import module
from .encoder import BLOCK, INNER, TEXT_WIDTH, WIDTH, activation_flag, check_rope_base, square_root
from .qwen2_vl import LAYER, MERGED, PATCHES, QwenEncoder, qwen_table

_DEFAULTS = {
    WIDTH: 1152, INNER: 4304, "depth": 27, "patch_size": 16, "num_position_embeddings": 2304,
    "hidden_act": "gelu_pytorch_tanh",
}  # fmt: skip
_MERGER_NUMBER = re.compile(r"^visual\.deepstack_merger_list\.([0-9]{1,9})")


@dataclass(frozen=True)
class Qwen3Vl(QwenEncoder):
    has_deepstack: bool = True

    @property
    def table(self) -> Table:
        merger, deep = "visual.deepstack.{n}", {"bias": True, "in_layers": _feeds_text_model}
        rules = [
            {"from": f"{PATCHES}.bias", "to": "v.patch_embd.bias", "shape": [WIDTH]},
            module("visual.pos_embed", "v.position_embd", "num_position_embeddings", WIDTH,
                   float32=True),
            module(f"{LAYER}.attn.qkv", f"{BLOCK}.attn_qkv", f"3 * {WIDTH}", WIDTH, bias=True),
            module(f"{LAYER}.mlp.linear_fc1", f"{BLOCK}.ffn_up", INNER, WIDTH, bias=True),
            module(f"{LAYER}.mlp.linear_fc2", f"{BLOCK}.ffn_down", WIDTH, INNER, bias=True),
            module("visual.merger.norm", "v.post_ln", WIDTH, bias=True),
            module("visual.merger.linear_fc1", "mm.0", MERGED, MERGED, bias=True),
            module("visual.merger.linear_fc2", "mm.2", TEXT_WIDTH, MERGED, bias=True),
            module(f"{merger}.norm", "v.deepstack.{n}.norm", MERGED, **deep),
            module(f"{merger}.linear_fc1", "v.deepstack.{n}.fc1", MERGED, MERGED, **deep),
            module(f"{merger}.linear_fc2", "v.deepstack.{n}.fc2", TEXT_WIDTH, MERGED, **deep),
        ]  # fmt: skip
        table = qwen_table("qwen3vl_merger", rules, _DEFAULTS, norm_bias=True)
        table["metadata"]["vision.spatial_merge_size"] = 2
        return table

    def configure(self, config: Settings, whole: Settings) -> Settings:
        layers = deepstack_layers(config) if self.has_deepstack else []
        size = square_root(config, "num_position_embeddings") * config.count("patch_size")
        return config.changed(image_size=size, **{DEEPSTACK: layers})

    def values(self, config: Settings, processing: Settings) -> dict[str, Value]:
        check_rope_base(config, 10000)
        flags = [_feeds_text_model(config, n) for n in range(config.count("depth", most=1 << 16))]
        if sum(flags) != len(config.get(DEEPSTACK)):
            raise config.wrong(DEEPSTACK, f"different layers below {len(flags)}")
        deepstack = {"vision.is_deepstack_layers": Value.array(Kind.BOOL, flags)}
        return activation_flag(config) | deepstack

    def prepare(self, tensors: Tensors, config: Settings, text_model: LazyModel) -> Tensors:
        """Numbers each further merger by the layer that it follows, and not by its turn."""
        layers = config.get(DEEPSTACK)

        def by_layer(found: re.Match[str]) -> str:
            turn = int(found[1])
            return f"visual.deepstack.{layers[turn]}" if turn < len(layers) else found[0]

        tensors = super().prepare(tensors, config, text_model)
        return {_MERGER_NUMBER.sub(by_layer, name): tensor for name, tensor in tensors.items()}


def _feeds_text_model(config: Settings, layer: int) -> bool:
    return layer in config.get(DEEPSTACK)

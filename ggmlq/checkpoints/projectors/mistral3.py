"""Mistral 3: Pixtral's tower, whose neighbouring patches a matrix merges."""

from dataclasses import replace

from ...errors import BadValueError, printable
from ...model import views
from ...model.metadata import Value
from ...model.model import LazyModel
from ...model.tensor import Tensors
from ...runtimes.architecture import EMBEDDINGS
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
    vision_metadata,
)

_BREAK_TOKEN, BREAK = "[IMG_BREAK]", "v.token_embd.img_break"
_BIAS, _MERGED_SIDE = "multimodal_projector_bias", "spatial_merge_size"


class Mistral3(Encoder):
    modules = ("vision_tower", "multi_modal_projector")
    usual_processing = AS_IN_CLIP
    processor = "PixtralImageProcessorPil"

    @property
    def table(self) -> Table:
        layer, projector = "vision_tower.transformer.layers.{n}", "multi_modal_projector"
        attention, heads = f"{layer}.attention", "num_attention_heads"
        return {
            "layers": "num_hidden_layers",
            "defaults": {
                WIDTH: 1024, INNER: 4096, "num_hidden_layers": 24, heads: 16, "image_size": 1024,
                "patch_size": 16, "hidden_act": "gelu", _MERGED_SIDE: 2,
            },
            "metadata": vision_metadata("pixtral", 1e-5) | {f"vision.{_MERGED_SIDE}": _MERGED_SIDE},
            "tensors": [
                patch_rule("vision_tower.patch_conv"),
                module("vision_tower.ln_pre", "v.pre_ln", WIDTH),
                module(f"{layer}.attention_norm", f"{BLOCK}.ln1", WIDTH),
                module(f"{layer}.ffn_norm", f"{BLOCK}.ln2", WIDTH),
                module(f"{attention}.q_proj", f"{BLOCK}.attn_q", WIDTH, WIDTH, rotary=heads),
                module(f"{attention}.k_proj", f"{BLOCK}.attn_k", WIDTH, WIDTH, rotary=heads),
                module(f"{attention}.v_proj", f"{BLOCK}.attn_v", WIDTH, WIDTH),
                module(f"{attention}.o_proj", f"{BLOCK}.attn_out", WIDTH, WIDTH),
                *gated_rules(f"{layer}.feed_forward"),
                module(f"{projector}.norm", "mm.input_norm", WIDTH),
                module(f"{projector}.patch_merger.merging_layer", "mm.patch_merger", WIDTH,
                       f"{WIDTH} * {_MERGED_SIDE} * {_MERGED_SIDE}", float32=True),
                module(f"{projector}.linear_1", "mm.1", TEXT_WIDTH, WIDTH, bias=_BIAS),
                module(f"{projector}.linear_2", "mm.2", TEXT_WIDTH, TEXT_WIDTH, bias=_BIAS),
                {"from": BREAK, "to": BREAK},
            ],
        }  # fmt: skip

    def rename(self, name: str) -> str:
        return name.replace("vision_tower.vision_model", "vision_tower")  # MLX adds a level.

    def configure(self, config: Settings, whole: Settings) -> Settings:
        if whole.get("projector_hidden_act", "gelu") != "gelu":
            raise whole.wrong("projector_hidden_act", '"gelu" for llama.cpp')
        if whole.get("vision_feature_layer", -1) not in (-1, [-1], config.get("num_hidden_layers")):
            raise whole.wrong("vision_feature_layer", "-1 for llama.cpp")
        return config.changed(**{key: whole.get(key) for key in (_BIAS, _MERGED_SIDE)})

    def values(self, config: Settings, processing: Settings) -> dict[str, Value]:
        check_rope_base(config, 10000)
        return activation_flag(config)

    def prepare(self, tensors: Tensors, config: Settings, text_model: LazyModel) -> Tensors:
        """Adds the embedding of the token that ends each row of patches."""
        tokens = text_model.setting("tokenizer.ggml.tokens", [])
        if _BREAK_TOKEN not in tokens:
            raise BadValueError(
                f"{printable(text_model.path)} has no token {_BREAK_TOKEN}, which pictures need. "
                "Use the model's own tokenizer."
            )
        embedding = next(tensor for tensor in text_model.tensors if tensor.name == EMBEDDINGS[0])
        row = views.matrix_of(embedding, tokens.index(_BREAK_TOKEN))
        return tensors | {BREAK: replace(row, name=BREAK)}

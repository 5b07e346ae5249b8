"""GLM-4's dense models, and GLM-4.7-Flash, which llama.cpp takes for a DeepSeek."""

from collections.abc import Sequence
from typing import Any

from ...model.model import LazyModel
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import LAYER
from ..parts.layer_kinds import layer_count
from ..parts.rope import partial_rope
from ..parts.tables import module, varied, with_defaults
from .deepseek import DeepSeekV3
from .glm import Glm4Moe
from .llama import llama_table, require_usual_head_size

_WIDTH = "hidden_size"
_LITE_DEFAULTS: Table = {
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True,
    "routed_scaling_factor": 1.8, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
    "n_shared_experts": 1, "rms_norm_eps": 1e-5,
}  # fmt: skip


class Glm(Family):
    """The first GLM-4, of 2024, which llama.cpp takes for a ChatGLM."""

    architecture = "chatglm"
    tokenizer = Glm4Moe.tokenizer

    @property
    def table(self) -> Table:
        table = llama_table(
            reorder=False,
            qkv_bias="attention_bias",
            attention_bias=True,
            head_dim=128,
            num_key_value_heads=2,
            max_position_embeddings=131072,
            rms_norm_eps=1.5625e-7,
            partial_rotary_factor=0.5,
        )
        fused = module(
            f"{LAYER}.mlp.gate_up_proj", "blk.{n}.ffn_up", "2 * intermediate_size", _WIDTH
        )
        changes = dict.fromkeys(["ffn_gate", "ffn_up"])
        return varied(table | {"rope": False}, changes=changes, rules=[fused])

    def extras(self, config: Settings) -> Extras:
        require_usual_head_size(config)
        return partial_rope(config)


class Glm4(Glm):
    """GLM-4-0414 and GLM-Z1 also normalise what each block puts out."""

    architecture = "glm4"

    @property
    def table(self) -> Table:
        rules = [
            module(f"{LAYER}.post_self_attn_layernorm", "blk.{n}.post_attention_norm", _WIDTH),
            module(f"{LAYER}.post_mlp_layernorm", "blk.{n}.post_ffw_norm", _WIDTH),
        ]
        return varied(super().table, rules=rules)

    def extras(self, config: Settings) -> Extras:
        return partial_rope(config)


class Glm4MoeLite(DeepSeekV3):
    tokenizer = Glm4Moe.tokenizer

    def configure(self, checkpoint: Checkpoint) -> Settings:
        config = with_defaults(checkpoint.config, _LITE_DEFAULTS)
        if config.get("mlp_layer_types") is None:
            return config
        kinds = config.strings("mlp_layer_types")
        dense = kinds.count("dense")
        if kinds != _layer_types(dense, layer_count(config)):
            raise config.wrong("mlp_layer_types", "dense layers, then sparse ones, for llama.cpp")
        return config.changed(first_k_dense_replace=dense)

    def for_file(self, model: LazyModel) -> Family | None:
        return self if model.setting("tokenizer.ggml.pre") == "glm4" else None

    def config_changes(
        self, config: Settings, changes: dict[str, Any], layers: Sequence[int]
    ) -> dict[str, Any]:
        """Lists the dense layers, since transformers does not read their number."""
        dense = changes.get("first_k_dense_replace")
        if dense is None:
            return changes
        return changes | {"mlp_layer_types": _layer_types(dense, len(layers))}


def _layer_types(dense: int, count: int) -> list[str]:
    return ["dense"] * dense + ["sparse"] * (count - dense)

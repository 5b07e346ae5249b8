"""Nomic's BERT, which has rotary positions and a gated feed-forward block.

The table has the names of Nomic's own code, which transformers also saves by default.
"""

import re
from dataclasses import dataclass, replace
from typing import ClassVar

from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.rope import rope_kind, rope_section, rope_settings, with_rope_section
from ..parts.tables import module
from .bert import Bert, head_refusal
from .llama import require_usual_head_size

_LAYER = "encoder.layers.{n}"
_PROJECTIONS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
# These turn transformers' names into Nomic's.
_RENAMES = {
    r"^(nomic_)?bert\.": "",
    r"^layers\.": "encoder.layers.",
    r"embeddings\.LayerNorm": "emb_ln",
    r"self_attn\.o_proj": "attn.out_proj",
    "up_proj": "fc11",
    "gate_proj": "fc12",
    "down_proj": "fc2",
    "post_attention_layernorm": "norm1",
    "post_mlp_layernorm": "norm2",
}
_NOMICS_KEYS = {
    "hidden_size": "n_embd", "intermediate_size": "n_inner", "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head", "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}  # fmt: skip


@dataclass(frozen=True)
class NomicBert(Bert):
    is_fused: bool = True  # One matrix makes the queries, the keys and the values.

    architecture = "nomic-bert"
    head = ()  # llama.cpp loads none.
    never_used = re.compile(r"(cls|pooler|classifier)\.")
    fused_modules: ClassVar = {"attn.Wqkv": _PROJECTIONS}

    @property
    def table(self) -> Table:
        width, inner = "hidden_size", "intermediate_size"
        projections = [f"{_LAYER}.{x}" for x in (["attn.Wqkv"] if self.is_fused else _PROJECTIONS)]
        return {
            "layers": "num_hidden_layers",
            "defaults": {
                "layer_norm_eps": 1e-12, "type_vocab_size": 2, "rope_theta": 1000,
                "head_dim": f"{width} / num_attention_heads",
            },
            "requires": {
                "hidden_act": ["silu", "swish"],
                "activation_function": ["swiglu"],
                "moe_every_n_layers": [0],
                "rotary_emb_fraction": [1],
                "rotary_emb_scale_base": [None],
                "rotary_emb_interleaved": [False],
                "causal": [False],
                "prenorm": [False],
                "parallel_block": [False],
                "use_rms_norm": [False],
                "norm_mlp": [False],
            },
            "metadata": {
                "block_count": "num_hidden_layers",
                "context_length": "max_position_embeddings",
                "embedding_length": width,
                "feed_forward_length": inner,
                "attention.head_count": "num_attention_heads",
                "attention.layer_norm_epsilon": {"float": "layer_norm_eps"},
                "attention.causal": False,
                "tokenizer.ggml.token_type_count": "type_vocab_size",
            },
            "tensors": [
                module("embeddings.word_embeddings", "token_embd", "vocab_size", width),
                module("embeddings.token_type_embeddings", "token_types", "type_vocab_size", width,
                       float32=True),
                module("emb_ln", "token_embd_norm", width, bias=True),
                module(projections, "blk.{n}.attn_qkv", f"3 * {width}", width),
                module(f"{_LAYER}.attn.out_proj", "blk.{n}.attn_output", width, width),
                module(f"{_LAYER}.norm1", "blk.{n}.attn_output_norm", width, bias=True),
                module(f"{_LAYER}.mlp.fc11", "blk.{n}.ffn_up", inner, width),
                module(f"{_LAYER}.mlp.fc12", "blk.{n}.ffn_gate", inner, width),
                module(f"{_LAYER}.mlp.fc2", "blk.{n}.ffn_down", width, inner),
                module(f"{_LAYER}.norm2", "blk.{n}.layer_output_norm", width, bias=True),
                {"from": "*.rotary_emb.inv_freq", "drop": True},
            ],
        }  # fmt: skip

    def configure(self, checkpoint: Checkpoint) -> Settings:
        config = checkpoint.config
        values = {key: config.get(key, config.get(old)) for key, old in _NOMICS_KEYS.items()}
        return config.changed(**values, max_position_embeddings=_trained_length(config))

    def extras(self, config: Settings) -> Extras:
        require_usual_head_size(config)
        if rope_kind(config) == "dynamic":  # It sets in only past the trained length.
            config = with_rope_section(
                config, {**rope_section(config).values, "rope_type": "default"}
            )
        return rope_settings(config, "default")

    def check_classifier(self, checkpoint: Checkpoint) -> None:
        raise head_refusal(checkpoint.config)

    def rename(self, name: str) -> str:
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    def for_tensors(self, prepared: list[LazyTensor], config: Settings) -> Family:
        return replace(self, is_fused=not any(_PROJECTIONS[0] in t.name for t in prepared))

    def for_file(self, model: LazyModel) -> Family | None:
        return self


def _trained_length(config: Settings) -> int:
    """Returns the number of positions past which Nomic's models stretch their rope, or fail."""
    keys = ("max_trained_positions", "max_position_embeddings")
    length = min((config.count(key) for key in keys if config.get(key)), default=2048)
    return min(length, config.count("n_positions")) if config.get("n_positions") else length

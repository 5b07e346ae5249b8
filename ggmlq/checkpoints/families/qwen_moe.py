"""Qwen2-MoE, Qwen3-MoE and Qwen3.5-MoE: their dense relatives with experts in every layer."""

from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Table
from ..parts.experts import (
    MLP,
    check_expert_counts,
    feed_forward_rules,
    routed_rules,
    stacked_experts,
    with_feed_forward,
)
from ..parts.tables import module, with_own_output
from .llama import llama_table, require_usual_head_size
from .qwen import Qwen2, qwen3_table
from .qwen3_5 import Qwen35

_QWEN3_5_DEFAULTS = {
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip


class Qwen3Moe(Qwen2):
    architecture = "qwen3moe"

    @property
    def table(self) -> Table:
        return _with_experts(qwen3_table(norm_topk_prob=False), shared=False, normalised=True)

    def extras(self, config: Settings) -> Extras:
        check_expert_counts(config, "num_experts")
        return Extras({}, [])

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return stacked_experts(stored, checkpoint)


class Qwen2Moe(Qwen3Moe):
    architecture = "qwen2moe"

    @property
    def table(self) -> Table:
        table = llama_table(reorder=False, qkv_bias="qkv_bias", use_sliding_window=False)
        table["defaults"]["qkv_bias"] = True
        return _with_experts(table, shared=True, normalised=False)

    def extras(self, config: Settings) -> Extras:
        require_usual_head_size(config)
        return super().extras(config)

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        return with_own_output(model)


class Qwen35Moe(Qwen35):
    architecture = "qwen35moe"

    @property
    def table(self) -> Table:
        table = _with_experts(super().table, shared=True, normalised=True)
        del table["metadata"]["feed_forward_length"]
        table["defaults"] |= _QWEN3_5_DEFAULTS
        return table

    def extras(self, config: Settings) -> Extras:
        check_expert_counts(config, "num_experts")
        return super().extras(config)

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return super().prepare(stacked_experts(stored, checkpoint), checkpoint)


def _with_experts(dense: Table, *, shared: bool, normalised: bool) -> Table:
    """Adds experts. `normalised` says whether llama.cpp makes their weights sum to 1."""
    rules = routed_rules("num_experts", "moe_intermediate_size")
    metadata = {
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    if shared:
        inner, gate = "shared_expert_intermediate_size", "blk.{n}.ffn_gate_inp_shexp"
        rules += feed_forward_rules(f"{MLP}.shared_expert", "_shexp", inner)
        rules.append(module(f"{MLP}.shared_expert_gate", gate, 1, "hidden_size", float32=True))
        metadata["expert_shared_feed_forward_length"] = inner
    requires = {"norm_topk_prob": [normalised], "decoder_sparse_step": [1], "mlp_only_layers": [[]]}
    defaults = {"num_experts": "num_local_experts", "intermediate_size": "moe_intermediate_size"}
    return with_feed_forward(dense, rules, metadata) | {
        "requires": dense["requires"] | requires,
        "defaults": dense["defaults"] | defaults,
    }

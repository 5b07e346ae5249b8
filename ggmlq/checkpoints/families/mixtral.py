"""Mixtral, which llama.cpp takes for a Llama with experts."""

from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import (
    check_expert_counts,
    named_projections,
    numbered_projections,
    routed_rules,
    stacked_experts,
    with_feed_forward,
)
from .llama import Mistral, llama_table


class Mixtral(Mistral):
    @property
    def table(self) -> Table:
        return with_feed_forward(
            llama_table(
                rms_norm_eps=1e-5, rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2
            ),
            routed_rules("num_local_experts", "intermediate_size"),
            {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
        )

    def extras(self, config: Settings) -> Extras:
        check_expert_counts(config, "num_local_experts")
        return Extras({}, [])

    def rename(self, name: str) -> str:
        return named_projections(name.replace(".block_sparse_moe.", ".mlp."))

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return stacked_experts(stored, checkpoint)

    def for_file(self, model: LazyModel) -> Family | None:
        return self if model.count_setting("expert_count") > 0 else None

    def stored_name(self, name: str, model: LazyModel) -> str:
        return numbered_projections(name).replace(".mlp.", ".block_sparse_moe.")

"""Mixtral, which llama.cpp takes for a Llama with experts."""

import re

from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import check_expert_counts, routed_rules, stacked_experts, with_feed_forward
from .llama import Mistral, llama_table

_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_PROJECTION = re.compile(r"(?<=[0-9]\.)w[123]\b")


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
        name = name.replace(".block_sparse_moe.", ".mlp.")
        return _PROJECTION.sub(lambda found: _PROJECTIONS[found[0]], name)

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return stacked_experts(stored, checkpoint)

    def for_file(self, model: LazyModel) -> Family | None:
        return self if model.count_setting("expert_count") > 0 else None

    def stored_name(self, name: str, model: LazyModel) -> str:
        for short, usual in _PROJECTIONS.items():
            name = name.replace(usual, short)
        return name.replace(".mlp.", ".block_sparse_moe.")

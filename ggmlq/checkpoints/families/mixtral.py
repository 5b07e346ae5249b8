"""Mixtral, which llama.cpp takes for a Llama with experts."""

import re
from dataclasses import replace

from ...model.model import LazyModel
from ...settings import Settings
from ..family import Extras
from ..parts.experts import (
    MATRICES_BEFORE,
    check_expert_counts,
    routed_rules,
    stacked_experts,
    with_feed_forward,
)
from .llama import LLAMA, llama_table, with_context_in_window

_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_PROJECTION = re.compile(r"(?<=[0-9]\.)w[123]\b")


def _usual_name(name: str) -> str:
    name = name.replace(".block_sparse_moe.", ".mlp.")
    return _PROJECTION.sub(lambda found: _PROJECTIONS[found[0]], name)


def _stored_name(name: str, model: LazyModel) -> str:
    for short, usual in _PROJECTIONS.items():
        name = name.replace(usual, short)
    return name.replace(".mlp.", ".block_sparse_moe.")


def _extras(config: Settings) -> Extras:
    check_expert_counts(config, "num_local_experts")
    return Extras({}, [])


MIXTRAL = replace(
    LLAMA,
    architecture="llama",
    recognises=lambda model: model.count_setting("expert_count") > 0,
    model_types=("mixtral",),
    extras=_extras,
    rename=_usual_name,
    stored_name=_stored_name,
    prepare=stacked_experts,
    table=with_feed_forward(
        llama_table(rms_norm_eps=1e-5, rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2),
        routed_rules("num_local_experts", "intermediate_size"),
        {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
    ),
    finish=with_context_in_window,
    matrices_before=MATRICES_BEFORE,
)
FAMILIES = [MIXTRAL]

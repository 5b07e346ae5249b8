"""Qwen2-MoE, Qwen3-MoE and Qwen3.5-MoE: their dense relatives with experts in every layer."""

from dataclasses import replace

from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import (
    MATRICES_BEFORE,
    MLP,
    check_expert_counts,
    feed_forward_rules,
    norms_before,
    routed_rules,
    stacked_experts,
    with_feed_forward,
)
from ..parts.tables import module, with_own_output
from .llama import llama_table, with_context_in_window
from .qwen import QWEN2
from .qwen3_5 import QWEN3_5

_QWEN3_5_DEFAULTS = {
    "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
    "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip


def _with_experts(dense: Table, *, shared: bool, normalised: bool) -> Table:
    """llama.cpp does not ask whether the chosen experts' weights are `normalised` to sum to 1."""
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


def _qwen2_table() -> Table:
    table = llama_table(reorder=False, qkv_bias="qkv_bias", use_sliding_window=False)
    return table | {"defaults": table["defaults"] | {"qkv_bias": True}}


def _extras(config: Settings) -> Extras:
    check_expert_counts(config, "num_experts")
    return Extras({}, [])


def _qwen2_extras(config: Settings) -> Extras:
    if config.count("head_dim * num_attention_heads") != config.count("hidden_size"):
        raise config.wrong("head_dim", "hidden_size / num_attention_heads for llama.cpp")
    return _extras(config)


def _finish_qwen2(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    return with_own_output(with_context_in_window(model, checkpoint), checkpoint)


def _qwen3_5_table() -> Table:
    assert QWEN3_5.table is not None
    table = _with_experts(QWEN3_5.table, shared=True, normalised=True)
    del table["metadata"]["feed_forward_length"]
    table["defaults"] |= _QWEN3_5_DEFAULTS
    return table


def _qwen3_5_extras(config: Settings) -> Extras:
    check_expert_counts(config, "num_experts")
    return QWEN3_5.extras(config)


def _prepare_qwen3_5(stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
    return QWEN3_5.prepare(stacked_experts(stored, checkpoint), checkpoint)


QWEN2_MOE = Family(
    architecture="qwen2moe",
    model_types=("qwen2_moe",),
    extras=_qwen2_extras,
    tokenizer=QWEN2.tokenizer,
    prepare=stacked_experts,
    table=_with_experts(
        _qwen2_table(),
        shared=True,
        normalised=False,
    ),
    finish=_finish_qwen2,
    norm_before=norms_before(),
    matrices_before=MATRICES_BEFORE,
)
QWEN3_MOE = replace(
    QWEN2_MOE,
    architecture="qwen3moe",
    model_types=("qwen3_moe",),
    extras=_extras,
    table=_with_experts(
        llama_table(
            reorder=False,
            head_norms=True,
            requires={"attention_bias": [False]},
            use_sliding_window=False,
            norm_topk_prob=False,
        ),
        shared=False,
        normalised=True,
    ),
    finish=with_context_in_window,
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    architecture="qwen35moe",
    model_types=("qwen3_5_moe_text",),
    extras=_qwen3_5_extras,
    prepare=_prepare_qwen3_5,
    table=_qwen3_5_table(),
    norm_before={**QWEN3_5.norm_before, **norms_before("post_attention_norm")},
    matrices_before=MATRICES_BEFORE,
)
FAMILIES = [QWEN2_MOE, QWEN3_MOE, QWEN3_5_MOE]

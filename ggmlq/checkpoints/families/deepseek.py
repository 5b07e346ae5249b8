"""DeepSeek V2 and V3, whose attention keeps one low-rank vector for all keys and values."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ...inputs import format_layers
from ...model import views
from ...model.metadata import Kind, Value
from ...model.tensor import LazyTensor, position_of
from ...remarks import note
from ...runtimes.layer_rules import deepseek_lite_problem
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Step, Table
from ..parts.experts import (
    LAYER,
    expert_groups,
    is_routed,
    predictor_layers,
    routing_values,
    stacked_experts,
    with_dense_then_routed,
)
from ..parts.layer_kinds import layer_count
from ..parts.rope import log, rope_kind, rope_section, rope_settings, with_rope_section
from ..parts.tables import module, varied, with_defaults
from .llama import llama_table

_ATTENTION, _HEADS = f"{LAYER}.self_attn", "num_attention_heads"
_V2_DEFAULTS: Table = {
    "scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False,
    "routed_scaling_factor": 1, "first_k_dense_replace": 0,
}  # fmt: skip
_V3_DEFAULTS: Table = {
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True,
    "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4,
}  # fmt: skip


class DeepSeekV3(Family):
    architecture = "deepseek2"

    @property
    def table(self) -> Table:
        table = llama_table(
            requires={
                "attention_bias": [False],
                "mlp_bias": [False],
                "moe_layer_freq": [1],
                "rope_interleave": [True],
                "scoring_func": ["softmax", "sigmoid"],
                "topk_method": ["greedy", "group_limited_greedy", "noaux_tc"],
            },
            qk_head_dim="qk_nope_head_dim + qk_rope_head_dim",
        )
        table = varied(
            table | {"rope": False},
            changes=dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"]),
            rules=_attention_rules(),
            metadata={
                "attention.head_count_kv": 1,
                "attention.kv_lora_rank": "kv_lora_rank",
                "attention.key_length": "kv_lora_rank + qk_rope_head_dim",
                "attention.value_length": "kv_lora_rank",
                "attention.key_length_mla": "qk_head_dim",
                "attention.value_length_mla": "v_head_dim",
                "rope.dimension_count": "qk_rope_head_dim",
            },
        )
        return with_dense_then_routed(table, _is_biased)

    def configure(self, checkpoint: Checkpoint) -> Settings:
        return with_defaults(checkpoint.config, _V3_DEFAULTS)

    def extras(self, config: Settings) -> Extras:
        sigmoid = config.get("scoring_func") == "sigmoid"
        grouped = config.get("topk_method") == "noaux_tc"
        values = routing_values(config, sigmoid=sigmoid, grouped=grouped)
        rank = config.count("q_lora_rank") if config.get("q_lora_rank") else 0
        problem = deepseek_lite_problem(layer_count(config), config.count("vocab_size"))
        if rank and problem:
            raise config.error(problem)
        values |= _rope(config) | {"attention.q_lora_rank": Value.of(Kind.U32, rank)}
        return Extras(values, [])

    def check_runnable(self, checkpoint: Checkpoint) -> None:
        """Refuses groups that limit a token's choice. Its best k experts lie in k at most."""
        config = checkpoint.config
        if config.get("topk_method") != "group_limited_greedy":
            return
        groups, used = expert_groups(config)
        if used < min(groups, config.count("num_experts_per_tok")):
            raise config.error(
                'topk_method is "group_limited_greedy", which ranks a group of experts by its best '
                "one. llama.cpp ranks it by its best two, so many tokens would get other experts. "
                'To route without groups, which also changes the model, set it to "greedy"'
            )

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        if predictors := predictor_layers(stored, checkpoint.config):
            note(
                f"Layer {format_layers(predictors)}, for multi-token prediction, is left out. "
                "The model's results do not depend on it."
            )
            stored = [
                tensor for tensor in stored if position_of(tensor.name).layer not in predictors
            ]
        return stacked_experts(stored, checkpoint)


class DeepSeekV2(DeepSeekV3):
    def configure(self, checkpoint: Checkpoint) -> Settings:
        config = checkpoint.config
        if config.flag("norm_topk_prob"):
            raise config.wrong("norm_topk_prob", "false: V2's implementations disagree on true")
        return with_defaults(config, _V2_DEFAULTS)


def _attention_rules() -> list[Table]:
    def rule(source: str, target: str, *shape: str, **operations: object) -> Table:
        return module(f"{_ATTENTION}.{source}", f"blk.{{n}}.attn_{target}", *shape, **operations)

    def half(*, keys: bool) -> list[Step]:
        return [Step(partial(_per_head, keys=keys), partial(_joined_heads, keys=keys))]

    width, rank, queries = "hidden_size", "kv_lora_rank", f"{_HEADS} * qk_head_dim"
    return [
        rule("q_proj", "q", queries, width, in_layers=_has_full_queries),
        rule("q_a_proj", "q_a", "q_lora_rank", width, in_layers=_has_low_rank_queries),
        rule("q_a_layernorm", "q_a_norm", "q_lora_rank", in_layers=_has_low_rank_queries),
        rule("q_b_proj", "q_b", queries, "q_lora_rank", in_layers=_has_low_rank_queries),
        rule("kv_a_proj_with_mqa", "kv_a_mqa", f"{rank} + qk_rope_head_dim", width),
        rule("kv_a_layernorm", "kv_a_norm", rank),
        rule("kv_b_proj", "k_b", _HEADS, rank, "qk_nope_head_dim", steps=half(keys=True)),
        rule("kv_b_proj", "v_b", _HEADS, "v_head_dim", rank, steps=half(keys=False)),
        rule("o_proj", "output", width, f"{_HEADS} * v_head_dim"),
    ]


def _has_low_rank_queries(config: Settings, layer: int) -> bool:
    return bool(config.get("q_lora_rank"))


def _has_full_queries(config: Settings, layer: int) -> bool:
    return not config.get("q_lora_rank")


def _is_biased(config: Settings, layer: int) -> bool:
    return is_routed(config, layer) and config.get("topk_method") == "noaux_tc"


def _head_sizes(config: Settings) -> tuple[int, int]:
    """Returns the sizes of a key's unrotated part and of a value, from keys that GGUF has too."""
    rotated = config.count("qk_rope_head_dim")
    return config.count("qk_head_dim", least=rotated + 1) - rotated, config.count("v_head_dim")


def _per_head(tensor: LazyTensor, config: Settings, *, keys: bool) -> LazyTensor:
    """Returns the keys' or the values' half of each head's rows, as llama.cpp's stack."""
    key_size, value_size = _head_sizes(config)
    shape = (config.count(_HEADS), key_size + value_size, config.count("kv_lora_rank"))
    if tensor.shape != (shape[0] * shape[1], shape[2]):
        raise config.error(
            f"{tensor.label} has shape {tensor.shape}, which is not {shape[0]} heads of "
            f"{shape[1:]}. Use the checkpoint's own config.json"
        )
    heads = replace(tensor, shape=shape)
    if keys:
        return views.each_transposed(views.runs_in_each(heads, shape[1], 0, key_size))
    return views.runs_in_each(heads, shape[1], key_size, value_size)


def _joined_heads(stack: LazyTensor, config: Settings, *, keys: bool) -> LazyTensor:
    """Undoes `_per_head`, with zeros for the other half, which has a rule of its own."""
    key_size, value_size = _head_sizes(config)
    stack = views.each_transposed(stack) if keys else stack
    other = views.zeros(stack.name, (value_size if keys else key_size, stack.shape[2]))
    parts = []
    for index in range(stack.shape[0]):
        own = views.matrix_of(stack, index)
        parts += [own, other] if keys else [other, own]
    return views.stacked(parts)


def _rope(config: Settings) -> dict[str, Value]:
    rope = rope_section(config)
    plain = {k: v for k, v in rope.values.items() if k not in ("mscale", "mscale_all_dim")}
    values = rope_settings(with_rope_section(config, plain), "yarn").values
    if rope_kind(config) == "yarn" and rope.positive("factor") > 1:
        values |= {key: Value.of(Kind.F32, x) for key, x in _yarn_factors(rope).items()}
    return values


def _yarn_factors(rope: Settings) -> Mapping[str, float]:
    """Returns the metadata for YaRN's factors on the rotated part of a head, and on all of it.

    With g(m) = 1 + m * log(factor) / 10, llama.cpp's are attn_factor and attn_factor * g(10 *
    yarn_log_multiplier). If the multiplier is 0, both are attn_factor * g(1).
    """
    slope = log(rope.positive("factor")) / 10
    own, of_all = (rope.positive(k) if rope.get(k) else 0 for k in ("mscale", "mscale_all_dim"))
    multiplier, attention = "rope.scaling.yarn_log_multiplier", "rope.scaling.attn_factor"
    if own and own == of_all:  # This holds for all of DeepSeek's own models.
        return {multiplier: 0.1 * of_all}
    whole = 1 + of_all * slope
    rotated = (1 + own * slope) / whole if own and of_all else 1 + slope
    if whole == rotated:
        return {attention: rotated / (1 + slope)}
    return {attention: rotated, multiplier: 0.1 * (whole / rotated - 1) / slope}

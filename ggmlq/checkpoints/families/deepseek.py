"""DeepSeek V2 and V3, whose attention keeps one low-rank vector for all keys and values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from ...inputs import format_layers
from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, Role, Tags, TensorInfo, position_of
from ...remarks import note
from ...runtimes.layer_rules import layer_refusal
from ...runtimes.tags import ggml_tags
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Step, Table
from ..parts import rope as exact
from ..parts.experts import (
    LAYER,
    MATRICES_BEFORE,
    expert_groups,
    is_routed,
    norms_before,
    predictor_layers,
    routing_values,
    stacked_experts,
    with_dense_then_routed,
)
from ..parts.rope import rope_kind, rope_section, rope_settings, with_rope_section
from ..parts.tables import module, same_input
from .llama import llama_table

_ATTENTION, _HEADS = f"{LAYER}.self_attn", "num_attention_heads"
_V2_DEFAULTS = {
    "scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False,
    "routed_scaling_factor": 1, "first_k_dense_replace": 0,
}  # fmt: skip
_V3_DEFAULTS = {
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True,
    "routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "n_group": 8, "topk_group": 4,
}  # fmt: skip
_LIKE = {
    "attn_q_a.weight": Role.Q, "attn_q_b.weight": Role.Q, "attn_k_b.weight": Role.K,
    "attn_kv_a_mqa.weight": Role.V, "attn_v_b.weight": Role.V,
}  # fmt: skip


def _tags(tensor: TensorInfo) -> Tags:
    tags = ggml_tags(tensor)
    return tags._replace(like=_LIKE.get(tags.part))


def _head_sizes(config: Settings) -> tuple[int, int]:
    """Of a key's unrotated part and of a value, from the settings that a GGUF file has too."""
    rotated = config.count("qk_rope_head_dim")
    return config.count("qk_head_dim", least=rotated + 1) - rotated, config.count("v_head_dim")


def _per_head(tensor: LazyTensor, config: Settings, *, keys: bool) -> LazyTensor:
    """A head's rows give its keys and then its values. llama.cpp wants each as a stack."""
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
    """With zeros for the other half, which has a rule of its own."""
    key_size, value_size = _head_sizes(config)
    stack = views.each_transposed(stack) if keys else stack
    other = views.zeros(stack.name, (value_size if keys else key_size, stack.shape[2]))
    parts = []
    for index in range(stack.shape[0]):
        own = views.matrix_of(stack, index)
        parts += [own, other] if keys else [other, own]
    return views.stacked(parts)


def _has_low_rank_queries(config: Settings, layer: int) -> bool:
    return bool(config.get("q_lora_rank"))


def _has_full_queries(config: Settings, layer: int) -> bool:
    return not config.get("q_lora_rank")


def _is_biased(config: Settings, layer: int) -> bool:
    return is_routed(config, layer) and config.get("topk_method") == "noaux_tc"


def _table() -> Table:
    def rule(source: str, target: str, *shape: str, **operations: object) -> Table:
        return module(f"{_ATTENTION}.{source}", f"blk.{{n}}.attn_{target}", *shape, **operations)

    def half(*, keys: bool) -> list[Step]:
        return [Step(partial(_per_head, keys=keys), partial(_joined_heads, keys=keys))]

    width, rank, queries = "hidden_size", "kv_lora_rank", f"{_HEADS} * qk_head_dim"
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
    table["tensors"] = [
        *(row for row in table["tensors"] if _ATTENTION not in str(row["from"])),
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
    table["metadata"] |= {
        "attention.head_count_kv": 1,
        "attention.kv_lora_rank": rank,
        "attention.key_length": f"{rank} + qk_rope_head_dim",
        "attention.value_length": rank,
        "attention.key_length_mla": "qk_head_dim",
        "attention.value_length_mla": "v_head_dim",
        "rope.dimension_count": "qk_rope_head_dim",
    }
    return with_dense_then_routed(table, _is_biased) | {"rope": False}


def _configure(checkpoint: Checkpoint) -> Settings:
    config = checkpoint.config
    is_v2 = config.get("model_type") == "deepseek_v2"
    defaults = _V2_DEFAULTS if is_v2 else _V3_DEFAULTS
    if is_v2 and config.flag("norm_topk_prob"):
        raise config.wrong("norm_topk_prob", "false: V2's implementations disagree on true")
    return config.changed(**{key: config.get(key, value) for key, value in defaults.items()})


def _extras(config: Settings) -> Extras:
    method = config.get("topk_method")
    sigmoid = config.get("scoring_func") == "sigmoid"
    values = routing_values(config, sigmoid=sigmoid, grouped=method == "noaux_tc")
    rank = config.count("q_lora_rank") if config.get("q_lora_rank") else 0
    if rank and _is_taken_for_lite(config.count("num_hidden_layers"), config.count("vocab_size")):
        raise config.error(_lite_problem(config.count("num_hidden_layers")))
    return Extras(values | _rope(config) | {"attention.q_lora_rank": Value.of(Kind.U32, rank)}, [])


def _check_groups_limit_nothing(checkpoint: Checkpoint) -> None:
    """A token's best k experts always lie in the k groups that have the best ones."""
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


def _is_taken_for_lite(layers: int, vocabulary: int) -> bool:
    return layers in (26, 27) or (layers, vocabulary) == (48, 128256)


def _lite_problem(layers: int) -> str:
    return f"llama.cpp takes a model of {layers} layers for a Lite one, which has no q_lora_rank"


def _rope(config: Settings) -> dict[str, Value]:
    rope = rope_section(config)
    plain = {k: v for k, v in rope.values.items() if k not in ("mscale", "mscale_all_dim")}
    values = rope_settings(with_rope_section(config, plain), "yarn").values
    if rope_kind(config) == "yarn" and rope.positive("factor") > 1:
        values |= {key: Value.of(Kind.F32, x) for key, x in _yarn_factors(rope).items()}
    return values


def _yarn_factors(rope: Settings) -> Mapping[str, float]:
    """YaRN lengthens the rotated part of queries and keys by one factor, and all by another.

    With g(m) = 1 + m * log(factor) / 10, llama.cpp's are attn_factor and attn_factor * g(10 *
    yarn_log_multiplier). If the multiplier is 0, both are attn_factor * g(1).
    """
    slope = exact.log(rope.positive("factor")) / 10
    own, of_all = (rope.positive(k) if rope.get(k) else 0 for k in ("mscale", "mscale_all_dim"))
    multiplier, attention = "rope.scaling.yarn_log_multiplier", "rope.scaling.attn_factor"
    if own and own == of_all:  # as in all of DeepSeek's models
        return {multiplier: 0.1 * of_all}
    whole = 1 + of_all * slope
    rotated = (1 + own * slope) / whole if own and of_all else 1 + slope
    if whole == rotated:
        return {attention: rotated / (1 + slope)}
    return {attention: rotated, multiplier: 0.1 * (whole / rotated - 1) / slope}


def _prepare(stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
    if predictors := predictor_layers(stored, checkpoint.config):
        note(
            f"Layer {format_layers(predictors)}, for multi-token prediction, is left out, as by "
            "llama.cpp's converter. The model's results do not depend on it."
        )
        stored = [tensor for tensor in stored if position_of(tensor.name).layer not in predictors]
    return stacked_experts(stored, checkpoint)


def _before_layer_edit(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    """States what llama.cpp would guess from the number of layers."""
    before, vocabulary = model.layer_count, model.count_setting("vocab_size")
    rank = model.count_setting("attention.q_lora_rank")
    if rank and _is_taken_for_lite(len(layers), vocabulary):
        raise layer_refusal(model, f"{_lite_problem(len(layers))}. Keep more or fewer")
    is_glm = before in (47, 48) and vocabulary == 154880
    gating = model.count_setting("expert_gating_func") or (2 if is_glm else 1)
    counts = {"attention.q_lora_rank": rank, "expert_gating_func": gating}
    stated = {f"{model.architecture}.{key}": Value.of(Kind.U32, n) for key, n in counts.items()}
    return replace(model, metadata=model.metadata | stated)


DEEPSEEK = Family(
    architecture="deepseek2",
    tag=_tags,
    model_types=("deepseek_v2", "deepseek_v3"),
    configure=_configure,
    check_runnable=_check_groups_limit_nothing,
    extras=_extras,
    prepare=_prepare,
    table=_table(),
    norm_before={
        **norms_before(),
        **same_input("attn_norm", "attn_q_a", "attn_kv_a_mqa"),
        **same_input("attn_q_a_norm", "attn_q_b"),
        **same_input("attn_kv_a_norm", "attn_kv_b", "attn_v_b"),
    },
    matrices_before=MATRICES_BEFORE,
    before_layer_edit=_before_layer_edit,
)
FAMILIES = [DEEPSEEK]

"""Gemma 2, Gemma 3 and EmbeddingGemma."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ...errors import BadValueError, printable
from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...qtype import is_quantized
from ...runtimes.layer_rules import sliding_window
from ...runtimes.tags import OUTPUT
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Step, Table
from ..parts.layer_kinds import (
    FULL,
    SLIDING,
    full_attention_period,
    layer_count,
    object_if_all_sliding,
    with_period,
)
from ..parts.rope import rope_of_layers, rope_settings
from ..parts.tables import FEED_FORWARD, PLUS_ONE, PRE_NORM, module, varied
from .llama import llama_table

_NORMS = ("output_norm", "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
# llama.cpp takes no scale for attention. Where its own is not the model's, the queries make up the
# difference, and this key says by how much.
_QUERY_SCALE = "ggmlq.query_scale"
_BIDIRECTIONAL = "use_bidirectional_attention"
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
_SCALED_PART = {"gemma2": "attn_q.weight", "gemma3": "attn_q_norm.weight"}


def gemma_table(*, head_norms: bool, **defaults: Any) -> Table:
    """Llama's, with a norm after each block as well as before it."""
    usual: Table = {
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "head_dim": 256,
        "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True,
    }  # fmt: skip
    table = llama_table(reorder=False, head_norms=head_norms, **usual | defaults)
    requires = {
        "hidden_activation": ["gelu_pytorch_tanh", "gelu_new"],
        "attention_bias": [False],
        _BIDIRECTIONAL: [False, "vision"],
    }
    layer = "model.layers.{n}"
    return varied(
        table | {"requires": requires, "rope": False},
        changes={"ffn_norm": {"to": "blk.{n}.post_attention_norm.weight"}},
        rules=[
            module(f"{layer}.pre_feedforward_layernorm", "blk.{n}.ffn_norm", "hidden_size"),
            module(f"{layer}.post_feedforward_layernorm", "blk.{n}.post_ffw_norm", "hidden_size"),
        ],
        metadata={_WINDOW: "sliding_window"},
    )


def final_cap(config: Settings) -> dict[str, Value]:
    """Zero is none."""
    cap = config.number("final_logit_softcapping", 0)
    return {"final_logit_softcapping": Value.of(Kind.F32, cap)}


def _runtime_divisor(architecture: str, layers: int, width: int, heads: int, head_size: int) -> int:
    """llama.cpp divides by the root of this, and knows the 27B model by its number of layers."""
    return width // heads if layers == _LAYERS_OF_27B.get(architecture) else head_size


def _scale_ignores_heads(model: LazyModel) -> bool:
    return model.layer_count != _LAYERS_OF_27B.get(model.architecture)


def _with_query_scale(architecture: str, config: Settings, stored: list[LazyTensor]) -> Settings:
    sizes = map(config.count, ("hidden_size", "num_attention_heads", "head_dim"))
    divisor = _runtime_divisor(architecture, layer_count(config), *sizes)
    return config.changed(query_scale=math.sqrt(divisor / config.positive("query_pre_attn_scalar")))


def _scaled(power: int, tensor: LazyTensor, config: Settings) -> LazyTensor:
    scale = config.positive("query_scale")
    return views.scaled(tensor, scale if power > 0 else 1 / scale)


_SCALE_QUERIES = Step(partial(_scaled, 1), partial(_scaled, -1))


def _without_idle_scale(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    metadata = dict(model.metadata)
    if model.setting(_QUERY_SCALE) == 1:
        del metadata[_QUERY_SCALE]
    return replace(model, metadata=metadata)


def _keep_attention_scale(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    keys = ("embedding_length", "attention.head_count", "attention.key_length")
    sizes = [max(model.count_setting(key), 1) for key in keys]
    before, after = (
        _runtime_divisor(model.architecture, count, *sizes)
        for count in (model.layer_count, len(layers))
    )
    if before == after or 0 in (before, after):
        return model
    factor = math.sqrt(after / before)

    def scaled(tensor: LazyTensor) -> LazyTensor:
        if tensor.tags.part != _SCALED_PART[model.architecture]:
            return tensor
        stored = tensor.qtype if is_quantized(tensor.qtype) else tensor.decoded_from
        return replace(views.scaled(tensor, factor), decoded_from=stored)

    so_far = model.setting(_QUERY_SCALE)
    total = Value.of(Kind.F32, factor * so_far if isinstance(so_far, float) else factor)
    metadata = model.metadata | {_QUERY_SCALE: total}
    return replace(model, tensors=list(map(scaled, model.tensors)), metadata=metadata)


def _table(*, head_norms: bool, **defaults: Any) -> Table:
    table = gemma_table(
        head_norms=head_norms,
        sliding_window=4096,
        query_pre_attn_scalar=256,
        query_scale=1,
        **defaults,
    )
    changes: dict[str, Table] = {norm: {"steps": [PLUS_ONE]} for norm in _NORMS}
    if head_norms:
        changes["attn_q_norm"] = {"steps": [PLUS_ONE, _SCALE_QUERIES]}
        changes["attn_k_norm"] = {"steps": [PLUS_ONE]}
    else:
        changes["attn_q"] = {"steps": [_SCALE_QUERIES]}
    return varied(table, changes=changes, metadata={_QUERY_SCALE: {"float": "query_scale"}})


def _period(config: Settings, stated: int, assumed: int) -> dict[str, Value]:
    period = full_attention_period(config, SLIDING, stated)
    object_if_all_sliding(with_period(period, layer_count(config)))
    if period == 1:
        return {_WINDOW: Value.of(Kind.U32, 0)}
    return {} if period == assumed else {_PATTERN: Value.of(Kind.U32, period)}


def _gemma2_extras(config: Settings) -> Extras:
    values = rope_settings(config, "linear").values | _period(config, 2, 2)
    if _WINDOW in values:
        raise config.wrong("layer_types", f"partly {SLIDING} for llama.cpp")
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if config.values.get(key, 0) is None:
            raise config.error(f"{config.name(key)} is null, but llama.cpp always caps Gemma 2")
        values[key] = Value.of(Kind.F32, config.positive(key))
    return Extras(values, [])


def _gemma3_extras(config: Settings) -> Extras:
    if config.get("attn_logit_softcapping") is not None:
        raise config.wrong("attn_logit_softcapping", "null for llama.cpp")
    full = rope_of_layers(config, FULL, config.positive("rope_theta"))
    if config.get("rope_scaling"):
        full = full.changed(rope_scaling=config.get("rope_scaling"))
    sliding = rope_of_layers(config, SLIDING, config.positive("rope_local_base_freq"))
    values = rope_settings(full, "linear").values
    values["rope.freq_base_swa"] = rope_settings(sliding, "default").values["rope.freq_base"]
    values |= _period(config, config.count("sliding_window_pattern"), 6)
    if config.get("final_logit_softcapping"):
        values |= final_cap(config)
    return Extras(values, [])


def _embedder_extras(config: Settings) -> Extras:
    extras = _gemma3_extras(config)
    if _WINDOW in extras.values:
        raise config.wrong("layer_types", f"partly {SLIDING} for llama.cpp")
    return extras


def _embedder_if_bidirectional(checkpoint: Checkpoint) -> Family | None:
    return EMBEDDING_GEMMA if checkpoint.config.get(_BIDIRECTIONAL) is True else None


def _refuse_own_output(model: LazyModel) -> None:
    if any(tensor.name == OUTPUT for tensor in model.tensors):
        raise BadValueError(
            f"{printable(model.path)} would have an output matrix that is not its embedding, but "
            "llama.cpp always ties Gemma 2's. Train with tie_word_embeddings, and an adapter with "
            "ensure_weight_tying."
        )


GEMMA2 = Family(
    architecture="gemma2",
    model_types=("gemma2",),
    extras=_gemma2_extras,
    reconfigure=partial(_with_query_scale, "gemma2"),
    table=_table(
        head_norms=False,
        vocab_size=256000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50,
        final_logit_softcapping=30,
    ),
    finish=_without_idle_scale,
    check=_refuse_own_output,
    norm_before=PRE_NORM,
    matrices_before=FEED_FORWARD,
    can_lose_heads=_scale_ignores_heads,
    layer_patterns=(sliding_window(2)._replace(adjustable=True),),
    before_layer_edit=_keep_attention_scale,
)
_GEMMA3_TABLE = _table(
    head_norms=True,
    vocab_size=262208,
    max_position_embeddings=131072,
    rope_theta=1_000_000,
    rope_local_base_freq=10_000,
    sliding_window_pattern=6,
)
GEMMA3 = Family(
    architecture="gemma3",
    model_types=("gemma3_text",),
    variant=_embedder_if_bidirectional,
    extras=_gemma3_extras,
    reconfigure=partial(_with_query_scale, "gemma3"),
    table=_GEMMA3_TABLE,
    finish=_without_idle_scale,
    norm_before=PRE_NORM,
    matrices_before=FEED_FORWARD,
    can_lose_heads=_scale_ignores_heads,
    layer_patterns=(sliding_window(6)._replace(adjustable=True, switch=_WINDOW),),
    before_layer_edit=_keep_attention_scale,
)
EMBEDDING_GEMMA: Family = replace(
    GEMMA3,
    architecture="gemma-embedding",
    extras=_embedder_extras,
    reconfigure=partial(_with_query_scale, "gemma-embedding"),
    table=_GEMMA3_TABLE | {"requires": _GEMMA3_TABLE["requires"] | {_BIDIRECTIONAL: [True]}},
    predicts_tokens=False,
    layer_patterns=(sliding_window(6),),
    before_layer_edit=None,
)
FAMILIES = [GEMMA2, EMBEDDING_GEMMA, GEMMA3]

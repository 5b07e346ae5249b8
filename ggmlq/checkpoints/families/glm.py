"""GLM-4-MoE (GLM-4.5 to 4.7), with its multi-token prediction layer."""

from dataclasses import replace

from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import (
    LAYER,
    MATRICES_BEFORE,
    POST_ATTENTION_NORM,
    is_routed,
    norms_before,
    predictor_layers,
    routing_values,
    stacked_experts,
    with_dense_then_routed,
)
from ..parts.rope import partial_rope
from ..parts.tables import module, varied
from ..tokenizers.vocabulary import TokenizerQuirks
from .llama import llama_table

_ALL_LAYERS = "num_hidden_layers + predictors"


def _is_predictor(config: Settings, layer: int) -> bool:
    return layer >= config.count("num_hidden_layers")


def _table() -> Table:
    def predictor(source: str, target: str, *shape: str, optional: bool = False) -> Table:
        target = f"blk.{{n}}.nextn.{target}"
        return module(
            f"{LAYER}.{source}", target, *shape, in_layers=_is_predictor, optional=optional
        )

    def head_norm(x: str) -> Table:
        source, target = f"{LAYER}.self_attn.{x}_norm", f"blk.{{n}}.attn_{x}_norm"
        return module(source, target, "head_dim", when="use_qk_norm")

    width, vocabulary = "hidden_size", "vocab_size"
    table = llama_table(
        reorder=False,
        qkv_bias="attention_bias",
        rms_norm_eps=1e-5,
        partial_rotary_factor=0.5,
        first_k_dense_replace=1,
        norm_topk_prob=True,
        routed_scaling_factor=1,
        n_shared_experts=1,
        n_group=1,
        topk_group=1,
        predictors=0,
    )
    table["tensors"] += [
        *map(head_norm, "qk"),
        predictor("eh_proj", "eh_proj", width, f"2 * {width}"),
        predictor("enorm", "enorm", width),
        predictor("hnorm", "hnorm", width),
        predictor("embed_tokens", "embed_tokens", vocabulary, width, optional=True),
        predictor("shared_head.head", "shared_head_head", vocabulary, width, optional=True),
        predictor("shared_head.norm", "shared_head_norm", width, optional=True),
    ]
    table["metadata"]["block_count"] = _ALL_LAYERS
    table = varied(table, changes=POST_ATTENTION_NORM)
    return with_dense_then_routed(table, is_routed) | {"layers": _ALL_LAYERS, "rope": False}


def _extras(config: Settings) -> Extras:
    routing = routing_values(config, sigmoid=True, grouped=True)
    return Extras(partial_rope(config).values | routing, [])


def _with_predictors(config: Settings, stored: list[LazyTensor]) -> Settings:
    return config.changed(predictors=len(predictor_layers(stored, config)))


def _finish(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    predictors = checkpoint.config.count("predictors", least=0)
    if not predictors:
        return model
    stated = {f"{model.architecture}.nextn_predict_layers": Value.of(Kind.U32, predictors)}
    return replace(model, metadata=model.metadata | stated)


GLM4_MOE = Family(
    architecture="glm4moe",
    model_types=("glm4_moe",),
    extras=_extras,
    tokenizer=TokenizerQuirks(
        renames={"llama-bpe": "glm4"},
        special_tokens={
            "bos": "[gMASK]",
            "unk": "<|endoftext|>",
            "eot": "<|user|>",
            "eom": "<|observation|>",
        },
    ),
    prepare=stacked_experts,
    reconfigure=_with_predictors,
    table=_table(),
    finish=_finish,
    norm_before=norms_before("post_attention_norm"),
    matrices_before=MATRICES_BEFORE,
)
FAMILIES = [GLM4_MOE]

"""GLM-4-MoE (GLM-4.5 to 4.7), with its multi-token prediction layer."""

from dataclasses import dataclass, replace

from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import (
    LAYER,
    POST_ATTENTION_NORM,
    is_routed,
    predictor_layers,
    routing_values,
    stacked_experts,
    with_dense_then_routed,
)
from ..parts.layer_kinds import with_prediction_layers
from ..parts.rope import partial_rope
from ..parts.tables import module, varied
from ..tokenizers.vocabulary import TokenizerQuirks
from .llama import llama_table


@dataclass(frozen=True)
class Glm4Moe(Family):
    predictors: int = 0  # So many multi-token prediction layers follow the others.

    architecture = "glm4moe"
    tokenizer = TokenizerQuirks(
        renames={"llama-bpe": "glm4"},
        special_tokens={
            "bos": "[gMASK]",
            "unk": "<|endoftext|>",
            "eot": "<|user|>",
            "eom": "<|observation|>",
        },
    )

    @property
    def table(self) -> Table:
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
        )
        rules = [*map(_head_norm_rule, "qk"), *_predictor_rules()]
        table = varied(table, changes=POST_ATTENTION_NORM, rules=rules)
        layers = f"num_hidden_layers + {self.predictors}"
        return with_dense_then_routed(table, is_routed) | {"layers": layers, "rope": False}

    def extras(self, config: Settings) -> Extras:
        routing = routing_values(config, sigmoid=True, grouped=True)
        return Extras(partial_rope(config).values | routing, [])

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return stacked_experts(stored, checkpoint)

    def for_tensors(self, prepared: list[LazyTensor], config: Settings) -> Family:
        return replace(self, predictors=len(predictor_layers(prepared, config)))

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        return with_prediction_layers(model, self.predictors)


def _head_norm_rule(x: str) -> Table:
    source, target = f"{LAYER}.self_attn.{x}_norm", f"blk.{{n}}.attn_{x}_norm"
    return module(source, target, "head_dim", when="use_qk_norm")


def _predictor_rules() -> list[Table]:
    target, width, vocabulary = "blk.{n}.nextn", "hidden_size", ("vocab_size", "hidden_size")
    head = f"{LAYER}.shared_head"
    rules = [
        module(f"{LAYER}.eh_proj", f"{target}.eh_proj", width, f"2 * {width}"),
        module(f"{LAYER}.enorm", f"{target}.enorm", width),
        module(f"{LAYER}.hnorm", f"{target}.hnorm", width),
        module(f"{LAYER}.embed_tokens", f"{target}.embed_tokens", *vocabulary, optional=True),
        module(f"{head}.head", f"{target}.shared_head_head", *vocabulary, optional=True),
        module(f"{head}.norm", f"{target}.shared_head_norm", width, optional=True),
    ]
    return [rule | {"in_layers": _is_predictor} for rule in rules]


def _is_predictor(config: Settings, layer: int) -> bool:
    return layer >= config.count("num_hidden_layers")

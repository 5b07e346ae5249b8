"""gpt-oss, whose experts were trained and published as MXFP4."""

import re
from dataclasses import replace

from ...errors import printable
from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, Tensors
from ...qtype import QType
from ...remarks import note
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.experts import (
    LAYER,
    MLP,
    POST_ATTENTION_NORM,
    check_expert_counts,
    misshapen,
    routed_rules,
    with_feed_forward,
)
from ..parts.rope import rope_section, rope_settings, with_rope_section
from ..parts.tables import varied, with_own_output
from .llama import llama_table

_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks)", re.S)
_USUAL_ROPE = {
    "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False
}  # fmt: skip
_MXFP4_MOE = 38  # This is its general.file_type.


class GptOss(Family):
    architecture = "gpt-oss"
    experts_alternate = True

    @property
    def table(self) -> Table:
        count, width, inner = "num_local_experts", "hidden_size", "intermediate_size"
        table = llama_table(
            reorder=False,
            qkv_bias=True,
            output_bias=True,
            requires={"attention_bias": [True], "swiglu_limit": [7], "swiglu_alpha": [1.702]},
            head_dim=64,
            rms_norm_eps=1e-5,
            rope_theta=150000,
            sliding_window=128,
            num_experts_per_tok=4,
        )
        router, *stacks = routed_rules(count, inner, "router")
        biases = [
            {
                "from": f"{MLP}.experts.{x}_proj.bias",
                "to": f"blk.{{n}}.ffn_{x}_exps.bias",
                "shape": [count, outputs],
                "float32": True,
            }
            for x, outputs in (("gate", inner), ("up", inner), ("down", width))
        ]
        sinks = {
            "from": f"{LAYER}.self_attn.sinks",
            "to": "blk.{n}.attn_sinks.weight",
            "shape": ["num_attention_heads"],
        }
        metadata = {
            "attention.sliding_window": "sliding_window",
            "expert_count": count,
            "expert_used_count": "num_experts_per_tok",
            "expert_feed_forward_length": inner,
        }
        table = varied(table, changes=POST_ATTENTION_NORM)
        rules = [router | {"bias": True}, *stacks, *biases, sinks]
        return with_feed_forward(table, rules, metadata) | {"rope": False}

    def extras(self, config: Settings) -> Extras:
        check_expert_counts(config, "num_local_experts")
        for layer, kind in enumerate(config.typed("layer_types", list, [])):
            if kind != ("sliding_attention", "full_attention")[layer % 2]:
                raise config.wrong("layer_types", "sliding_attention and full_attention in turn")
        rope = rope_section(config).values or _USUAL_ROPE
        plain = with_rope_section(config, {**rope, "truncate": None})
        values = rope_settings(plain, "linear", "yarn").values
        if rope.get("truncate") is False:  # The published models have this, so it must pass.
            values["rope.scaling.yarn_truncate"] = Value.of(Kind.BOOL, False)
            note(
                "YaRN's truncate is false, which llama.cpp may ignore; that shifts results "
                "slightly."
            )
        return Extras(values, [])

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        """Stacks the experts, whose gate and up alternate, and which as floats are transposed."""
        where, tensors = printable(checkpoint.folder.path), []
        for tensor in stored:
            found = _EXPERTS.fullmatch(tensor.name)
            if found is None:
                tensors.append(tensor)
                continue
            owner, projection, kind = found.groups()
            if len(tensor.shape) != (2 if kind == "_bias" else 3) or not tensor.size:
                raise misshapen(where, tensor, "and is no stack of experts")
            stacks = _halves(tensor if kind else views.each_transposed(tensor), projection, where)
            role = "bias" if kind == "_bias" else "weight"
            tensors += [
                replace(stack, name=f"{owner}.{x}_proj.{role}") for x, stack in stacks.items()
            ]
        return tensors

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        if any(tensor.qtype is QType.MXFP4 for tensor in model.tensors):
            model = model.with_metadata({"general.file_type": Value.of(Kind.U32, _MXFP4_MOE)})
        return with_own_output(model)


def _halves(stack: LazyTensor, projection: str, where: str) -> Tensors:
    if projection == "down":
        return {"down": stack}
    if stack.shape[1] % 2:
        raise misshapen(where, stack, "which does not halve into a gate and an up projection")
    return {x: views.runs_in_each(stack, 2, first, 1) for first, x in enumerate(("gate", "up"))}

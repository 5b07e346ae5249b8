"""Parts that many families' tables share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..parsing.settings import Settings
from .family import Checkpoint, Table
from .naming import EMBEDDINGS, OUTPUT


def module(source: str | list[str], target: str, *shape: str | int, **operations: Any) -> Table:
    sources = [f"{name}.weight" for name in ([source] if isinstance(source, str) else source)]
    return {"from": sources, "to": f"{target}.weight", "shape": shape, **operations}


def varied(
    table: Table,
    *,
    changes: Mapping[str, Table | None],
    rules: Sequence[Table] = (),
    metadata: Table | None = None,
) -> Table:
    """`changes` has new keys for the rule of each part, such as `attn_q`, or None to remove it."""
    kept = []
    for rule in table["tensors"]:
        part = rule.get("to", "").removeprefix("blk.{n}.").removesuffix(".weight")
        if (change := changes.get(part, {})) is not None:
            kept.append(rule | change)
    return table | {"tensors": [*kept, *rules], "metadata": table["metadata"] | (metadata or {})}


def flags(config: Settings, *keys: str) -> dict[str, Value]:
    return {key: Value.of(Kind.BOOL, config.flag(key)) for key in keys}


def with_own_output(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    """For `Family.finish`, where llama.cpp cannot use the embedding as the output."""
    tensors = {tensor.name: tensor for tensor in model.tensors}
    if OUTPUT in tensors:
        return model
    return replace(model, tensors=[*model.tensors, replace(tensors[EMBEDDINGS[0]], name=OUTPUT)])


def _weight(part: str) -> str:
    return f"{part}.weight"


def same_input(norm: str, *matrices: str) -> dict[str, str]:
    """For `Family.norm_before`."""
    return {_weight(matrix): _weight(norm) for matrix in matrices}


# For models that normalise before attention and before the feed-forward block.
PRE_NORM = {
    **same_input("attn_norm", "attn_q", "attn_k", "attn_v", "attn_qkv"),
    **same_input("ffn_norm", "ffn_up", "ffn_gate", "ffn_up_exps", "ffn_gate_exps"),
    **same_input("output_norm", "output"),
}
FEED_FORWARD = {"ffn_down.weight": ("ffn_up.weight", "ffn_gate.weight")}

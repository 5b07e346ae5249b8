"""Parts that many families' tables share.

Changes to a tensor that a mapping has no key for, for the `steps` of a built-in rule.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import BadValueError
from ...kernels.array_checks import Bytes
from ...kernels.pieces import Piece
from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...qtype import QType, is_quantized
from ...runtimes.tags import EMBEDDINGS, OUTPUT
from ...settings import Settings
from ..family import Checkpoint, Step, Table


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


Indices = NDArray[np.intp]


def _plus(amount: float, tensor: LazyTensor, config: Settings) -> LazyTensor:
    def read(piece: Piece) -> Bytes:
        return (tensor.read_floats(piece) + np.float32(amount)).view(np.uint8)

    return replace(tensor, qtype=QType.F32, read=read)


# For norms that multiply by 1 + w, where llama.cpp's multiply by w.
PLUS_ONE = Step(partial(_plus, 1), partial(_plus, -1))


def regrouped(
    outer: str | int, inner: str | int, *, after: str | int = 0, columns: bool = False
) -> Step:
    """`outer` groups of `inner` equal runs of rows become `inner` groups of `outer` runs.

    The first `after` rows stay. With `columns`, columns move instead.
    """

    def move(
        major: str | int, minor: str | int, tensor: LazyTensor, config: Settings
    ) -> LazyTensor:
        groups, runs, first = config.count(major), config.count(minor), config.count(after, least=0)
        length = tensor.shape[int(columns)] if len(tensor.shape) > columns else 0
        if length <= first or (length - first) % (groups * runs):
            raise BadValueError(
                f"{tensor.label} has shape {tensor.shape}, which does not divide into "
                f"{groups * runs} parts. Use the checkpoint's own config.json."
            )
        if 1 in (groups, runs):
            return tensor
        run_length = (length - first) // (groups * runs)

        def source_of(places: Indices) -> Indices:
            run, within = np.divmod(places - first, run_length)
            member, group = np.divmod(run, groups)
            moved = first + (group * runs + member) * run_length + within
            return np.where(places < first, places, moved)

        return (_with_columns if columns else _with_rows)(tensor, source_of)

    return Step(partial(move, outer, inner), partial(move, inner, outer))


def picked_runs(
    matrix: LazyTensor, count: int, picked: Sequence[int], *, columns: bool = False
) -> LazyTensor:
    """Of `count` equal runs of rows, or of columns, these."""
    if len(matrix.shape) != 2 or not matrix.size or matrix.shape[int(columns)] % count:
        raise BadValueError(f"{matrix.label} has shape {matrix.shape}, and so not {count} parts.")
    length = matrix.shape[int(columns)] // count
    if not columns:
        return views.stacked([views.sliced(matrix, n * length, (n + 1) * length) for n in picked])
    if length % matrix.qtype.block_size:
        matrix = replace(views.as_float32(matrix), decoded_from=matrix.qtype)

    def rows(first: int, stop: int) -> Bytes:
        runs = views.stored_rows(matrix, first, stop).reshape(stop - first, count, -1)
        return runs.take(picked, axis=1)

    return views.from_rows(matrix, (matrix.shape[0], length * len(picked)), matrix.qtype, rows)


def _with_rows(tensor: LazyTensor, source_of: Callable[[Indices], Indices]) -> LazyTensor:
    def rows(first: int, stop: int) -> Bytes:
        wanted = source_of(np.arange(first, stop))
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        return np.concatenate([views.stored_rows(tensor, int(r[0]), int(r[-1]) + 1) for r in runs])

    return views.from_rows(tensor, tensor.shape, tensor.qtype, rows)


def _with_columns(tensor: LazyTensor, source_of: Callable[[Indices], Indices]) -> LazyTensor:
    matrix = views.as_float32(tensor) if is_quantized(tensor.qtype) else tensor

    def rows(first: int, stop: int) -> NDArray[np.generic]:
        elements = views.stored_rows(matrix, first, stop).view(f"u{matrix.qtype.block_bytes}")
        return elements.take(source_of(np.arange(elements.shape[1])), axis=1)

    return views.from_rows(matrix, matrix.shape, matrix.qtype, rows)

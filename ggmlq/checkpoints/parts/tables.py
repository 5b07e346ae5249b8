"""The pieces of which families build their tables: rules, and steps that change a tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import BadValueError, printable
from ...kernels.array_checks import Bytes
from ...kernels.pieces import Piece
from ...model import views
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...qtype import QType
from ...runtimes.architecture import EMBEDDINGS, OUTPUT
from ...runtimes.layer_rules import picked_runs
from ...settings import Settings
from ..family import Step, Table

Indices = NDArray[np.intp]


def module(source: str | list[str], target: str, *shape: str | int, **operations: Any) -> Table:
    """Returns the rule for a module's weight. Several sources are stacked."""
    sources = [f"{name}.weight" for name in ([source] if isinstance(source, str) else source)]
    return {"from": sources, "to": f"{target}.weight", "shape": shape, **operations}


def varied(
    table: Table,
    *,
    changes: Mapping[str, Table | None] | None = None,
    rules: Sequence[Table] = (),
    metadata: Table | None = None,
) -> Table:
    """Returns a table with changed rules, further rules and further metadata.

    `changes` has new keys for the rule of each part, such as `attn_q`, or None to remove it.
    """
    kept = []
    for rule in table["tensors"]:
        part = rule.get("to", "").removeprefix("blk.{n}.").removesuffix(".weight")
        if (change := (changes or {}).get(part, {})) is not None:
            kept.append(rule | change)
    return table | {"tensors": [*kept, *rules], "metadata": table["metadata"] | (metadata or {})}


def with_defaults(config: Settings, defaults: Mapping[str, Any]) -> Settings:
    """Returns the config with these values for the keys that it lacks."""
    return config.changed(**{key: config.get(key, value) for key, value in defaults.items()})


def with_own_output(model: LazyModel) -> LazyModel:
    """Copies a tied embedding as the output, for architectures that llama.cpp cannot tie."""
    tensors = {tensor.name: tensor for tensor in model.tensors}
    if OUTPUT in tensors:
        return model
    return replace(model, tensors=[*model.tensors, replace(tensors[EMBEDDINGS[0]], name=OUTPUT)])


def require_tied_output(model: LazyModel, title: str) -> None:
    """Refuses an output matrix, for architectures that llama.cpp cannot untie."""
    if any(tensor.name == OUTPUT for tensor in model.tensors):
        raise BadValueError(
            f"{printable(model.path)} would have an output matrix that is not its embedding, "
            f"but llama.cpp always ties {title}'s. Train with tie_word_embeddings, and an "
            "adapter with ensure_weight_tying."
        )


def stated_scale(model: LazyModel, key: str) -> float:
    """Returns the factor by which converting scaled some tensors, which this key records."""
    return Settings({key: model.setting(key)}, model.path).positive(key, 1)


def _plus(amount: float, tensor: LazyTensor, config: Settings) -> LazyTensor:
    def read(piece: Piece) -> Bytes:
        return (tensor.read_floats(piece) + np.float32(amount)).view(np.uint8)

    return replace(tensor, qtype=QType.F32, read=read)


# This is for norms that multiply by 1 + w, where llama.cpp's multiply by w.
PLUS_ONE = Step(partial(_plus, 1), partial(_plus, -1))


def picked(choice: Callable[[Settings], tuple[int, list[int]]]) -> Step:
    """Returns a step that keeps some runs of rows. `choice` says of how many, and which."""

    def put_back(tensor: LazyTensor, config: Settings) -> LazyTensor:
        count, kept = choice(config)
        runs = {number: picked_runs(tensor, len(kept), [n]) for n, number in enumerate(kept)}
        gap = views.zeros(tensor.name, runs[kept[0]].shape)
        return views.stacked([runs.get(number, gap) for number in range(count)])

    return Step(lambda tensor, config: picked_runs(tensor, *choice(config)), put_back)


def regrouped(
    outer: str | int, inner: str | int, *, after: str | int = 0, columns: bool = False
) -> Step:
    """Returns a step that makes `outer` groups of `inner` runs of rows `inner` groups of `outer`.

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


def _with_rows(tensor: LazyTensor, source_of: Callable[[Indices], Indices]) -> LazyTensor:
    def rows(first: int, stop: int) -> Bytes:
        wanted = source_of(np.arange(first, stop))
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) != 1) + 1)
        return np.concatenate([views.stored_rows(tensor, int(r[0]), int(r[-1]) + 1) for r in runs])

    return views.from_rows(tensor, tensor.shape, tensor.qtype, rows)


def _with_columns(tensor: LazyTensor, source_of: Callable[[Indices], Indices]) -> LazyTensor:
    order = source_of(np.arange(tensor.columns))
    runs = order.reshape(-1, tensor.qtype.block_size)
    moves_blocks = (np.diff(runs) == 1).all() and not (runs[:, 0] % runs.shape[1]).any()
    matrix = tensor if moves_blocks else views.as_float32(tensor)
    blocks = order[:: matrix.qtype.block_size] // matrix.qtype.block_size

    def rows(first: int, stop: int) -> NDArray[np.generic]:
        stored = views.stored_rows(matrix, first, stop).view(f"V{matrix.qtype.block_bytes}")
        return stored.take(blocks, axis=1)

    moved = views.from_rows(matrix, matrix.shape, matrix.qtype, rows)
    return replace(moved, checkpoint_columns=tuple(order.tolist()))

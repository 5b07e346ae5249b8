"""Find the units that a pruning applies to, from the headers alone, and choose those that stay."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import BadValueError, printable, quoted, suggestion
from ..inputs import parse_layers
from ..model import views
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor, Role
from ..plan.importance import ImportanceKind, Importances
from ..plan.recipes import Prune, Score, Unit
from ..qtype import INTEGERS
from ..runtimes.architectures import architecture_of
from ..runtimes.layer_rules import RECURRENT_PARTS
from .edits import Block, attention_blocks, feed_forward_blocks
from .scores import Mask, Scores, best_mask, column_sums, last_to_stay, row_energies, row_l1

TO_ZERO = "shrink = false in a recipe, or no related_modules in a DeepSpeed config"
# Relative to the largest. Calibration may miss a column, whose weights must still outrank zeros.
_LEAST_IMPORTANCE = 1e-20


class Candidates(NamedTuple):
    """Units that compete with one another to stay, such as the neurons of one layer."""

    prune: Prune
    units: int
    scored: list[LazyTensor]
    block: Block | None = None
    rows: tuple[int, int] | None = None  # of the one scored tensor: a module's or an expert's
    related: Sequence[LazyTensor] = ()

    @property
    def weighted(self) -> LazyTensor:
        """The tensor whose inputs' importance weights the scores."""
        return self.block.consumer if self.block else self.scored[0]


class Survivors(NamedTuple):
    """The candidates that stay: a mask, or for single weights the fields of a `Threshold`."""

    drops_only_zeros: bool  # as after training with the same pruning
    mask: Mask | None = None
    gains: bytes = b""
    rank: int = 0
    ties_end: int = 0


def candidates_of(prune: Prune, model: LazyModel) -> list[Candidates]:
    matrices = _matching(prune, model)
    if prune.unit is Unit.NEURONS:
        found, needed = _neurons(prune, model, matrices), "gate or up projection"
    elif prune.unit is Unit.HEADS:
        found, needed = _heads(prune, model, matrices), "output projection of attention"
    elif prune.unit is Unit.CHANNELS:
        found, needed = _channels(prune, model, matrices), "convolution"
    else:
        found, needed = _modules(prune, model, matrices), "matrix"
    if not found:
        what = "" if prune.pattern is None else f" that matches {quoted(prune.pattern)}"
        where = "" if prune.layers is None else f" in layers {prune.layers}"
        names, plain = (t.name for t in model.tensors), re.sub(r"[\\^$]", "", prune.pattern or "")
        near = suggestion(plain, names, always=True) if plain and not matrices else ""
        raise BadValueError(
            f"To prune {prune.unit}, {printable(model.path)} has no {needed}{what}{where}.{near}"
        )
    return found


def choose(
    candidates: Candidates, kept: int, importances: Importances, kind: ImportanceKind | None
) -> Survivors:
    """Read the weights, and return the best `kept` candidates by that kind of importance."""
    importance = None if kind is None else _importance(candidates, importances, kind)
    if candidates.prune.unit is Unit.WEIGHTS:
        gains = b"" if importance is None else np.sqrt(importance).astype(np.float32).tobytes()
        rank, ties_end, nonzero = last_to_stay(_own_rows(candidates), gains, kept)
        return Survivors(nonzero <= kept, None, gains, rank, ties_end)
    scores = _scores(candidates, importance)
    mask = best_mask(scores, kept)
    return Survivors(not scores[~mask].any(), mask)


def _matching(prune: Prune, model: LazyModel) -> list[LazyTensor]:
    found = [t for t in model.tensors if len(t.shape) > 1 and t.size and t.qtype not in INTEGERS]
    if prune.layers is not None:
        layers = set(parse_layers(prune.layers, "layers"))
        found = [tensor for tensor in found if tensor.tags.layer in layers]
    if prune.pattern is not None:
        return [tensor for tensor in found if re.search(prune.pattern, tensor.name)]
    if prune.unit is Unit.CHANNELS:
        return found
    return [tensor for tensor in found if tensor.tags.layer is not None and not tensor.tags.kept]


def _neurons(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Candidates]:
    blocks, matched, found = feed_forward_blocks(model), set(matrices), []
    _refuse_unknown_neurons(model, blocks)
    for block in blocks:
        if scored := [tensor for tensor in block.producers if tensor in matched]:
            found.append(Candidates(prune, block.units, scored, block))
    return found


def _refuse_unknown_neurons(model: LazyModel, blocks: Sequence[Block]) -> None:
    if model.count_setting("expert_count"):
        reason = "its experts each have neurons of their own, which ggmlq does not remove"
    elif not blocks or model.container is Container.LEGACY:
        kind = quoted(model.architecture or model.format)
        reason = f"ggmlq does not know which tensors share a neuron in the architecture {kind}"
    else:
        return
    raise BadValueError(
        f"{printable(model.path)} cannot lose neurons: {reason}. The nearest is to zero the rows "
        'of plain matrices: unit = "rows" in a recipe, or no related_modules in a DeepSpeed config.'
    )


def _heads(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Candidates]:
    stated = model.count_setting("attention.head_count")
    if stated and prune.heads not in (None, stated):
        raise BadValueError(
            f"The pruning counts {prune.heads} heads, but {printable(model.path)} has {stated}."
        )
    if prune.shrinks:
        if not architecture_of(model).can_lose_heads(model):
            raise BadValueError(
                f"{printable(model.path)} cannot lose heads: the runtime is not known to run this "
                f"{quoted(model.architecture or model.format)} model with fewer. The nearest that "
                f"loads keeps them all, and zeroes the pruned ones: {TO_ZERO}."
            )
        blocks = [block for block in attention_blocks(model) if block.consumer in matrices]
        return [Candidates(prune, block.units, [block.consumer], block) for block in blocks]
    outputs = list(filter(_is_attention_output, matrices))
    if prune.pattern is not None and not any(map(_is_attention_output, model.tensors)):
        outputs = [tensor for tensor in matrices if len(tensor.shape) == 2]  # the user knows
    heads = prune.heads or stated
    for tensor in outputs:
        if not heads or tensor.columns % heads:
            raise BadValueError(
                f"{printable(model.path)}: {tensor.label} has {tensor.columns} columns, and the "
                "pruning must give a number of heads that divides them."
            )
    return [Candidates(prune, heads, [tensor]) for tensor in outputs]


def _channels(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Candidates]:
    convolutions, related = list(filter(_is_convolution, matrices)), []
    if prune.related is not None and convolutions:
        related = [t for t in model.tensors if t.shape and re.search(prune.related, t.name)]
        channels = convolutions[0].shape[0]
        fit = all(t.shape[min(len(t.shape) - 1, 1)] == channels for t in related)
        if convolutions[1:] or not related or not fit:
            raise BadValueError(
                f"{printable(model.path)}: {quoted(prune.related)} must match tensors that take "
                f"the {channels} channels of one convolution, {convolutions[0].label}."
            )
    return [
        Candidates(prune, t.shape[0], [t], None, (0, t.shape[0]), related) for t in convolutions
    ]


def _modules(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Candidates]:
    """Return the rows or weights of each module. Experts and fused modules do not compete."""
    found = []
    for tensor in matrices:
        is_stack = len(tensor.shape) > 2 and not _is_convolution(tensor)
        if prune.unit is Unit.ROWS and is_stack:
            raise BadValueError(
                f"{printable(model.path)}: {tensor.label} is a stack of matrices, such as "
                "experts, and rows are pruned only in plain ones. Leave it out, or prune weights."
            )
        count = tensor.shape[0] if is_stack else len(tensor.checkpoint_names)
        count = count if count and tensor.shape[0] % count == 0 else 1
        parts = range(count) if prune.parts is None else parse_layers(prune.parts, "parts")
        if max(parts) >= count:
            raise BadValueError(
                f"{printable(model.path)}: {tensor.label} has no part {max(parts)}; it has "
                f"{count}, numbered from 0."
            )
        rows = tensor.shape[0] // count
        units = rows if prune.unit is Unit.ROWS else tensor.size // count
        for part in parts:
            found.append(Candidates(prune, units, [tensor], rows=(part * rows, (part + 1) * rows)))
    return found


def _is_convolution(tensor: LazyTensor) -> bool:
    return len(tensor.shape) > 2 and tensor.tags.role is Role.OTHER and tensor.tags.like is None


def _is_attention_output(tensor: LazyTensor) -> bool:
    tags = tensor.tags
    is_output = Role.O in (tags.role, tags.like) and len(tensor.shape) == 2
    return is_output and not tags.part.startswith(RECURRENT_PARTS)


def _importance(candidates: Candidates, importances: Importances, kind: ImportanceKind) -> Scores:
    tensor = candidates.weighted
    if kind is ImportanceKind.IMATRIX:
        rows = importances.measured(tensor)
    else:
        rows = importances.estimator.inputs(tensor).reshape(-1, tensor.columns)
    expert = candidates.rows[0] if candidates.rows else 0
    values = rows[expert % len(rows)].astype(np.float64)
    return np.asarray(np.maximum(values / (values.max() or 1), _LEAST_IMPORTANCE))


def _own_rows(candidates: Candidates) -> LazyTensor:
    assert candidates.rows is not None
    return views.sliced(candidates.scored[0], *candidates.rows)


def _scores(candidates: Candidates, importance: Scores | None) -> Scores:
    by_l1 = candidates.prune.score is Score.L1
    if candidates.rows is not None:
        part = _own_rows(candidates)
        if by_l1:
            return row_l1(part)
        return row_energies(part, importance if len(part.shape) == 2 else None)
    if candidates.prune.unit is Unit.HEADS:
        columns = _column_scores(candidates, importance)
        return np.asarray(columns.reshape(candidates.units, -1).sum(axis=1))
    rows = np.concatenate([row_l1(tensor) for tensor in candidates.scored])
    l1: Scores = rows.reshape(-1, candidates.units).sum(axis=0)
    # A neuron whose rows were zeroed is dead, whatever an older imatrix says.
    return l1 if by_l1 else _column_scores(candidates, importance) * (l1 > 0)


def _column_scores(candidates: Candidates, importance: Scores | None) -> Scores:
    sums = column_sums(candidates.weighted, squared=candidates.prune.score is Score.IMPORTANCE)
    return sums if importance is None else sums * importance

"""Refusing shapes that the runtime cannot load, and naming the nearest that it can.

What each of a recipe's prunings applies to. Only headers are read.

Scoring a subject's units, and choosing those that stay.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import BadValueError, printable, quoted, suggestion
from ..inputs import parse_layers
from ..model import views
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor, Role
from ..plan.importance import ImportanceKind, Importances
from ..plan.recipes import Prune, Score
from ..qtype import INTEGERS
from ..remarks import warn
from ..runtimes.architectures import architecture_of
from . import scores as reading
from .blocks import Block, Layer, Unit, attention_blocks, feed_forward_blocks
from .scores import Mask, Scores, best_mask, kept_count

TO_ZERO = "shrink = false in a recipe, or no related_modules in a DeepSpeed config"
_BLOCK_SIZES = (256, 32)  # of the K-quants, and of the types that they fall back to


def share_for(count: int, units: int) -> str:
    """The shortest share that keeps just so many."""
    digits = 1
    while True:
        share = math.floor(count * 10**digits / units) / 10**digits
        if kept_count(share, units) == count:
            return f"{share:.{digits}f}"
        digits += 1


def refuse_unknown_neurons(model: LazyModel, blocks: Sequence[Block]) -> None:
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


def refuse_fixed_heads(model: LazyModel) -> None:
    if not architecture_of(model).can_lose_heads(model):
        raise BadValueError(
            f"{printable(model.path)} cannot lose heads: the runtime is not known to run this "
            f"{quoted(model.architecture or model.format)} model with fewer. The nearest that "
            f"loads keeps them all, and zeroes the pruned ones: {TO_ZERO}."
        )


def kept_groups(model: LazyModel, groups: int, share: float) -> int:
    """A share counts query heads, as in DeepSpeed."""
    heads = model.count_setting("attention.head_count")
    kept, each = kept_count(share, heads), heads // groups
    if kept % each:
        counts = [n for n in (kept // each * each, -(-kept // each) * each) if n]
        nearest = " or ".join(f"{n} heads (a share of {share_for(n, heads)})" for n in counts)
        raise BadValueError(
            f"{printable(model.path)} cannot keep {kept} of its {heads} heads: each {each} share "
            f"a key and a value, and must go together. The nearest that loads is {nearest}. To "
            f"zero single heads instead: {TO_ZERO}."
        )
    return kept // each


def refuse_uneven(model: LazyModel, blocks: Sequence[Block], kept: Mapping[Layer, int]) -> None:
    """Layers that were alike must stay so."""
    by_size: dict[int, list[Block]] = {}
    for block in blocks:
        by_size.setdefault(block.units, []).append(block)
    for units, alike in by_size.items():
        counts = [kept.get(block.layer, units) for block in alike]
        if len(set(counts)) > 1:
            unit, mean = alike[0].unit, round(sum(counts) / len(counts))
            fewest, most = (alike[counts.index(pick(counts))].layer for pick in (min, max))
            raise BadValueError(
                f"{printable(model.path)} would have fewer {unit} in {fewest[0]}.{fewest[1]} than "
                f"in {most[0]}.{most[1]}, and llama.cpp takes one number for all layers. The "
                f"nearest that loads keeps a share of {share_for(mean, units)} in each. To zero "
                f"them instead: {TO_ZERO}."
            )


def warn_of_odd_rows(units: int, kept: int) -> None:
    """Such a file loads, but its down projections fall back to larger types."""
    for size in _BLOCK_SIZES:
        if units % size == 0 and kept % size:
            nearest = max(round(kept / size), 1) * size
            if nearest < units:
                warn(
                    f"{kept} neurons are no multiple of {size}, so the down projections no longer "
                    f"fit types with such blocks. A share of {share_for(nearest, units)} keeps "
                    f"{nearest}."
                )
                return


class Subject(NamedTuple):
    """Units that compete with one another."""

    prune: Prune
    units: int
    scored: list[LazyTensor]
    block: Block | None = None
    rows: tuple[int, int] | None = None  # of the one scored tensor: a module's or an expert's
    related: Sequence[LazyTensor] = ()


def is_convolution(tensor: LazyTensor) -> bool:
    return len(tensor.shape) > 2 and tensor.tags.role is Role.OTHER and tensor.tags.like is None


def is_attention_output(tensor: LazyTensor) -> bool:
    return Role.O in (tensor.tags.role, tensor.tags.like) and len(tensor.shape) == 2


def subjects_of(prune: Prune, model: LazyModel) -> list[Subject]:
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


def _neurons(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Subject]:
    blocks, matched, subjects = feed_forward_blocks(model), set(matrices), []
    refuse_unknown_neurons(model, blocks)
    for block in blocks:
        if scored := [tensor for tensor in block.producers if tensor in matched]:
            subjects.append(Subject(prune, block.units, scored, block))
    return subjects


def _heads(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Subject]:
    stated = model.count_setting("attention.head_count")
    if stated and prune.heads not in (None, stated):
        raise BadValueError(
            f"The pruning counts {prune.heads} heads, but {printable(model.path)} has {stated}."
        )
    if prune.shrinks:
        refuse_fixed_heads(model)
        blocks = [block for block in attention_blocks(model) if block.consumer in matrices]
        return [Subject(prune, block.units, [block.consumer], block) for block in blocks]
    outputs = list(filter(is_attention_output, matrices))
    if prune.pattern is not None and not any(map(is_attention_output, model.tensors)):
        outputs = [tensor for tensor in matrices if len(tensor.shape) == 2]  # the user knows
    heads = prune.heads or stated
    for tensor in outputs:
        if not heads or tensor.columns % heads:
            raise BadValueError(
                f"{printable(model.path)}: {tensor.label} has {tensor.columns} columns, and the "
                "pruning must give a number of heads that divides them."
            )
    return [Subject(prune, heads, [tensor]) for tensor in outputs]


def _channels(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Subject]:
    convolutions, related = list(filter(is_convolution, matrices)), []
    if prune.related is not None and convolutions:
        related = [t for t in model.tensors if t.shape and re.search(prune.related, t.name)]
        channels = convolutions[0].shape[0]
        fit = all(t.shape[min(len(t.shape) - 1, 1)] == channels for t in related)
        if convolutions[1:] or not related or not fit:
            raise BadValueError(
                f"{printable(model.path)}: {quoted(prune.related)} must match tensors that take "
                f"the {channels} channels of one convolution, {convolutions[0].label}."
            )
    return [Subject(prune, t.shape[0], [t], None, (0, t.shape[0]), related) for t in convolutions]


def _modules(prune: Prune, model: LazyModel, matrices: list[LazyTensor]) -> list[Subject]:
    """Each expert, and each of the modules that were fused into a tensor, is pruned by itself."""
    subjects = []
    for tensor in matrices:
        is_stack = len(tensor.shape) > 2 and not is_convolution(tensor)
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
            subjects.append(Subject(prune, units, [tensor], rows=(part * rows, (part + 1) * rows)))
    return subjects


# Relative to the largest. Calibration may miss a column, whose weights must still outrank zeros.
_LEAST_IMPORTANCE = 1e-20


class Choice(NamedTuple):
    drops_only_zeros: bool  # as after training with the same pruning
    mask: Mask | None = None  # of the units that stay; for single weights, the rest instead
    gains: bytes = b""
    rank: int = 0
    ties_end: int = 0


def weighed_tensor(subject: Subject) -> LazyTensor:
    """The one whose inputs' importance counts."""
    return subject.block.consumer if subject.block else subject.scored[0]


class Chooser:
    """Safe to use from any thread."""

    def __init__(self, importances: Importances, *, may_estimate: bool) -> None:
        self._importances, self._may_estimate = importances, may_estimate

    def origin_for(self, subject: Subject) -> ImportanceKind | None:
        tensor = weighed_tensor(subject)
        if subject.prune.score is Score.L1 or subject.prune.unit is Unit.CHANNELS:
            return None
        if self._importances.is_measured(tensor):
            return ImportanceKind.IMATRIX
        estimated = self._may_estimate and self._importances.estimator.covers(tensor)
        return ImportanceKind.ESTIMATED if estimated else None

    def choose(self, subject: Subject, kept: int) -> Choice:
        importance = self._importance(subject)
        if subject.prune.unit is Unit.WEIGHTS:
            gains = b"" if importance is None else np.sqrt(importance).astype(np.float32).tobytes()
            rank, ties_end, nonzero = reading.last_to_stay(_part(subject), gains, kept)
            return Choice(nonzero <= kept, None, gains, rank, ties_end)
        scores = _scores(subject, importance)
        mask = best_mask(scores, kept)
        return Choice(not scores[~mask].any(), mask)

    def _importance(self, subject: Subject) -> Scores | None:
        origin, tensor = self.origin_for(subject), weighed_tensor(subject)
        if origin is None:
            return None
        if origin is ImportanceKind.IMATRIX:
            rows = self._importances.measured(tensor)
        else:
            rows = self._importances.estimator.inputs(tensor).reshape(-1, tensor.columns)
        expert = subject.rows[0] if subject.rows else 0
        values = rows[expert % len(rows)].astype(np.float64)
        return np.asarray(np.maximum(values / (values.max() or 1), _LEAST_IMPORTANCE))


def _part(subject: Subject) -> LazyTensor:
    assert subject.rows is not None
    return views.sliced(subject.scored[0], *subject.rows)


def _scores(subject: Subject, importance: Scores | None) -> Scores:
    by_l1 = subject.prune.score is Score.L1
    if subject.rows is not None:
        part = _part(subject)
        if by_l1:
            return reading.row_l1(part)
        return reading.row_energies(part, importance if len(part.shape) == 2 else None)
    if subject.prune.unit is Unit.HEADS:
        columns = _column_scores(subject, importance)
        return np.asarray(columns.reshape(subject.units, -1).sum(axis=1))
    rows = np.concatenate([reading.row_l1(tensor) for tensor in subject.scored])
    l1: Scores = rows.reshape(-1, subject.units).sum(axis=0)
    # A neuron whose rows were zeroed is dead, whatever an older imatrix says.
    return l1 if by_l1 else _column_scores(subject, importance) * (l1 > 0)


def _column_scores(subject: Subject, importance: Scores | None) -> Scores:
    squared = subject.prune.score is Score.IMPORTANCE
    sums = reading.column_sums(weighed_tensor(subject), squared=squared)
    return sums if importance is None else sums * importance

"""Turn a recipe's prunings into edits, and refuse shapes that the runtime cannot load.

As in DeepSpeed, every pruning is scored on the weights as they were before any.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..checkpoints.backwards import with_checkpoint_names
from ..errors import BadValueError, option, printable
from ..kernels.threads import run_jobs
from ..model.model import LazyModel
from ..model.views import row_width
from ..plan.importance import ImportanceKind, Importances
from ..plan.options import Options
from ..plan.plan import Edit, Inputs
from ..plan.recipes import Prune, Score, Unit
from ..remarks import advance, note, warn, warn_unless_strict
from ..runtimes.architectures import architecture_of
from .choices import TO_ZERO, Candidates, Survivors, candidates_of, choose
from .edits import (
    Block,
    Layer,
    Shrink,
    Slices,
    Threshold,
    ZeroSlices,
    ZeroWeights,
    attention_blocks,
    biases_of,
    feed_forward_blocks,
)
from .scores import kept_count

_BLOCK_SIZES = (256, 32)  # of the K-quants, and of the types that they fall back to
_SCORED_BY = {
    ImportanceKind.IMATRIX: "importance from the imatrix",
    ImportanceKind.ESTIMATED: "estimated importance",
    None: "the weights' size",
}


class _Outcome(NamedTuple):
    candidates: Candidates
    kept: int
    importance: ImportanceKind | None
    survivors: Survivors

    @property
    def is_guess(self) -> bool:
        """Whether nonzero units go without the measured importance that their pruning wants."""
        is_known = self.importance is ImportanceKind.IMATRIX or self.survivors.drops_only_zeros
        return _takes_importance(self.candidates.prune) and not is_known


def pruning_edits(
    prunes: Sequence[Prune], inputs: Inputs, options: Options, *, scored: bool = True
) -> list[Edit]:
    """Return the edits that carry out the prunings.

    Unless `scored`, no weights are read, and only the resulting shapes and types are right.
    """
    model = with_checkpoint_names(inputs.model)
    prunes = [_as_runtime_allows(prune, model) for prune in prunes]
    found = [candidates for prune in prunes for candidates in candidates_of(prune, model)]
    jobs = [(candidates, _kept_count(candidates, model)) for candidates in found]
    for unit in (Unit.NEURONS, Unit.HEADS):
        _check_shrinking(model, unit, jobs)
    jobs = [(candidates, kept) for candidates, kept in jobs if kept < candidates.units]
    # A guess ruins a model that writes text, but costs BERT little more than a measurement does.
    may_guess = options.allow_estimated_importance or model.architecture == "bert"
    outcomes: list[_Outcome] = []

    def score(job: tuple[Candidates, int]) -> _Outcome:
        kind = _importance_kind(job[0], inputs.importances, options)
        survivors = choose(*job, inputs.importances, kind) if scored else _first_units(*job)
        return _Outcome(*job, kind, survivors)

    def collect(outcome: _Outcome) -> None:
        if outcome.is_guess and not may_guess:
            raise BadValueError(
                f"{printable(model.path)}: which {outcome.candidates.prune.unit} matter in "
                f"{outcome.candidates.weighted.label} was not measured, and pruning by a guess "
                f"can ruin a model. Pass {option('imatrix')} with a file from `ggmlq calibrate` "
                f"that covers it, or {option('allow_estimated_importance', True)}."
            )
        outcomes.append(outcome)
        if scored:
            advance("scoring", len(outcomes), len(jobs))

    run_jobs(score, jobs, options.threads, collect)
    _report(outcomes)
    return _edits(model, outcomes)


def _as_runtime_allows(prune: Prune, model: LazyModel) -> Prune:
    """Remove heads where the runtime allows it. Zeroing them gives the same outputs."""
    if prune.unit is not Unit.HEADS or prune.shrink is not None:
        return prune
    return replace(prune, shrink=architecture_of(model).can_lose_heads(model))


def _takes_importance(prune: Prune) -> bool:
    return prune.score is Score.IMPORTANCE and prune.unit is not Unit.CHANNELS


def _importance_kind(
    candidates: Candidates, importances: Importances, options: Options
) -> ImportanceKind | None:
    if not _takes_importance(candidates.prune):
        return None
    if importances.is_measured(candidates.weighted):
        return ImportanceKind.IMATRIX
    estimated = options.estimate_importance and importances.estimator.covers(candidates.weighted)
    return ImportanceKind.ESTIMATED if estimated else None


def _first_units(candidates: Candidates, kept: int) -> Survivors:
    if candidates.prune.unit is Unit.WEIGHTS:
        return Survivors(True)
    return Survivors(True, np.arange(candidates.units) < kept)


def _kept_count(candidates: Candidates, model: LazyModel) -> int:
    prune = candidates.prune
    if not (prune.unit is Unit.HEADS and prune.shrinks):
        return kept_count(prune.keep, candidates.units)
    # The share counts query heads, as in DeepSpeed, while the units are key-value groups.
    heads = model.count_setting("attention.head_count")
    kept, each = kept_count(prune.keep, heads), heads // candidates.units
    if kept % each:
        counts = [n for n in (kept // each * each, -(-kept // each) * each) if n]
        nearest = " or ".join(f"{n} heads (a share of {_share_for(n, heads)})" for n in counts)
        raise BadValueError(
            f"{printable(model.path)} cannot keep {kept} of its {heads} heads: each {each} share "
            f"a key and a value, and must go together. The nearest that loads is {nearest}. To "
            f"zero single heads instead: {TO_ZERO}."
        )
    return kept // each


def _check_shrinking(model: LazyModel, unit: Unit, jobs: Sequence[tuple[Candidates, int]]) -> None:
    counts: dict[Layer, int] = {}
    for candidates, kept in jobs:
        if candidates.block and candidates.prune.shrinks and candidates.prune.unit is unit:
            layer = candidates.block.layer
            if layer in counts:
                raise BadValueError(
                    f"{printable(model.path)}: two prunings remove {unit} of {layer[0]}.{layer[1]},"
                    " whose tensors must lose the same ones. Name them in one."
                )
            counts[layer] = kept
    if not counts:
        return
    blocks = feed_forward_blocks(model) if unit is Unit.NEURONS else attention_blocks(model)
    _refuse_uneven(model, blocks, counts)
    if unit is Unit.NEURONS:
        for units, kept in sorted({(b.units, counts.get(b.layer, b.units)) for b in blocks}):
            _warn_of_odd_rows(units, kept)


def _refuse_uneven(model: LazyModel, blocks: Sequence[Block], kept: Mapping[Layer, int]) -> None:
    """Refuse to give different sizes to layers that had the same."""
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
                f"nearest that loads keeps a share of {_share_for(mean, units)} in each. To zero "
                f"them instead: {TO_ZERO}."
            )


def _warn_of_odd_rows(units: int, kept: int) -> None:
    """Warn of a neuron count that loads, but makes down projections fall back to larger types."""
    for size in _BLOCK_SIZES:
        if units % size == 0 and kept % size:
            nearest = max(round(kept / size), 1) * size
            if nearest < units:
                warn(
                    f"{kept} neurons are no multiple of {size}, so the down projections no longer "
                    f"fit types with such blocks. A share of {_share_for(nearest, units)} keeps "
                    f"{nearest}."
                )
                return


def _share_for(count: int, units: int) -> str:
    """Return the shortest decimal share that keeps just `count` units."""
    digits = 1
    while True:
        share = math.floor(count * 10**digits / units) / 10**digits
        if kept_count(share, units) == count:
            return f"{share:.{digits}f}"
        digits += 1


def _report(outcomes: Sequence[_Outcome]) -> None:
    counts = Counter[tuple[Unit, bool, str, bool]]()
    totals = counts.copy()
    for candidates, kept, importance, survivors in outcomes:
        prune = candidates.prune
        how = "their L1 norm" if prune.score is Score.L1 else _SCORED_BY[importance]
        key = prune.unit, prune.shrinks, how, survivors.drops_only_zeros
        counts[key] += candidates.units - kept
        totals[key] += candidates.units
    for key, count in counts.items():
        unit, shrinks, how, were_zero = key
        name = "key-value groups of heads" if unit is Unit.HEADS and shrinks else unit
        reason = "which were zero already" if were_zero else f"chosen by {how}"
        action = "removes" if shrinks else "zeroes"
        note(f"Pruning {action} {count:,} of {totals[key]:,} {name}, {reason}.")
    if guessed := {each.candidates.prune.unit for each in outcomes if each.is_guess}:
        warn_unless_strict(
            f"Some {' and '.join(sorted(guessed))} were pruned without measured importance, which "
            f"costs more. Pass {option('imatrix')} with one that covers them."
        )


def _edits(model: LazyModel, outcomes: Sequence[_Outcome]) -> list[Edit]:
    """Return the edits, with those that zero first, since they go by the original shapes."""
    numbers = {tensor: index for index, tensor in enumerate(model.tensors)}
    biases, thresholds, slices = biases_of(model), [], []
    shrunk: dict[Unit, list[tuple[Layer, tuple[int, ...]]]] = {}
    for candidates, _, _, survivors in outcomes:
        tensor, block = candidates.scored[0], candidates.block
        first, stop = candidates.rows or (0, 0)
        if survivors.mask is None:
            width = row_width(tensor.shape)
            span, ties_end = (first * width, stop * width), first * width + survivors.ties_end
            thresholds.append(
                Threshold(numbers[tensor], *span, survivors.gains, survivors.rank, ties_end)
            )
            continue
        if block and candidates.prune.shrinks:
            kept = tuple(np.flatnonzero(survivors.mask).tolist())
            shrunk.setdefault(block.unit, []).append((block.layer, kept))
            continue
        dropped = np.flatnonzero(~survivors.mask)
        if block:
            cuts = [(t, 0, block.positions(dropped, t.shape[0])) for t in block.producers]
        elif candidates.prune.unit is Unit.HEADS:
            columns = np.repeat(~survivors.mask, tensor.columns // candidates.units)
            cuts = [(tensor, 1, np.flatnonzero(columns))]
        else:
            cuts = [(tensor, 0, first + dropped)]
            cuts += [(t, min(len(t.shape) - 1, 1), dropped) for t in candidates.related]
        cuts += [(biases[t], 0, at) for t, axis, at in cuts if axis == 0 and t in biases]
        slices += [Slices(numbers[t], axis, tuple(at.tolist())) for t, axis, at in cuts]
    edits: list[Edit] = [ZeroWeights(tuple(thresholds))] if thresholds else []
    if slices:
        edits.append(ZeroSlices(tuple(slices)))
    return edits + [Shrink(unit, tuple(kept)) for unit, kept in shrunk.items()]

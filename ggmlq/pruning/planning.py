"""A recipe's prunings as edits. As in DeepSpeed, all are scored on the weights before any."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..checkpoints.backwards import with_checkpoint_names
from ..errors import BadValueError, option, printable
from ..kernels.threads import run_jobs
from ..model.model import LazyModel
from ..model.views import row_width
from ..plan.importance import ImportanceKind
from ..plan.options import Options
from ..plan.plan import Edit, Inputs
from ..plan.recipes import Prune, Score
from ..remarks import advance, note, warn_unless_strict
from ..runtimes.architectures import architecture_of
from .blocks import Layer, Unit, attention_blocks, biases_of, feed_forward_blocks
from .choices import (
    Choice,
    Chooser,
    Subject,
    kept_groups,
    refuse_uneven,
    subjects_of,
    warn_of_odd_rows,
    weighed_tensor,
)
from .edits import Shrink, Slices, Threshold, ZeroSlices, ZeroWeights
from .scores import kept_count

_SCORED_BY = {
    ImportanceKind.IMATRIX: "importance from the imatrix",
    ImportanceKind.ESTIMATED: "estimated importance",
    None: "the weights' size",
}


class _Chosen(NamedTuple):
    subject: Subject
    kept: int
    choice: Choice


def pruning_edits(
    prunes: Sequence[Prune], inputs: Inputs, options: Options, *, scored: bool = True
) -> list[Edit]:
    """Unless `scored`, no weights are read, and only the edits' shapes and types are right."""
    model = with_checkpoint_names(inputs.model)
    prunes = [_as_runtime_allows(prune, model) for prune in prunes]
    subjects = [subject for prune in prunes for subject in subjects_of(prune, model)]
    jobs = [(subject, _kept_count(subject, model)) for subject in subjects]
    for unit in (Unit.NEURONS, Unit.HEADS):
        _check_shrinking(model, unit, jobs)
    jobs = [(subject, kept) for subject, kept in jobs if kept < subject.units]
    chooser = Chooser(inputs.importances, may_estimate=options.estimate_importance)
    # A guess ruins a model that writes text, but costs BERT little more than a measurement does.
    may_guess = options.allow_estimated_importance or model.architecture == "bert"
    chosen: list[_Chosen] = []

    def choose(job: tuple[Subject, int]) -> _Chosen:
        return _Chosen(*job, chooser.choose(*job) if scored else _first_units(*job))

    def collect(result: _Chosen) -> None:
        if _is_guess(result, chooser) and not may_guess:
            raise BadValueError(
                f"{printable(model.path)}: which {result.subject.prune.unit} matter in "
                f"{weighed_tensor(result.subject).label} was not measured, and pruning by a guess "
                f"can ruin a model. Pass {option('imatrix')} with a file from `ggmlq calibrate` "
                f"that covers it, or {option('allow_estimated_importance', True)}."
            )
        chosen.append(result)
        if scored:
            advance("scoring", len(chosen), len(jobs))

    run_jobs(choose, jobs, options.threads, collect)
    _report(chosen, chooser)
    return _edits(model, chosen)


def _as_runtime_allows(prune: Prune, model: LazyModel) -> Prune:
    """Zeroed heads give the same outputs as removed ones."""
    if prune.unit is not Unit.HEADS or prune.shrink is not None:
        return prune
    return replace(prune, shrink=architecture_of(model).can_lose_heads(model))


def _is_guess(chosen: _Chosen, chooser: Chooser) -> bool:
    prune = chosen.subject.prune
    wants_imatrix = prune.score is Score.IMPORTANCE and prune.unit is not Unit.CHANNELS
    measured = chooser.origin_for(chosen.subject) is ImportanceKind.IMATRIX
    return wants_imatrix and not measured and not chosen.choice.drops_only_zeros


def _kept_count(subject: Subject, model: LazyModel) -> int:
    if subject.prune.unit is Unit.HEADS and subject.prune.shrinks:
        return kept_groups(model, subject.units, subject.prune.keep)
    return kept_count(subject.prune.keep, subject.units)


def _first_units(subject: Subject, kept: int) -> Choice:
    if subject.prune.unit is Unit.WEIGHTS:
        return Choice(True)
    return Choice(True, np.arange(subject.units) < kept)


def _check_shrinking(model: LazyModel, unit: Unit, jobs: Sequence[tuple[Subject, int]]) -> None:
    counts: dict[Layer, int] = {}
    for subject, kept in jobs:
        if subject.block and subject.prune.shrinks and subject.prune.unit is unit:
            layer = subject.block.layer
            if layer in counts:
                raise BadValueError(
                    f"{printable(model.path)}: two prunings remove {unit} of {layer[0]}.{layer[1]},"
                    " whose tensors must lose the same ones. Name them in one."
                )
            counts[layer] = kept
    if not counts:
        return
    blocks = feed_forward_blocks(model) if unit is Unit.NEURONS else attention_blocks(model)
    refuse_uneven(model, blocks, counts)
    if unit is Unit.NEURONS:
        for units, kept in sorted({(b.units, counts.get(b.layer, b.units)) for b in blocks}):
            warn_of_odd_rows(units, kept)


def _report(chosen: Sequence[_Chosen], chooser: Chooser) -> None:
    counts = Counter[tuple[Unit, bool, str, bool]]()
    totals = counts.copy()
    for subject, kept, choice in chosen:
        prune, origin = subject.prune, chooser.origin_for(subject)
        how = "their L1 norm" if prune.score is Score.L1 else _SCORED_BY[origin]
        key = prune.unit, prune.shrinks, how, choice.drops_only_zeros
        counts[key] += subject.units - kept
        totals[key] += subject.units
    for key, count in counts.items():
        unit, shrinks, how, were_zero = key
        name = "key-value groups of heads" if unit is Unit.HEADS and shrinks else unit
        reason = "which were zero already" if were_zero else f"chosen by {how}"
        action = "removes" if shrinks else "zeroes"
        note(f"Pruning {action} {count:,} of {totals[key]:,} {name}, {reason}.")
    if guessed := {each.subject.prune.unit for each in chosen if _is_guess(each, chooser)}:
        warn_unless_strict(
            f"Some {' and '.join(sorted(guessed))} were pruned without measured importance, which "
            f"costs more. Pass {option('imatrix')} with one that covers them."
        )


def _edits(model: LazyModel, chosen: Sequence[_Chosen]) -> list[Edit]:
    """Zeroing comes first, since it goes by the original shapes."""
    numbers = {tensor: index for index, tensor in enumerate(model.tensors)}
    biases, thresholds, slices = biases_of(model), [], []
    shrunk: dict[Unit, list[tuple[Layer, tuple[int, ...]]]] = {}
    for subject, _, choice in chosen:
        tensor, block = subject.scored[0], subject.block
        first, stop = subject.rows or (0, 0)
        if choice.mask is None:
            width = row_width(tensor.shape)
            span, ties_end = (first * width, stop * width), first * width + choice.ties_end
            thresholds.append(
                Threshold(numbers[tensor], *span, choice.gains, choice.rank, ties_end)
            )
            continue
        if block and subject.prune.shrinks:
            kept = tuple(np.flatnonzero(choice.mask).tolist())
            shrunk.setdefault(block.unit, []).append((block.layer, kept))
            continue
        dropped = np.flatnonzero(~choice.mask)
        if block:
            cuts = [(t, 0, block.places(dropped, t.shape[0])) for t in block.producers]
        elif subject.prune.unit is Unit.HEADS:
            columns = np.repeat(~choice.mask, tensor.columns // subject.units)
            cuts = [(tensor, 1, np.flatnonzero(columns))]
        else:
            cuts = [(tensor, 0, first + dropped)]
            cuts += [(t, min(len(t.shape) - 1, 1), dropped) for t in subject.related]
        cuts += [(biases[t], 0, places) for t, axis, places in cuts if axis == 0 and t in biases]
        slices += [Slices(numbers[t], axis, tuple(places.tolist())) for t, axis, places in cuts]
    edits: list[Edit] = [ZeroWeights(tuple(thresholds))] if thresholds else []
    if slices:
        edits.append(ZeroSlices(tuple(slices)))
    return edits + [Shrink(unit, tuple(kept)) for unit, kept in shrunk.items()]

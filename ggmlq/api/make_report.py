"""The report of a plan, and of its run."""

from ..model.model import Container, LazyModel
from ..planning.plan import Decision, Plan
from ..planning.presets.table import find_preset
from ..remarks import Remarks
from ..run.tasks import Outcome
from .by_name import ByName
from .report import Report, TensorReport


def make_report(
    plan: Plan,
    source: LazyModel,
    target: str,
    outcomes: list[Outcome] | None,
    remarks: Remarks,
    seconds: float,
) -> Report:
    """Without `outcomes` it is a dry run's."""
    overall, tensors = Outcome(), []
    for decision in plan.decisions:
        outcome = None if outcomes is None else outcomes[decision.index]
        tensors.append(_tensor_report(decision, outcome))
        if outcome is None:
            continue
        # The error is that of the converted tensors alone, which copied norms would dwarf.
        overall.add(outcome if decision.converts else Outcome(histogram=outcome.histogram))
    is_legacy = source.container is Container.LEGACY
    weights = sum(decision.tensor.size for decision in plan.decisions)
    return Report(
        source=plan.inputs.source.path,
        destinations=tuple(layout.path for layout in plan.layouts),
        format=source.format if is_legacy else "gguf",
        target=plan.base if is_legacy or find_preset(target) else target,
        effort=plan.effort,
        dry_run=outcomes is None,
        source_nbytes=source.files.nbytes,
        nbytes=sum(layout.size for layout in plan.layouts),
        bits_per_weight=8 * sum(tensor.nbytes for tensor in tensors) / max(weights, 1),
        relative_rmse=None if outcomes is None else overall.difference.relative_rmse,
        histogram=tuple(overall.histogram) if overall.histogram else None,
        seconds=seconds,
        warnings=tuple(remarks.warnings),
        notices=tuple(remarks.notices),
        tensors=ByName(tensors),
    )


def _tensor_report(decision: Decision, outcome: Outcome | None) -> TensorReport:
    return TensorReport(
        name=decision.tensor.name,
        section=decision.tensor.section,
        shape=decision.tensor.shape,
        source_qtype=decision.tensor.qtype,
        qtype=decision.qtype,
        source_nbytes=decision.tensor.nbytes,
        nbytes=decision.nbytes,
        reason=decision.reason,
        fallback_from=decision.fallback_from,
        importance=decision.importance.value if decision.importance else None,
        relative_rmse=outcome.difference.relative_rmse if outcome else None,
        max_error=outcome.difference.max_error if outcome else None,
        histogram=tuple(outcome.histogram) if outcome and outcome.histogram else None,
    )

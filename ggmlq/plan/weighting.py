"""Which importance and feedback each tensor gets, and which types need an imatrix."""

import numpy as np

from ..errors import BadValueError, option, printable
from ..inputs import format_layers
from ..model.tensor import Role, TensorInfo, listed
from ..qtype import ALWAYS_SEARCHED, CODEBOOKS, SEARCHED, QType
from ..remarks import note, warn
from .importance import ImportanceKind, prediction_heads
from .options import Options
from .plan import Decision, Inputs

# llama-imatrix measures neither, so no type needs it for them.
_UNMEASURED_ROLES = (Role.OUTPUT, Role.EMBEDDING)


def needs_imatrix(qtype: QType | None, preset: str = "") -> bool:
    return qtype in CODEBOOKS - {QType.IQ3_S} or (qtype, preset) == (QType.Q2_K, "Q2_K_S")


class Weighting:
    """Decides how tensors are rounded, from the importances at hand and the options."""

    def __init__(self, inputs: Inputs, options: Options, types: frozenset[QType]) -> None:
        self.importances, self.options, self.loadable_types = inputs.importances, options, types
        self._path, self.prediction_heads = inputs.model.path, prediction_heads(inputs.model)

    def origin_for(self, tensor: TensorInfo, qtype: QType) -> ImportanceKind | None:
        measured = self.importances.is_measured(tensor)  # which refuses a misfit for any type
        if qtype not in SEARCHED:
            return None
        if measured:
            return ImportanceKind.IMATRIX
        searched = qtype in ALWAYS_SEARCHED or self.options.effort == "best"
        estimated = self.options.estimate_importance and self.importances.estimator.covers(tensor)
        return ImportanceKind.ESTIMATED if searched and estimated else None

    def feeds_back(self, tensor: TensorInfo) -> bool:
        """Return whether it is rounded with error feedback, if it gets a searched type."""
        return self.options.feedback and self.importances.has_correlations(tensor)

    def is_lacking(self, tensor: TensorInfo, qtype: QType, preset: str = "") -> bool:
        """Return whether llama-quantize would refuse this type for want of an imatrix entry."""
        exempt = tensor.tags.role in _UNMEASURED_ROLES or tensor.size == 0
        if exempt or not needs_imatrix(qtype, preset):
            return False
        return not (self.importances.is_measured(tensor) or self.options.allow_estimated_importance)

    def assign(self, decisions: list[Decision], preset: str) -> None:
        converted = [decision for decision in decisions if decision.converts]
        for decision in converted:
            decision.importance = self.origin_for(decision.tensor, decision.qtype)
            decision.feedback = decision.qtype in SEARCHED and self.feeds_back(decision.tensor)
        if fed_back := sum(decision.feedback for decision in converted):
            note(f"{fed_back} tensors are rounded with error feedback.")
        if lacking := [d for d in converted if self.is_lacking(d.tensor, d.qtype, preset)]:
            types = ", ".join(sorted({decision.qtype.name for decision in lacking}))
            problem = (
                f"{printable(self._path)}: {types} would be very poor without an imatrix. "
                f"Pass {option('imatrix')} with one that covers them, or "
                f"{option('allow_estimated_importance', True)}. "
                f"These {len(lacking)} tensors have no entry: "
                f"{listed([decision.tensor for decision in lacking], len(lacking))}."
            )
            if not self.options.dry_run:
                raise BadValueError(problem)
            warn(problem)
        self._report_gaps([d for d in converted if d.qtype in SEARCHED])

    def _report_gaps(self, searched: list[Decision]) -> None:
        uncovered, unweighted = [], []
        for decision in searched:
            tensor = decision.tensor
            if tensor.tags.role in _UNMEASURED_ROLES:
                continue
            if decision.importance is None and needs_imatrix(decision.qtype):
                unweighted.append(tensor)
            if decision.importance is ImportanceKind.IMATRIX:
                self._report_unused_experts(tensor)
            elif tensor.tags.block not in self.prediction_heads:
                uncovered.append(tensor)
        if self.importances.imatrix is not None and uncovered:
            warn(f"The imatrix has no entry for {listed(uncovered)}.")
        if unweighted and self.options.allow_estimated_importance:
            warn(f"No importance was estimated for {listed(unweighted)}; expect poor quality.")

    def _report_unused_experts(self, tensor: TensorInfo) -> None:
        if tensor.experts == 1:
            return
        values = self.importances.measured(tensor)
        # The legacy form stores ones for an expert that calibration never reached.
        unused = np.flatnonzero((values == 0).all(axis=1) | (values == 1).all(axis=1))
        if unused.size:
            warn(
                f"The imatrix never used expert {format_layers(map(int, unused))} of "
                f"{tensor.label}, which is quantized unweighted."
            )

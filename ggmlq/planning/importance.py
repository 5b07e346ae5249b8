"""Which importance each tensor gets: its imatrix entry, an estimate, or none."""

import math
from dataclasses import replace

import numpy as np

from ..containers.imatrix import Imatrix, read_imatrix
from ..containers.input_file import InputFile
from ..encoding.array_checks import Floats, importance_problem, normalised_importance
from ..errors import BadValueError, printable, quoted, suggestion
from ..model.model import LazyModel, LazyTensor
from ..parsing.layer_lists import format_layers
from ..qtype import ALWAYS_SEARCHED, CODEBOOKS, SEARCHED, QType
from .estimate import Estimator
from .options import Options
from .plan import Decision, Importance, listed
from .roles import EMBEDDINGS, OUTPUT


def needs_imatrix(qtype: QType | None, preset: str = "") -> bool:
    return qtype in CODEBOOKS - {QType.IQ3_S} or (qtype, preset) == (QType.Q2_K, "Q2_K_S")


def _experts(tensor: LazyTensor) -> int:
    return math.prod(tensor.shape[-3:-2])


class Importances:
    """The imatrix's file joins the model's, and is closed with them."""

    def __init__(self, model: LazyModel, options: Options, warnings: list[str]) -> None:
        self._model, self._options, self._warnings = model, options, warnings
        self._sizes: dict[str, int] = {}
        self.imatrix: Imatrix | None = None
        self.estimator = Estimator(model, options.threads)
        if options.imatrix is not None:
            model.files.append(file := InputFile(options.imatrix))
            self._use(read_imatrix(file))
        elif options.include_weights or options.exclude_weights:
            warnings.append("--include-weights and --exclude-weights do nothing without --imatrix.")

    def _use(self, imatrix: Imatrix) -> None:
        wanted, unwanted = self._options.include_weights, self._options.exclude_weights
        if wanted and unwanted:
            raise BadValueError("Give --include-weights or --exclude-weights, not both.")
        for text in (*wanted, *unwanted):
            if not any(text in name for name in imatrix.entries):
                near = suggestion(text, imatrix.entries)
                self._warnings.append(f"No imatrix entry's name contains {quoted(text)}.{near}")
        entries = {
            name: load
            for name, load in imatrix.entries.items()
            if any(text in name for text in wanted or [""]) and not any(t in name for t in unwanted)
        }
        for name, load in entries.items():
            values = load()
            self._sizes[name] = values.size
            if problem := importance_problem(values):
                raise BadValueError(
                    f"{printable(imatrix.path)}: the entry {quoted(name)} {problem}."
                )
        self.imatrix = replace(imatrix, entries=entries) if entries else None

    def measured(self, tensor: LazyTensor) -> Floats | None:
        """The imatrix entry, with one row per expert."""
        name = self._entry_name(tensor)
        if self.imatrix is None or name is None:
            return None
        return self.imatrix.entries[name]().reshape(_experts(tensor), tensor.columns)

    def _entry_name(self, tensor: LazyTensor) -> str | None:
        name = tensor.former_name or tensor.name
        if self.imatrix is None or name not in self._sizes or tensor.size == 0:
            return None
        if self._sizes[name] == _experts(tensor) * tensor.columns:
            return name
        if name in EMBEDDINGS:
            return None
        raise BadValueError(
            f"{printable(self.imatrix.path)}: the entry for {tensor.label} has shape "
            f"({self._sizes[name]},), and weights of shape {tensor.shape} need "
            f"({_experts(tensor) * tensor.columns},). Was it made for another model?"
        )

    def for_tensor(self, tensor: LazyTensor, qtype: QType) -> Importance | None:
        name, imatrix = self._entry_name(tensor), self.imatrix
        if qtype not in SEARCHED:
            return None
        if imatrix is not None and name is not None:
            load = imatrix.entries[name]
            return Importance(
                "imatrix", lambda: normalised_importance(load().reshape(-1, tensor.columns))
            )
        searched = qtype in ALWAYS_SEARCHED or self._options.effort == "best"
        if searched and self._options.estimate_importance and self.estimator.covers(tensor):
            return Importance(
                "estimated", lambda: normalised_importance(self.estimator.inputs(tensor)[None])
            )
        return None

    def is_lacking(self, tensor: LazyTensor, qtype: QType, preset: str = "") -> bool:
        """Whether llama-quantize would refuse this type for want of an imatrix entry."""
        if (
            not needs_imatrix(qtype, preset)
            or tensor.name in (OUTPUT, *EMBEDDINGS)
            or tensor.size == 0
        ):
            return False
        return self._entry_name(tensor) is None and not self._options.allow_estimated_importance

    def assign(self, decisions: list[Decision], preset: str) -> None:
        converted = [decision for decision in decisions if decision.converts]
        for decision in converted:
            decision.importance = self.for_tensor(decision.tensor, decision.qtype)
        if lacking := [d for d in converted if self.is_lacking(d.tensor, d.qtype, preset)]:
            types = ", ".join(sorted({decision.qtype.name for decision in lacking}))
            problem = (
                f"{printable(self._model.path)}: {types} would be very poor without an imatrix. "
                "Pass --imatrix with one that covers them, or --allow-estimated-importance. "
                f"These {len(lacking)} tensors have no entry: "
                f"{listed([decision.tensor for decision in lacking], len(lacking))}."
            )
            if not self._options.dry_run:
                raise BadValueError(problem)
            self._warnings.append(problem)
        self._report_gaps([d for d in converted if d.qtype in SEARCHED])

    def _report_gaps(self, searched: list[Decision]) -> None:
        uncovered, unweighted = [], []
        for decision in searched:
            tensor = decision.tensor
            if tensor.name in (OUTPUT, *EMBEDDINGS):
                continue
            if decision.importance is None and needs_imatrix(decision.qtype):
                unweighted.append(tensor)
            if self._entry_name(tensor) is None:
                uncovered.append(tensor)
            elif _experts(tensor) > 1 and (values := self.measured(tensor)) is not None:
                # The legacy form stores ones for an expert that calibration never reached.
                unused = np.flatnonzero((values == 0).all(axis=1) | (values == 1).all(axis=1))
                if unused.size:
                    self._warnings.append(
                        f"The imatrix never used expert {format_layers(map(int, unused))} of "
                        f"{tensor.label}, which is quantized unweighted."
                    )
        if self.imatrix is not None and uncovered:
            self._warnings.append(f"The imatrix has no entry for {listed(uncovered)}.")
        if unweighted and self._options.allow_estimated_importance:
            self._warnings.append(
                f"No importance was estimated for {listed(unweighted)}; expect poor quality."
            )

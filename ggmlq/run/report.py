"""The report of what a plan did or would do, and reports as JSON."""

import math
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Protocol, SupportsIndex, TypeVar, overload

from ..errors import NoSuchTensorError, quoted, suggestion
from ..model.model import LazyModel
from ..plan.plan import Decision, Plan
from ..qtype import QType
from .tasks import Outcome


class _Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def section(self) -> str | None: ...


Item = TypeVar("Item", bound=_Named)


def full_name(name: str, section: str | None) -> str:
    return f"{section}:{name}" if section else name


class ByName(tuple[Item, ...]):
    """A tuple of tensors that takes a name as its index too; in a Bark bundle, `section:name`."""

    @overload
    def __getitem__(self, key: SupportsIndex | str, /) -> Item: ...

    @overload
    def __getitem__(self, key: slice, /) -> tuple[Item, ...]: ...

    def __getitem__(self, key: SupportsIndex | str | slice, /) -> Item | tuple[Item, ...]:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self._named:
            near = suggestion(key, self._named, always=True)
            raise NoSuchTensorError(f"There is no tensor {quoted(key)}.{near}")
        return self._named[key]

    def __contains__(self, item: object) -> bool:
        return item in self._named if isinstance(item, str) else super().__contains__(item)

    @cached_property
    def _named(self) -> dict[str, Item]:
        return {full_name(item.name, item.section): item for item in self}


JSON_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class TensorReport:
    """What became of one tensor. A dry run has no errors, and floats have no histogram."""

    name: str
    section: str | None
    shape: tuple[int, ...]
    source_qtype: QType
    qtype: QType
    source_nbytes: int
    nbytes: int
    reason: str
    fallback_from: QType | None
    importance: str | None
    relative_rmse: float | None
    max_error: float | None
    histogram: tuple[int, ...] | None

    def __repr__(self) -> str:
        error = "" if self.relative_rmse is None else f", error {self.relative_rmse:.4f}"
        types = f"{self.source_qtype.name} to {self.qtype.name}"
        return f"<TensorReport {self.name!r} {self.shape}: {types}{error}>"


@dataclass(frozen=True, kw_only=True)
class Report:
    """What was written. Sizes are of whole files, but `bits_per_weight` counts no header."""

    source: str
    destinations: tuple[str, ...]
    format: str
    target: str
    effort: str
    dry_run: bool
    source_nbytes: int
    nbytes: int
    bits_per_weight: float
    relative_rmse: float | None
    histogram: tuple[int, ...] | None
    seconds: float
    warnings: tuple[str, ...]
    notices: tuple[str, ...]
    tensors: ByName[TensorReport]
    memory: int | None = None  # that llama.cpp takes at the `context` given, with the projector
    projector: "Report | None" = None  # of a multimodal model's mmproj file

    def __repr__(self) -> str:
        return (
            f"<Report {self.destinations[0]!r}{' (dry run)' if self.dry_run else ''}: "
            f"{self.target}, {self.nbytes:,} bytes, {self.bits_per_weight:.2f} bits per weight, "
            f"{len(self.tensors)} tensors, {len(self.warnings)} warnings>"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the plain data that `--json` prints."""
        return {"version": JSON_VERSION, **plain_data(self)}


def plain_data(value: Any) -> Any:
    """Return what JSON can hold: types by name, and null for a number that is not finite."""
    if isinstance(value, QType):
        return value.name
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, (list, tuple)):
        return [plain_data(item) for item in value]
    if isinstance(value, dict):
        return {key: plain_data(item) for key, item in value.items()}
    if hasattr(value, "__dataclass_fields__"):
        return {field.name: plain_data(getattr(value, field.name)) for field in fields(value)}
    return value


def make_report(source: LazyModel, plan: Plan, outcomes: list[Outcome] | None) -> Report:
    """Report on one plan, with the remarks that planning made. A dry run has no `outcomes`."""
    overall, tensors = Outcome(), []
    for decision in plan.decisions:
        outcome = None if outcomes is None else outcomes[decision.index]
        tensors.append(_tensor_report(decision, outcome))
        if outcome is None:
            continue
        # The error is that of the converted tensors alone, which copied norms would dwarf.
        overall.add(outcome if decision.converts else Outcome(histogram=outcome.histogram))
    weights = sum(decision.tensor.size for decision in plan.decisions)
    return Report(
        source=plan.inputs.source.path,
        destinations=tuple(layout.path for layout in plan.layouts),
        format=plan.format,
        target=plan.target,
        effort=plan.effort,
        dry_run=outcomes is None,
        source_nbytes=source.files.nbytes,
        nbytes=sum(layout.size for layout in plan.layouts),
        bits_per_weight=8 * sum(tensor.nbytes for tensor in tensors) / max(weights, 1),
        relative_rmse=None if outcomes is None else overall.difference.relative_rmse,
        histogram=tuple(overall.histogram) if overall.histogram else None,
        seconds=0,
        warnings=tuple(plan.remarks.warnings),
        notices=tuple(plan.remarks.notices),
        tensors=ByName(tensors),
        memory=plan.memory,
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

"""A plan and its inputs.

A plan is plain data: each tensor's type, the reason for it, and where everything goes. It pickles,
and says how to open its inputs again, so any process can carry it out.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

from ..errors import BadValueError, printable
from ..files.imatrix import Imatrix
from ..files.output_file import FileLayout, OutputTensor
from ..kernels.array_checks import Effort
from ..model.model import LazyModel
from ..qtype import QType
from ..remarks import Remarks
from .importance import ImatrixSpec, ImportanceKind, Importances


class Source(Protocol):
    """Plain data that opens a model, in any process. The core knows no more of where it is from."""

    @property
    def path(self) -> str: ...

    @property
    def stream(self) -> bool:
        """Whether its weights are fetched as they are read."""

    @property
    def conversion(self) -> Any:
        """The options with which a checkpoint is converted."""

    def open(self, *, headers_only: bool = False) -> LazyModel: ...

    def pinned(self, opened: LazyModel) -> Self:
        """Return a source that opens these very files again, though a branch has moved."""


class Edit(Protocol):
    """Plain data that turns one model into another."""

    def apply(self, model: LazyModel) -> LazyModel: ...


class InputSpec(NamedTuple):
    """How to open all that a plan reads: the source, the edits to it, and the imatrix."""

    source: Source
    edits: tuple[Edit, ...] = ()
    imatrix: ImatrixSpec | None = None

    @contextmanager
    def open(self, source: LazyModel | None = None) -> Iterator["Inputs"]:
        """Open them. A `source` that is open already stays its owner's to close."""
        with ExitStack() as stack:
            if source is None:
                source = stack.enter_context(closing(self.source.open()))
            imatrix = stack.enter_context(self.imatrix.open(source)) if self.imatrix else None
            yield Inputs.of(self, source, imatrix)


class Inputs(NamedTuple):
    """All that a plan reads, opened."""

    spec: InputSpec
    source: LazyModel
    model: LazyModel  # after the edits
    importances: Importances

    @classmethod
    def of(cls, spec: InputSpec, source: LazyModel, imatrix: Imatrix | None) -> "Inputs":
        model = source
        for edit in spec.edits:
            model = edit.apply(model)
        return cls(spec, source, model, Importances(model, imatrix))

    def edited(self, edits: Sequence[Edit]) -> "Inputs":
        """Return the inputs after these further edits."""
        model = self.model
        for edit in edits:
            model = edit.apply(model)
        spec = self.spec._replace(edits=(*self.spec.edits, *edits))
        return Inputs(spec, self.source, model, Importances(model, self.importances.imatrix))

    def check_unchanged(self) -> None:
        self.source.files.check_unchanged()
        if self.importances.imatrix:
            self.importances.imatrix.file.check_unchanged()


@dataclass
class Decision(OutputTensor):
    """One tensor's type in the output, the reason for it, and how it is rounded."""

    reason: str
    selected: bool = True  # False for tensors that no preset or rule may convert
    fallback_from: QType | None = None
    importance: ImportanceKind | None = None
    feedback: bool = False  # with the imatrix's correlations

    @property
    def converts(self) -> bool:
        return self.qtype is not self.tensor.qtype


@dataclass(frozen=True)
class Plan:
    inputs: InputSpec
    effort: Effort
    format: str  # "gguf", "safetensors" or a legacy dialect
    target: str  # the preset's usual name, or the size
    base: str  # the preset or type that the file's header names
    decisions: list[Decision]  # in the output's order
    layouts: list[FileLayout]
    remarks: Remarks  # that planning made
    memory: int | None  # that llama.cpp takes, if the options give a context

    def check_inputs(self, inputs: Inputs) -> None:
        """Refuse inputs that were opened again, and are another model now."""
        planned = {d.index: (d.tensor.name, d.tensor.shape, d.tensor.qtype) for d in self.decisions}
        found = {n: (t.name, t.shape, t.qtype) for n, t in enumerate(inputs.model.tensors)}
        if planned != found:
            raise BadValueError(
                f"{printable(inputs.model.path)} no longer has the tensors that were planned for; "
                "run again."
            )

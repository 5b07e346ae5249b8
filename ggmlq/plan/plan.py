"""All that a plan reads: the source, the edits to it, and the imatrix.

A plan is plain data: each tensor's type, the reason for it, and where everything goes.

It pickles, and says how to open its inputs again. So any process can carry it out.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..errors import BadValueError, printable
from ..files.output_file import FileLayout, OutputTensor
from ..kernels.array_checks import Effort
from ..model.model import LazyModel
from ..qtype import QType
from ..source import SourceSpec
from .importance import ImatrixSpec, ImportanceKind, Importances


class Edit(Protocol):
    """Plain data that turns one model into another."""

    def apply(self, model: LazyModel) -> LazyModel: ...


class Inputs(NamedTuple):
    spec: "InputSpec"
    source: LazyModel
    model: LazyModel  # after the edits
    importances: Importances

    @property
    def paths(self) -> list[str]:
        imatrix = self.spec.imatrix
        return self.source.files.paths + ([imatrix.path] if imatrix else [])

    def check_unchanged(self) -> None:
        self.source.files.check_unchanged()
        if self.importances.imatrix:
            self.importances.imatrix.file.check_unchanged()


class InputSpec(NamedTuple):
    source: SourceSpec
    edits: tuple[Edit, ...] = ()
    imatrix: ImatrixSpec | None = None

    @contextmanager
    def open(self, source: LazyModel | None = None) -> Iterator[Inputs]:
        """A `source` that is open already stays its owner's to close."""
        with ExitStack() as stack:
            if source is None:
                source = stack.enter_context(closing(self.source.open()))
            model = source
            for edit in self.edits:
                model = edit.apply(model)
            imatrix = stack.enter_context(self.imatrix.open(source)) if self.imatrix else None
            yield Inputs(self, source, model, Importances(model, imatrix))


@dataclass
class Decision(OutputTensor):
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
    base: str  # the preset or type that the file's header names
    decisions: list[Decision]  # in the output's order
    layouts: list[FileLayout]

    def check_inputs(self, inputs: Inputs) -> None:
        """For inputs that were opened again."""
        planned = {d.index: (d.tensor.name, d.tensor.shape, d.tensor.qtype) for d in self.decisions}
        found = {n: (t.name, t.shape, t.qtype) for n, t in enumerate(inputs.model.tensors)}
        if planned != found:
            raise BadValueError(
                f"{printable(inputs.model.path)} no longer has the tensors that were planned for; "
                "run again."
            )

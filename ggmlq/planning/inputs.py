"""All that a plan reads: the source, the edits to it, and the imatrix."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple, Protocol

from ..model.model import LazyModel
from ..sources.spec import SourceSpec
from .importance import ImatrixSpec, Importances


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

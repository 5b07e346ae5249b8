"""A tensor's importance, from an imatrix or estimated; and what else a calibration knows of it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from ..errors import BadValueError, option, printable, quoted, suggestion
from ..files.imatrix import Imatrix, read_imatrix
from ..files.input_file import InputFile
from ..kernels.array_checks import (
    Floats,
    as_correlations,
    importance_problem,
    normalised_importance,
)
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, Role, TensorInfo, listed, position_of
from .entry_names import under_models_names
from .estimate import Estimator


class ImportanceKind(StrEnum):
    IMATRIX = "imatrix"
    ESTIMATED = "estimated"


class ImatrixSpec(NamedTuple):
    """A file, and the texts that its entries' names must, or must not, contain."""

    path: str
    wanted: tuple[str, ...] = ()
    unwanted: tuple[str, ...] = ()

    @contextmanager
    def open(self, source: LazyModel) -> Iterator[Imatrix | None]:
        """Open and check the file. It counts as none if the filters leave no entry."""
        with closing(InputFile(self.path)) as file:
            imatrix = under_models_names(read_imatrix(file), source.tensors)
            _refuse_other_models(imatrix, source)
            for text in (*self.wanted, *self.unwanted):
                if not any(text in name for name in imatrix.entries):
                    near = suggestion(text, imatrix.entries, always=True)
                    raise BadValueError(
                        f"{printable(self.path)}: no entry's name contains {quoted(text)}.{near}"
                    )
            entries = {name: entry for name, entry in imatrix.entries.items() if self._takes(name)}
            yield replace(imatrix, entries=entries) if entries else None

    def _takes(self, name: str) -> bool:
        if self.wanted:
            return any(text in name for text in self.wanted)
        return not any(text in name for text in self.unwanted)


def prediction_heads(model: LazyModel) -> set[int]:
    """Return the last layers, which only draft further tokens and are never calibrated."""
    count, extra = model.layer_count, model.count_setting("nextn_predict_layers")
    named = {t.tags.block for t in model.tensors if t.tags.part.startswith("nextn.")}
    return {block for block in model.blocks if block >= count - extra or block in named}


def _refuse_other_models(imatrix: Imatrix, source: LazyModel) -> None:
    """Refuse an imatrix of another depth, whose entries would go to the wrong layers."""
    path, heads = printable(imatrix.path), prediction_heads(source)
    remedy = (
        "Calibrate this model. To drop layers, give the whole model and its imatrix, with "
        f"{option('prune_layers')}."
    )
    if not any(tensor.name in imatrix.entries for tensor in source.tensors):
        raise BadValueError(
            f"{path} has no entry for any tensor of {printable(source.path)}. Calibrate this model."
        )
    places = [position_of(name) for name in imatrix.entries]
    for stack in sorted({place.stack for place in places} - {""}):
        last = max(place.layer or 0 for place in places if place.stack == stack)
        tensors = [tensor for tensor in source.tensors if tensor.tags.stack == stack]
        if tensors and all((tensor.tags.layer or 0) < last for tensor in tensors):
            raise BadValueError(
                f"{path} is of a model with more layers: {printable(source.path)} has no "
                f"{printable(stack)}.{last}. {remedy}"
            )
        matrices = [t for t in tensors if not t.tags.kept and t.tags.block not in heads]
        covered = [t.name in imatrix.entries for t in matrices if t.tags.layer == last]
        later = [tensor for tensor in matrices if (tensor.tags.layer or 0) > last]
        if later and 3 * sum(covered) > 2 * len(covered):  # a few chosen entries tell no depth
            raise BadValueError(
                f"{path} is of a model with fewer layers than {printable(source.path)}: it has no "
                f"entry for {listed(later, 16)}. {remedy}"
            )


class Importances:
    """What an imatrix or an estimate says of each tensor's inputs. Any thread may ask."""

    def __init__(self, model: LazyModel, imatrix: Imatrix | None) -> None:
        self.imatrix, self.estimator = imatrix, Estimator(model)
        self._sizes = _checked_sizes(imatrix) if imatrix else {}

    def is_measured(self, tensor: TensorInfo) -> bool:
        size = self._sizes.get(_entry_name(tensor))
        if self.imatrix is None or size is None or tensor.size == 0:
            return False
        needed = tensor.experts * tensor.columns
        if self._kept_columns(tensor) is not None:
            return True
        if size != needed and tensor.tags.role is not Role.EMBEDDING:
            raise BadValueError(
                f"{printable(self.imatrix.path)}: the entry for {tensor.label} has shape "
                f"({size},), and weights of shape {tensor.shape} need ({needed},). "
                "Was it made for another model?"
            )
        return size == needed

    def measured(self, tensor: TensorInfo) -> Floats:
        """Return a measured tensor's entry, with one row per expert."""
        assert self.imatrix is not None
        values, kept = self.imatrix.entries[_entry_name(tensor)](), self._kept_columns(tensor)
        return (values if kept is None else values[kept]).reshape(-1, tensor.columns)

    def _kept_columns(self, tensor: TensorInfo) -> list[int] | None:
        """Return the columns that pruning kept, if the entry was measured before it."""
        choice = tensor.former_columns
        is_older = choice is not None and choice.of == self._sizes.get(_entry_name(tensor))
        return list(choice.kept) if choice and is_older else None

    def load(self, tensor: TensorInfo, origin: ImportanceKind) -> Floats:
        """Return a tensor's importance, normalised as the kernels take it."""
        if origin is ImportanceKind.IMATRIX:
            return normalised_importance(self.measured(tensor))
        return normalised_importance(self.estimator.inputs(tensor).reshape(-1, tensor.columns))

    def has_correlations(self, tensor: TensorInfo) -> bool:
        if self.imatrix is None or not self.is_measured(tensor):
            return False
        factor = self.imatrix.correlations.get(_entry_name(tensor))
        columns = self._sizes[_entry_name(tensor)] // tensor.experts
        return factor is not None and factor.shape[0] == columns

    def correlations(self, tensor: TensorInfo) -> Floats:
        """Return the low-rank factor of a tensor that has correlations."""
        assert self.imatrix is not None
        factor = _read_factor(self.imatrix.correlations[_entry_name(tensor)])
        kept = self._kept_columns(tensor)
        return factor if kept is None else factor[kept]

    def check_correlations(self) -> None:
        """Read them all, so that a damaged file is refused before any work."""
        if self.imatrix is None:
            return
        for factor, name in {f: name for name, f in self.imatrix.correlations.items()}.items():
            try:
                as_correlations(_read_factor(factor), factor.shape[:1])
            except BadValueError:
                raise BadValueError(
                    f"{printable(self.imatrix.path)} is corrupt: the correlations of "
                    f"{quoted(name)} have a row that is not finite, or is longer than 1. "
                    f"Calibrate again, or pass {option('feedback', False)}."
                ) from None

    def sensitivity(self, tensor: TensorInfo) -> float | None:
        return self.imatrix.sensitivities.get(_entry_name(tensor)) if self.imatrix else None


def _read_factor(factor: LazyTensor) -> Floats:
    return factor.read_floats().reshape(factor.shape)


def _entry_name(tensor: TensorInfo) -> str:
    return tensor.former_name or tensor.name


def _checked_sizes(imatrix: Imatrix) -> dict[str, int]:
    sizes = {}
    for name, load in imatrix.entries.items():
        values = load()
        sizes[name] = values.size
        if problem := importance_problem(values):
            raise BadValueError(f"{printable(imatrix.path)}: the entry {quoted(name)} {problem}.")
    return sizes

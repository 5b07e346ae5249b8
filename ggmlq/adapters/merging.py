"""Merging an adapter into tensors that have the checkpoint's names, a few rows at a time.

The arithmetic is the kernels', since BLAS rounds differently from one CPU to the next.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from ..errors import quoted, suggestion
from ..kernels.array_checks import Floats
from ..kernels.cpu import backend
from ..kernels.file_rows import RowNumbers
from ..kernels.threads import shared_recent
from ..model.tensor import LazyTensor, Tensors
from ..model.views import float_rows, from_rows, row_width, transposed, with_shortcut
from ..qtype import INTEGERS, QType
from .reading import EMBEDDING_FACTORS, LINEAR_FACTORS, Adapter

_ROWS_PER_SUM = 128  # fixed, so that the order of additions never changes
_FACTORS_KEPT = 4
_TOKEN_INDICES = "trainable_token_indices"


@dataclass(frozen=True)
class BaseLayout:
    """What a mapping knows about the base model. The defaults are for bare weights."""

    optional_prefix: str = ""
    ties: Mapping[str, str] = field(default_factory=dict)
    stored_transposed: Callable[[str], bool] | None = None
    resizable: bool = False  # whether a saved embedding may have another number of rows
    experts_alternate: bool = False  # as in Family
    experts_transposed: bool = False  # likewise


NEVER_TRANSPOSED = BaseLayout(stored_transposed=lambda name: False)


def merge(tensors: Tensors, adapter: Adapter, layout: BaseLayout) -> Tensors:
    """Return the tensors that the adapter changes, with its changes added."""
    changed: Tensors = {}
    shared = []
    for module, parts in adapter.modules.items():
        merger = _ModuleMerger(adapter, module, tensors, layout)
        changed |= merger.merged()
        if "trainable_tokens_delta" in parts or adapter.config.flag("ensure_weight_tying"):
            shared.append(merger.name_of("weight"))
    for output, embedding in layout.ties.items():  # PEFT saves these changes for one side only
        for name, twin in ((embedding, output), (output, embedding)):
            if name in shared and name in changed and twin not in shared:
                changed[twin] = replace(changed[name], name=twin)
    return changed


class _ModuleMerger:
    """Merges one module. Each step takes its tensors out of `_parts`, so none stays unused."""

    def __init__(self, adapter: Adapter, module: str, base: Tensors, layout: BaseLayout) -> None:
        self._adapter, self._module, self._parts = adapter, module, adapter.parts(module)
        self._base, self._layout = base, layout
        self._changed: Tensors = {}

    def name_of(self, role: str) -> str:
        name, prefix = f"{self._module}.{role}", self._layout.optional_prefix
        return name if name in self._base else prefix + name

    def merged(self) -> Tensors:
        for role in [role for role in self._parts if self.name_of(role) in self._base]:
            self._replace(role)
        if "trainable_tokens_delta" in self._parts:
            self._replace_rows()
        if set(LINEAR_FACTORS) <= self._parts.keys():
            self._adapt_linear()
        elif set(EMBEDDING_FACTORS) <= self._parts.keys():
            self._adapt_embedding()
        if self._parts:
            raise self._adapter.error(
                next(iter(self._parts.values())),
                "would be left unused: its other factor is missing, adapter_config.json does not "
                "call for it, or the adapter was made for another model.",
            )
        return self._changed

    def _current(self, role: str, needed_by: LazyTensor) -> LazyTensor:
        name = self.name_of(role)
        if name not in self._base:
            wanted = f"{self._module}.{role}"
            raise self._adapter.error(
                needed_by,
                f"would be left unused: the model has no {quoted(wanted)}. Was the adapter made "
                f"for another model?{suggestion(wanted, self._base)}",
            )
        tensor = self._changed.get(name, self._base[name])
        if tensor.qtype in INTEGERS or (role == "weight" and len(tensor.shape) < 2):
            raise self._misfit(needed_by, tensor)
        return tensor

    def _misfit(self, part: LazyTensor, base: LazyTensor) -> Exception:
        return self._adapter.error(
            part,
            f"has shape {part.shape}, which does not fit {quoted(base.name)} of shape "
            f"{base.shape}. Merge it into the checkpoint that it was trained on.",
        )

    def _replace(self, role: str) -> None:
        saved, base = self._parts.pop(role), self._base[self.name_of(role)]
        resized = self._layout.resizable and len(base.shape) == 2
        if saved.shape != base.shape and not (resized and saved.shape[1:] == base.shape[1:]):
            raise self._misfit(saved, base)
        self._changed[base.name] = replace(
            base, shape=saved.shape, qtype=saved.qtype, read=saved.read
        )

    def _replace_rows(self) -> None:
        new = self._parts.pop("trainable_tokens_delta")
        weight, holder, key = self._current("weight", new), self._adapter.config, _TOKEN_INDICES
        if isinstance(holder.get(key), dict):
            holder = holder.section(key)
            key = next(
                (name for name in holder.values if self._module.endswith(name)), self._module
            )
        indices = holder.indices(key)
        if new.shape != (len(indices), *weight.shape[1:]) or max(indices) >= weight.shape[0]:
            raise self._misfit(new, weight)

        def rows(first: int, stop: int) -> Floats:
            values = float_rows(weight, first, stop)
            for row, index in enumerate(indices):
                if first <= index < stop:
                    values[index - first] = float_rows(new, row, row + 1)[0]
            return values

        self._changed[weight.name] = from_rows(weight, weight.shape, QType.F32, rows)

    def _factors(self, a_role: str, b_role: str) -> tuple[LazyTensor, LazyTensor, float]:
        a, b = self._parts.pop(a_role), self._parts.pop(b_role)
        self._adapter.check_rank(self._module, a, b)
        return a, b, self._adapter.scale(self._module)

    def _magnitudes(self, count: int, a: LazyTensor, weight: LazyTensor) -> LazyTensor | None:
        if not self._adapter.config.flag("use_dora"):
            return None
        magnitudes = self._parts.pop("lora_magnitude_vector", None)
        if magnitudes is None:
            raise self._adapter.error(a, "has no lora_magnitude_vector, though use_dora is set.")
        if magnitudes.size != count:
            raise self._misfit(magnitudes, weight)
        return replace(magnitudes, shape=(count,))

    def _is_transposed(self, weight: LazyTensor, outputs: int) -> bool:
        """PEFT corrects fan_in_fan_out for each layer, so the flag is the last resort."""
        if len(weight.shape) != 2:
            return False
        if self._layout.stored_transposed:
            return self._layout.stored_transposed(weight.name)
        if weight.shape[0] != weight.shape[1]:
            return weight.shape[0] != outputs
        return self._adapter.config.flag("fan_in_fan_out")

    def _adapt_linear(self) -> None:
        a, b, scale = self._factors(*LINEAR_FACTORS)
        stored = self._current("weight", a)
        flip = self._is_transposed(stored, b.shape[0])
        weight = transposed(stored) if flip else stored
        if a.shape[1:] != weight.shape[1:]:
            raise self._misfit(a, stored)
        if (b.shape[0], row_width(b.shape)) != (weight.shape[0], a.shape[0]):
            raise self._misfit(b, stored)
        merged = _plus_product(weight, b, a, scale)
        if magnitudes := self._magnitudes(weight.shape[0], a, stored):
            merged = _with_row_lengths(merged, magnitudes)
        self._changed[stored.name] = transposed(merged) if flip else merged
        if extra := self._parts.pop("lora_B.bias", None):
            bias = self._current("bias", extra)
            if not extra.shape == bias.shape == weight.shape[:1]:
                raise self._misfit(extra, bias)
            self._changed[bias.name] = _plus_vector(bias, extra, scale)

    def _adapt_embedding(self) -> None:
        a, b, scale = self._factors(*EMBEDDING_FACTORS)
        weight = self._current("weight", a)
        if a.shape[1:] != weight.shape[:1]:
            raise self._misfit(a, weight)
        if b.shape[:-1] != weight.shape[1:] or len(b.shape) != 2:
            raise self._misfit(b, weight)
        merged = _plus_product(weight, transposed(a), transposed(b), scale)
        if magnitudes := self._magnitudes(weight.shape[1], a, weight):
            merged = _with_column_lengths(merged, magnitudes)
        self._changed[weight.name] = merged


def computed(like: LazyTensor, rows: Callable[[int, int], Floats]) -> LazyTensor:
    """Return a float tensor whose rows are computed as they are read."""

    def quietly(first: int, stop: int) -> Floats:
        with np.errstate(all="ignore"):  # the encoder refuses what is not finite
            return rows(first, stop)

    return from_rows(like, like.shape, QType.F32, quietly)


def _plus_product(
    weight: LazyTensor, left: LazyTensor, right: LazyTensor, scale: float
) -> LazyTensor:
    recent = shared_recent("factors", _FACTORS_KEPT)  # each piece needs all of `right`

    def rows(first: int, stop: int) -> Floats:
        values, factor = float_rows(weight, first, stop), float_rows(left, first, stop)
        factor *= np.float32(scale)
        backend().add_product(values, factor, recent.get(right, partial(float_rows, right)))
        return values

    def factors(numbers: RowNumbers) -> tuple[Floats, Floats]:
        low = int(numbers.min())
        factor = float_rows(left, low, int(numbers.max()) + 1)[numbers - low]
        with np.errstate(all="ignore"):
            factor *= np.float32(scale)
        return factor, recent.get(right, partial(float_rows, right))

    base = weight.file_rows
    if base is None or base.factors is not None:
        return computed(weight, rows)
    shortcut = replace(base, columns=weight.columns, factors=factors)
    return with_shortcut(computed(weight, rows), shortcut)


def _plus_vector(bias: LazyTensor, extra: LazyTensor, scale: float) -> LazyTensor:
    def rows(first: int, stop: int) -> Floats:
        return float_rows(bias, first, stop) + np.float32(scale) * float_rows(extra, first, stop)

    return computed(bias, rows)


def _squared_lengths(rows: Floats) -> Floats:
    energies = np.empty(len(rows), np.float32)
    backend().row_energies(rows, np.ones(rows.shape[1], np.float32), energies)
    return energies


def _with_row_lengths(weight: LazyTensor, lengths: LazyTensor) -> LazyTensor:
    def rows(first: int, stop: int) -> Floats:
        values = float_rows(weight, first, stop)
        values *= float_rows(lengths, first, stop) / np.sqrt(_squared_lengths(values))[:, None]
        return values

    return computed(weight, rows)


def _with_column_lengths(weight: LazyTensor, lengths: LazyTensor) -> LazyTensor:
    @cache
    def factors() -> Floats:
        height, energies = weight.shape[0], np.zeros(weight.shape[1])
        for first in range(0, height, _ROWS_PER_SUM):
            values = float_rows(weight, first, min(first + _ROWS_PER_SUM, height))
            energies += _squared_lengths(np.ascontiguousarray(values.T))
        return np.asarray(lengths.read_floats() / np.sqrt(energies), np.float32)

    return computed(weight, lambda first, stop: float_rows(weight, first, stop) * factors())

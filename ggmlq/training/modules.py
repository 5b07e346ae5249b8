"""Helpers for torch modules: finding those that a config names, extra state, and gradients."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..errors import BadValueError, quoted, suggestion
from ..training_configs.deepspeed_config import ModuleGroup
from ..training_configs.translator import spellings

AnyGroup = TypeVar("AnyGroup", bound=ModuleGroup)

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def _has_matrix(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() > 1


def output_axis(module: nn.Module) -> int:
    """Return the axis of the weight's outputs. GPT-2's Conv1D stores its matrix transposed."""
    return int(type(module).__name__ == "Conv1D" or getattr(module, "transposed", False))


class NamedModules:
    """A model's modules under the names that a config sees, with the student's layer numbers."""

    def __init__(self, model: nn.Module, kept_layers: Sequence[int] | None, layers: int) -> None:
        self.dropped: list[nn.Module] = []
        self.by_name = dict(model.named_modules())
        if kept_layers is None:
            return
        lists = [
            n for n, m in self.by_name.items() if isinstance(m, nn.ModuleList) and len(m) == layers
        ]
        if list(kept_layers) != sorted(set(kept_layers)) or not lists:
            raise BadValueError(
                "Training can skip the layers of a ModuleList, but not repeat or reorder them. "
                "Build that student first, and leave the layers out of the target."
            )
        for path in (n for n in lists if not n.startswith(tuple(f"{other}." for other in lists))):
            self._renumber(path, kept_layers)

    def _renumber(self, path: str, kept: Sequence[int]) -> None:
        renamed = {}
        for name, module in self.by_name.items():
            found = re.fullmatch(rf"{re.escape(path)}\.([0-9]+)(\..*)?", name)
            if found is None:
                renamed[name] = module
            elif int(found[1]) in kept:
                renamed[f"{path}.{kept.index(int(found[1]))}{found[2] or ''}"] = module
            elif found[2] is None:
                self.dropped.append(module)
        self.by_name = renamed

    def matrices(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.by_name.items() if _has_matrix(module)}

    def matching(
        self, group: ModuleGroup, pattern: str, *, norms_too: bool = False
    ) -> dict[str, nn.Module]:
        search, matrices = group.compiled(pattern).search, self.matrices()
        found = {
            name: module
            for name, module in self.by_name.items()
            if name in matrices or (norms_too and isinstance(module, nn.BatchNorm2d))
            if any(map(search, spellings(name)))
        }
        if not found:
            near = suggestion(pattern, matrices, always=True)[:-1]
            raise group.table.error(
                f"{quoted(pattern)} in {group.table.name('modules')} matches no module.{near}"
            )
        return found

    def claimed(self, groups: Iterable[AnyGroup]) -> dict[nn.Module, AnyGroup]:
        """Return the group of each module that one of the groups matches."""
        claims, by_module = dict[str, str](), dict[nn.Module, AnyGroup]()
        for group in groups:
            for pattern in group.patterns:
                found = self.matching(group, pattern)
                group.claim(pattern, found, claims)
                by_module |= dict.fromkeys(found.values(), group)
        return by_module


class ExtraState:
    """Tensors that are saved and loaded with the model, until they are removed."""

    def __init__(self) -> None:
        self._added: list[tuple[nn.Module, str, Tensor]] = []

    def add(self, module: nn.Module, name: str, value: Tensor) -> None:
        self._added.append((module, name, value))

    def attach(self) -> None:
        for module, name, value in self._added:
            if isinstance(value, nn.Parameter):
                module.register_parameter(name, value)
            else:
                module.register_buffer(name, value)
        self._added = [(module, name, Tensor()) for module, name, _ in self._added]

    def remove(self) -> None:
        for module, name, _ in self._added:
            delattr(module, name)
        self._added = []


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(source: Tensor, value: Tensor) -> Tensor:
    """Return exactly `value`, whose gradient goes to `source`."""
    result: Tensor = _StraightThrough.apply(source, value)  # type: ignore[no-untyped-call]
    return result


def checksum(tensor: Tensor) -> object:
    """Return a value that changes with the tensor's contents, from sums on its own device.

    A tensor's version would miss fused optimizers and writes through `.data`.
    """
    rows = tensor.detach().flatten(1) if tensor.dim() > 1 else tensor.detach().reshape(1, -1)
    bits = rows.view(_INTEGERS[tensor.element_size()])
    # Sums of the bits notice the smallest change, but wrap around, since widening them is ten times
    # slower. So they can miss changes of sign or exponent, which sums of the values notice.
    sums = [bits.sum(axis, dtype=bits.dtype) for axis in (0, 1)] + [rows.sum(0), rows.sum(1)]
    data = torch.cat([each.view(torch.uint8) for each in sums]).cpu().numpy().tobytes()
    return tensor.dtype, tensor.device, hash(data)

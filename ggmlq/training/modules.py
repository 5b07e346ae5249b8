"""Finding the modules that a config names, and keeping state on them.

Standing other tensors in for a model's parameters during its forward pass.

A stand-in goes into the module's __dict__, which hides the parameter and leaves it registered. So
the state dict, ties and optimizers are as they were.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from ..errors import BadValueError, quoted, suggestion
from ..training_configs.compression import Group

AnyGroup = TypeVar("AnyGroup", bound=Group)


def has_matrix(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.dim() > 1


def output_axis(module: nn.Module) -> int:
    """Of its weight. GPT-2's Conv1D is a linear layer that is stored transposed."""
    return int(type(module).__name__ == "Conv1D" or getattr(module, "transposed", False))


class Modules:
    """Named as a config sees them: with a student's layer numbers."""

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
        return {name: module for name, module in self.by_name.items() if has_matrix(module)}

    def matching(
        self, group: Group, pattern: str, *, norms_too: bool = False
    ) -> dict[str, nn.Module]:
        search, matrices = group.compiled(pattern).search, self.matrices()
        found = {
            name: module
            for name, module in self.by_name.items()
            if name in matrices or (norms_too and isinstance(module, nn.BatchNorm2d))
            if search(name) or search(re.sub(r"^(model|transformer)\.", "", name))
        }
        if not found:
            near = suggestion(pattern, matrices, always=True)[:-1]
            raise group.table.error(
                f"{quoted(pattern)} in {group.table.name('modules')} matches no module.{near}"
            )
        return found

    def claimed(self, groups: Iterable[AnyGroup]) -> Iterator[tuple[nn.Module, AnyGroup]]:
        claims: dict[str, str] = {}
        for group in groups:
            for pattern in group.modules:
                for name, module in self.matching(group, pattern).items():
                    if name in claims:
                        raise group.table.error(
                            f"{quoted(name)} is matched by both {quoted(claims[name])} and "
                            f"{quoted(pattern)}, which DeepSpeed refuses too; narrow one of them"
                        )
                    claims[name] = pattern
                    yield module, group


class State:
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


def pass_input_on(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
    """A forward hook that skips a layer."""
    return (inputs[0], *output[1:]) if isinstance(output, tuple) else inputs[0]


class Place(NamedTuple):
    path: str  # of the module
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}".lstrip(".")

    @property
    def parameter(self) -> nn.Parameter:
        return cast(nn.Parameter, self.module._parameters[self.attribute])


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def straight_through(source: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Exactly `value`, whose gradient goes to `source`."""
    result: torch.Tensor = _StraightThrough.apply(source, value)  # type: ignore[no-untyped-call]
    return result


def fingerprint(tensor: torch.Tensor) -> object:
    """A value that changes with the tensor's contents, computed on its own device.

    A tensor's version would miss fused optimizers and writes through `.data`.
    """
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    rows = tensor.detach().flatten(1) if tensor.dim() > 1 else tensor.detach().reshape(1, -1)
    bits = rows.view(integers[tensor.element_size()])
    sums = torch.cat([bits.sum(0), bits.sum(1)])
    return tensor.dtype, tensor.device, hash(sums.cpu().numpy().tobytes())


class Substitution:
    """The outermost running module brings in all stand-ins below it.

    Any module can be that one: a parent may read its child's weight, and gradient checkpointing
    runs a layer alone.
    """

    def __init__(
        self,
        model: nn.Module,
        places: Sequence[Place],
        stand_ins: Callable[[Sequence[Place]], list[torch.Tensor]],
    ) -> None:
        self._model, self._stand_ins = model, stand_ins
        self._outermost: nn.Module | None = None
        self._below: dict[nn.Module, list[Place]] = {}
        for place in places:
            steps = place.path.split(".") if place.path else []
            for depth in range(len(steps) + 1):
                ancestor = model.get_submodule(".".join(steps[:depth]))
                self._below.setdefault(ancestor, []).append(place)
        self._hooks = [module.register_forward_pre_hook(self._enter) for module in self._below]
        self._hooks += [m.register_forward_hook(self._leave, always_call=True) for m in self._below]

    def withdraw(self) -> None:
        """Also after Ctrl-C, which runs no hook."""
        if self._outermost is not None:
            for place in self._below[self._outermost]:
                vars(place.module).pop(place.attribute, None)
        self._outermost = None

    def remove(self) -> None:
        self.withdraw()
        for hook in self._hooks:
            hook.remove()

    def _enter(self, module: nn.Module, inputs: object) -> None:
        if module is self._model or module is self._outermost:
            self.withdraw()
        if self._outermost is not None:
            return
        if module not in self._below:
            raise RuntimeError(
                "This is a replica of a prepared model; use DistributedDataParallel."
            )
        # Checkpointing counts the tensors that are saved, and these may lie on either side of it.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved):
            stand_ins = self._stand_ins(self._below[module])
        self._outermost = module
        for place, stand_in in zip(self._below[module], stand_ins, strict=True):
            vars(place.module)[place.attribute] = stand_in

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        if module is self._outermost:
            self.withdraw()

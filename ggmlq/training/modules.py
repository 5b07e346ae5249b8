"""Finding the modules that a config names, and keeping state on them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor, nn

from ..errors import BadValueError, quoted, suggestion
from ..planning.recipes.compression import Group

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

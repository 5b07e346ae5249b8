"""Standing other tensors in for a model's parameters during its forward pass.

A stand-in goes into the module's __dict__, which hides the parameter and leaves it registered. So
the state dict, ties and optimizers are as they were.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn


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

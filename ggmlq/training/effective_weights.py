"""The weights that a forward pass uses: masked, then quantized as the schedule says.

Each goes into its module's `__dict__`, which hides the parameter and leaves it registered. So the
state dict, ties and optimizers are as they were.
"""

import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ..arrays import fake_quantize_array
from ..errors import BadValueError, quoted
from ..kernels.uniform import MOST_BITS, Grid, Uniform
from ..training_configs.deepspeed_config import WeightQuantization
from .masks import MaskedParameter, PruningMask
from .modules import checksum, output_axis, straight_through
from .shipping import FileQuantizer, WeightKey
from .techniques import QuantizationStage, Techniques, stage_at


class ParameterSlot(NamedTuple):
    """A module's attribute that holds a parameter. Tied weights fill several."""

    path: str  # of the module
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}".lstrip(".")

    @property
    def parameter(self) -> nn.Parameter:
        return cast(nn.Parameter, self.module._parameters[self.attribute])


class EffectiveWeights:
    """Computes the weights for a forward pass, and caches them until a weight or step changes."""

    def __init__(
        self,
        model: nn.Module,
        techniques: Techniques,
        quantizer: FileQuantizer,
        early: FileQuantizer,
    ) -> None:
        """`early` does not prune, and serves until all masks are in force."""
        self._techniques, self._quantizer, self._early = techniques, quantizer, early
        slots = [
            ParameterSlot(path, module, attribute)
            for path, module in model.named_modules(remove_duplicate=False)
            for attribute, parameter in module._parameters.items()
            if parameter is not None
        ]
        self._slots = {slot.name: slot for slot in slots}
        firsts: dict[int, str] = {}
        self._first = {s.name: firsts.setdefault(id(s.parameter), s.name) for s in slots}
        self._masks: dict[str, list[tuple[PruningMask, MaskedParameter]]] = {
            name: [] for name in firsts.values()
        }
        for mask in techniques.masks:
            for use in mask.uses:
                parameter = use.module.get_parameter(use.attribute)
                self._masks[firsts[id(parameter)]].append((mask, use))
        self._groups = {
            firsts[id(module.weight)]: (module, group)
            for module, group in techniques.groups.items()
        }
        shipped = quantizer.keys
        self._keys = {slot.name: self._key_of(slot, shipped) for slot in slots}
        self.slots = [s for s in slots if self._keys[s.name] or self._masks[self._first[s.name]]]
        self._checksums: dict[str, object] = {}
        self._changed = {quantizer: set[str](), early: set[str]()}  # since each last encoded
        self._steps: int | None = None
        self._values: dict[WeightKey, Tensor] = {}
        for name, (_, group) in self._groups.items():
            if group.start_bits > group.target_bits and (name, False) in shipped:
                self._check_scales(name)

    def tensors(self, slots: Sequence[ParameterSlot], steps: int) -> list[Tensor]:
        # Checkpointing runs each layer again, so a part of the model checks only its own weights.
        is_part = len(slots) < len(self.slots) and steps == self._steps
        own = (self._first[slot.name] for slot in slots)
        if not (is_part and all(self._checksum(n, steps) == self._checksums[n] for n in own)):
            self._refresh(steps)
        weights = []
        for slot in slots:
            masked, key = self._masked(self._first[slot.name], steps), self._keys[slot.name]
            value = self._values.get(key) if key else None
            weights.append(masked if value is None else straight_through(masked, value))
        return weights

    def write_masks(self, steps: int) -> None:
        with torch.no_grad():
            for name in (name for name, masks in self._masks.items() if masks):
                self._slots[name].parameter.copy_(self._masked(name, steps))

    def is_unfinished(self, steps: int) -> bool:
        """Return whether training has yet to see the weights that would be shipped."""
        stages = (self._stage(name, steps) for name in self._groups)
        on_the_way = any(stage is None or stage.bits or stage.float_share for stage in stages)
        return on_the_way or steps < self._techniques.pruned_from

    def _masked(self, name: str, steps: int) -> Tensor:
        weight: Tensor = self._slots[name].parameter
        for mask, use in self._masks[name]:
            if steps >= mask.offset:
                weight = weight * mask.factor(use, weight)
        return weight

    def _key_of(self, slot: ParameterSlot, shipped: set[WeightKey]) -> WeightKey | None:
        """Return the slot's key. If the file has a tied matrix twice, each slot gets its own."""
        is_output, name = not isinstance(slot.module, nn.Embedding), self._first[slot.name]
        keys = [(name, True), (name, False)] if is_output else [(name, False)]
        return next((key for key in keys if key in shipped), None)

    def _checksum(self, name: str, steps: int) -> object:
        masks = [(steps >= mask.offset, checksum(mask.stored)) for mask, _ in self._masks[name]]
        return checksum(self._slots[name].parameter), masks

    def _refresh(self, steps: int) -> None:
        checksums = {name: self._checksum(name, steps) for name in self._masks}
        changed = {name for name, new in checksums.items() if self._checksums.get(name) != new}
        if not changed and steps == self._steps:
            return
        for names in self._changed.values():
            names |= changed
        # Tensors made under inference_mode could not serve a later backward pass.
        with torch.inference_mode(False), torch.no_grad():
            masked = {name: self._masked(name, steps).detach() for name in self._masks}
            self._values = self._quantized(masked, steps)
        self._checksums, self._steps = checksums, steps

    def _quantized(self, masked: dict[str, Tensor], steps: int) -> dict[WeightKey, Tensor]:
        stages = {key: self._stage(key[0], steps) for key in self._keys.values() if key}
        shipped: dict[WeightKey, Tensor] = {}
        if any(stage and not stage.bits for stage in stages.values()):
            weights = {name: masked[first] for name, first in self._first.items()}
            quantizer = self._quantizer if steps >= self._techniques.pruned_from else self._early
            shipped = quantizer.decoded(weights, self._changed.get(quantizer, ()))
            self._changed[quantizer] = set()
        values = {}
        for key, stage in stages.items():
            weight = masked[key[0]]
            if stage is None:
                continue
            value = (
                self._on_grid(key[0], weight, stage.bits, steps)
                if stage.bits
                else shipped.get(key, weight)
            )
            share = stage.float_share
            values[key] = share * weight + (1 - share) * value if share else value
        return values

    def _stage(self, name: str, steps: int) -> QuantizationStage | None:
        """Return the weight's stage in its schedule, with 0 bits for the file's own type."""
        settings = self._techniques.weights
        if settings is None or name not in self._groups:
            return QuantizationStage(0, 0)
        group = self._groups[name][1]
        stage = stage_at(steps, settings, group)
        return stage._replace(bits=0) if stage and stage.bits == group.target_bits else stage

    def _on_grid(self, name: str, weight: Tensor, bits: int, steps: int) -> Tensor:
        """Round to DeepSpeed's own grid, for the bits on the way to the file's type."""
        assert self._techniques.weights is not None
        if bits > MOST_BITS:
            return weight
        axis, seed = output_axis(self._groups[name][0]), steps << 32 | zlib.crc32(name.encode())
        scheme = _grid(self._techniques.weights, bits)
        moved: Tensor = fake_quantize_array(weight.movedim(axis, 0).cpu(), scheme, seed=seed)
        moved = moved.movedim(0, axis).to(weight.device)
        return moved * (weight != 0) if self._masks[name] else moved

    def _check_scales(self, name: str) -> None:
        settings, size = self._techniques.weights, self._slots[name].parameter.numel()
        if settings and not settings.in_forward and size % settings.scales:
            raise BadValueError(
                f"quantize_groups is {settings.scales}, which does not divide the {size} weights "
                f"of {quoted(name)}."
            )


def _grid(settings: WeightQuantization, bits: int) -> Uniform:
    if bits <= 2:
        return Uniform(bits, grid="ternary" if bits == 2 else "full", groups=settings.scales)
    grid: Grid = "full" if settings.symmetric else "asymmetric"
    if settings.stochastic:
        return Uniform(bits, grid=grid, groups=settings.scales, rounding="stochastic")
    return Uniform(bits, grid=grid, groups=settings.scales)


class WeightHooks:
    """Hooks by which the outermost running module swaps in all effective weights below it.

    Any module can be that one: a parent may read its child's weight, and gradient checkpointing
    runs a layer alone.
    """

    def __init__(
        self, model: nn.Module, weights: EffectiveWeights, steps: Callable[[], int]
    ) -> None:
        self._model, self._weights, self._steps = model, weights, steps
        self._outermost: nn.Module | None = None
        self._below: dict[nn.Module, list[ParameterSlot]] = {}
        for slot in weights.slots:
            words = slot.path.split(".") if slot.path else []
            for depth in range(len(words) + 1):
                ancestor = model.get_submodule(".".join(words[:depth]))
                self._below.setdefault(ancestor, []).append(slot)
        self._hooks = [module.register_forward_pre_hook(self._enter) for module in self._below]
        self._hooks += [m.register_forward_hook(self._leave, always_call=True) for m in self._below]

    def withdraw(self) -> None:
        """Show the parameters again. After Ctrl-C no hook has done so."""
        if self._outermost is not None:
            for slot in self._below[self._outermost]:
                vars(slot.module).pop(slot.attribute, None)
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
            weights = self._weights.tensors(self._below[module], self._steps())
        self._outermost = module
        for slot, weight in zip(self._below[module], weights, strict=True):
            vars(slot.module)[slot.attribute] = weight

    def _leave(self, module: nn.Module, inputs: object, output: object) -> None:
        if module is self._outermost:
            self.withdraw()

"""DeepSpeed's way to the target bits, as a function of the optimizer's steps so far.

Fake quantization of a module's input. It is written in torch, to run on the model's device.

What a training config adds to the file's types: schedules, masks and quantized inputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..inputs import parse_json, read_text
from ..quantizing import targets
from ..settings import Settings
from ..training_configs import compression
from ..training_configs.compression import PruningKind, WeightGroup, WeightQuantization
from .masks import Mask, Snip, masks_for
from .modules import Modules, State, straight_through


class Stage(NamedTuple):
    bits: int
    float_share: float  # of the unquantized weights in the mixture


def stage_at(steps: int, settings: WeightQuantization, group: WeightGroup) -> Stage | None:
    """None before quantization begins."""
    if settings.in_forward:
        return Stage(group.target_bits, 0) if steps >= settings.offset else None
    # It quantizes after each step once it is on, and before the first if it is on from the start.
    rounds = steps - settings.offset if settings.offset else steps + 1
    if rounds < 1:
        return None
    bits = max(group.start_bits - len(_drops(group, rounds)), group.target_bits)
    if settings.mixing_step is None:
        return Stage(bits, 0)
    # All groups share the mixture, which starts again when any of them loses a bit.
    since = rounds - max((at for g in settings.groups for at in _drops(g, rounds)), default=0)
    return Stage(bits, max(1 - since * settings.mixing_step, 0))


def _drops(group: WeightGroup, rounds: int) -> list[int]:
    """The rounds so far in which a bit was lost: at most one in each."""
    drops, at = [], 0
    for lost in range(group.start_bits - group.target_bits):
        at = max(at + 1, group.period << lost)
        drops.append(at)
    return [at for at in drops if at <= rounds]


RANGE = "ggmlq_input_range"  # a buffer of the module

_DEEPSPEED_MOMENTUM = 0.95
_PADDLE_MOMENTUM = 0.9


@dataclass(frozen=True)
class InputGrid:
    """DeepSpeed's, with a range for each token or image; or static, by a moving average."""

    bits: int
    symmetric: bool = True
    static: bool = True
    offset: int = 0

    def first_range(self) -> Tensor:
        return torch.zeros(2)

    def quantized(self, module: nn.Module, x: Tensor) -> Tensor:
        return straight_through(x, self.on_levels(module, x.detach().float()).to(x.dtype))

    def on_levels(self, module: Any, x: Tensor) -> Tensor:
        if not self.static:
            axes = tuple(range(1, x.dim())) if module.weight.dim() > 2 else (-1,)
            return self._between(x, x.amin(axes, keepdim=True), x.amax(axes, keepdim=True))
        kept, seen = getattr(module, RANGE), torch.stack(tuple(x.aminmax()))
        average = torch.where(kept[0] == kept[1], seen, kept)
        if module.training:
            average = average * _DEEPSPEED_MOMENTUM + seen * (1 - _DEEPSPEED_MOMENTUM)
            kept.copy_(average)
        return self._between(x, average[0], average[1])

    def _between(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        levels = 2**self.bits
        if self.symmetric:
            step = 2 * torch.maximum(low.abs(), high) / levels
            moved = (x / step).round().clamp(-levels // 2, levels // 2 - 1) * step
        else:
            step = (high - low) / levels
            origin = (low / step).round() * step
            moved = ((x - origin) / step).round().clamp(0, levels - 1) * step + origin
        return torch.where(step > 0, moved, x)


class PaddleInputGrid(InputGrid):
    """The buffer holds a decaying sum of the batches' peaks, and their decaying count."""

    def first_range(self) -> Tensor:
        return torch.ones(2)

    def on_levels(self, module: Any, x: Tensor) -> Tensor:
        kept, peak = getattr(module, RANGE), x.abs().amax()
        if module.training:
            kept.copy_(_PADDLE_MOMENTUM * kept + torch.stack([peak, torch.ones_like(peak)]))
        peak, top = torch.where(kept[1] > 1, kept[0] / kept[1], peak), 2 ** (self.bits - 1) - 1
        scaled = (x * (top * (1 / peak))).clamp(-top, top)
        rounded = (scaled.abs() + 0.5).floor().copysign(scaled)  # ties go away from zero
        return torch.where(peak > 0, rounded * peak / top, x)


class Techniques:
    """A preset or a recipe has none. Nothing touches the model until `state` is attached."""

    def __init__(self, model: nn.Module, target: targets.Target, modules: Modules) -> None:
        self.state = State()
        self.weights: WeightQuantization | None = None
        self.groups: dict[nn.Module, WeightGroup] = {}
        self.inputs: dict[nn.Module, InputGrid] = {}
        self.masks: list[Mask] = []
        self.snip: Snip | None = None
        self.pruned_from = 0  # the step at which all masks are in force
        config = _document(target)
        self.has_schedules = "compression_training" in config.values
        if self.has_schedules:
            self._read_deepspeed(config.section("compression_training"), model, modules)
        elif qat := compression.paddle_qat(config):
            self.inputs = {
                module: PaddleInputGrid(qat.activation_bits)
                for name, module in modules.matrices().items()
                if not any(text in name for text in qat.skipped)
            }
        self.inputs = {
            m: grid for m, grid in self.inputs.items() if not isinstance(m, nn.Embedding)
        }
        for module, grid in self.inputs.items():
            if grid.static:
                device = module.get_parameter("weight").device
                self.state.add(module, RANGE, grid.first_range().to(device))

    def _read_deepspeed(self, config: Settings, model: nn.Module, modules: Modules) -> None:
        if weights := compression.weight_quantization(config):
            self.weights, self.groups = weights, dict(modules.claimed(weights.groups))
        if inputs := compression.activation_quantization(config):
            self.inputs = {
                module: InputGrid(group.bits, inputs.symmetric, inputs.static, inputs.offset)
                for module, group in modules.claimed(inputs.groups)
            }
        for kind in PruningKind:
            pruning = compression.pruning(config, kind)
            if pruning and pruning.snip:
                self.snip = Snip(pruning, pruning.snip, modules, self.state)
                self.masks += self.snip.masks
                self.pruned_from = max(self.pruned_from, pruning.snip.end, 1)
            elif pruning:
                self.masks += masks_for(
                    pruning, modules, self.state, getattr(model, "config", None)
                )
                self.pruned_from = max(self.pruned_from, pruning.offset)


def _document(target: Any) -> Settings:
    if isinstance(target, Mapping):
        return Settings(target, "the training config")
    path = targets.recipe_path(target)
    if path is None or not path.lower().endswith(".json"):
        return Settings({}, "")
    return Settings(parse_json(read_text(path), path, unique_keys=True), path)

"""What a training config adds to the file's types: schedules, masks and quantized inputs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..training_configs import TrainingConfig
from ..training_configs.deepspeed_config import DeepSpeedConfig, WeightGroup, WeightQuantization
from .masks import PruningMask, SnipPruner, masks_for
from .modules import ExtraState, NamedModules, straight_through

_RANGE = "ggmlq_input_range"  # a buffer of the module
_DEEPSPEED_MOMENTUM = 0.95
_PADDLE_MOMENTUM = 0.9


class QuantizationStage(NamedTuple):
    bits: int
    float_share: float  # of the unquantized weights in the mixture


def stage_at(
    steps: int, settings: WeightQuantization, group: WeightGroup
) -> QuantizationStage | None:
    """Return where DeepSpeed's schedule is after so many steps, or None before it begins."""
    if settings.in_forward:
        return QuantizationStage(group.target_bits, 0) if steps >= settings.offset else None
    # It quantizes after each step once it is on, and before the first if it is on from the start.
    rounds = steps - settings.offset if settings.offset else steps + 1
    if rounds < 1:
        return None
    bits = max(group.start_bits - len(_drops(group, rounds)), group.target_bits)
    if settings.mixing_step is None:
        return QuantizationStage(bits, 0)
    # All groups share the mixture, which starts again when any of them loses a bit.
    since = rounds - max((at for g in settings.groups for at in _drops(g, rounds)), default=0)
    return QuantizationStage(bits, max(1 - since * settings.mixing_step, 0))


def _drops(group: WeightGroup, rounds: int) -> list[int]:
    """Return the rounds so far in which a bit was lost. A round loses at most one."""
    drops, at = [], 0
    for lost in range(group.start_bits - group.target_bits):
        at = max(at + 1, group.period << lost)
        drops.append(at)
    return [at for at in drops if at <= rounds]


@dataclass(frozen=True)
class InputQuantizer:
    """DeepSpeed's fake quantization of a module's input, in torch to run on the model's device.

    The range is each token's or image's own, or with `static` a moving average.
    """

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
        kept, seen = getattr(module, _RANGE), torch.stack(tuple(x.aminmax()))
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


class PaddleInputQuantizer(InputQuantizer):
    """Paddle's variant keeps a decaying sum of the batches' peaks, and their decaying count."""

    def first_range(self) -> Tensor:
        return torch.ones(2)

    def on_levels(self, module: Any, x: Tensor) -> Tensor:
        kept, peak = getattr(module, _RANGE), x.abs().amax()
        if module.training:
            kept.copy_(_PADDLE_MOMENTUM * kept + torch.stack([peak, torch.ones_like(peak)]))
        peak, top = torch.where(kept[1] > 1, kept[0] / kept[1], peak), 2 ** (self.bits - 1) - 1
        scaled = (x * (top * (1 / peak))).clamp(-top, top)
        rounded = (scaled.abs() + 0.5).floor().copysign(scaled)  # ties go away from zero
        return torch.where(peak > 0, rounded * peak / top, x)


class Techniques:
    """A config's techniques, for a model's modules. Only attaching `state` changes the model."""

    def __init__(
        self, model: nn.Module, config: TrainingConfig | None, modules: NamedModules
    ) -> None:
        self.state = ExtraState()
        self.weights: WeightQuantization | None = None
        self.groups: dict[nn.Module, WeightGroup] = {}
        self.inputs: dict[nn.Module, InputQuantizer] = {}
        self.masks: list[PruningMask] = []
        self.snip: SnipPruner | None = None
        self.pruned_from = 0  # the step at which all masks are in force
        self.has_schedules = isinstance(config, DeepSpeedConfig)
        if isinstance(config, DeepSpeedConfig):
            self._add_deepspeed(config, model, modules)
        elif config is not None:
            self.inputs = {
                module: PaddleInputQuantizer(config.activation_bits())
                for name, module in modules.matrices().items()
                if not any(text in name for text in config.skipped)
            }
        self.inputs = {
            m: quantizer for m, quantizer in self.inputs.items() if not isinstance(m, nn.Embedding)
        }
        for module, quantizer in self.inputs.items():
            if quantizer.static:
                device = module.get_parameter("weight").device
                self.state.add(module, _RANGE, quantizer.first_range().to(device))

    def _add_deepspeed(
        self, config: DeepSpeedConfig, model: nn.Module, modules: NamedModules
    ) -> None:
        if config.weights:
            self.weights, self.groups = config.weights, modules.claimed(config.weights.groups)
        if config.quantizes_activations:
            inputs = config.activations()
            self.inputs = {
                module: InputQuantizer(group.bits, inputs.symmetric, inputs.static, inputs.offset)
                for module, group in modules.claimed(inputs.groups).items()
            }
        model_config = getattr(model, "config", None)
        for pruning in config.prunings:
            if pruning.snip:
                self.snip = SnipPruner(pruning, pruning.snip, modules, self.state)
                self.masks += self.snip.masks
                self.pruned_from = max(self.pruned_from, pruning.snip.end, 1)
            else:
                self.masks += masks_for(pruning, modules, self.state, model_config)
                self.pruned_from = max(self.pruned_from, pruning.offset)

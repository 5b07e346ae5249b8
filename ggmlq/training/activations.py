"""Fake quantization of a module's input. It is written in torch, to run on the model's device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .substitution import straight_through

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

"""DeepSpeed's pruning masks: fixed by `l1`, learned by `topk`, or grown by `snip_momentum`."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import quoted
from ..plan.recipes import Unit
from ..pruning.scores import best_mask, kept_count
from ..training_configs.deepspeed_config import PruningGroup, PruningSection, SnipMomentum
from .modules import ExtraState, NamedModules, checksum, output_axis, straight_through

_SCORES, _MASK = "ggmlq_sparse_scores", "ggmlq_sparse_mask"
_MOMENTUM = 0.9


class MaskedParameter(NamedTuple):
    """A parameter whose `axis` falls into the mask's units. Without an axis, each weight is one."""

    module: nn.Module
    attribute: str
    axis: int | None
    is_related: bool = False


@dataclass(eq=False)
class PruningMask:
    """The units that stay, for all the parameters that lose them together."""

    holder: nn.Module
    name: str  # of its learned scores, or else of the mask itself
    ratio: float
    offset: int
    uses: list[MaskedParameter]
    _last: tuple[object, Tensor] | None = field(default=None, repr=False)

    @property
    def stored(self) -> Tensor:
        stored: Tensor = getattr(self.holder, self.name)
        return stored

    def factor(self, use: MaskedParameter, weight: Tensor) -> Tensor:
        """Return ones and zeros to multiply the weight by. Their gradient goes to the scores."""
        kept = stored = self.stored
        if isinstance(stored, nn.Parameter):
            current = checksum(stored)
            if self._last is None or self._last[0] != current:
                self._last = current, _best(stored, self.ratio)
            kept = self._last[1]
            if not use.is_related:
                kept = straight_through(stored, kept.to(stored.dtype))
        kept = kept.to(weight.device, weight.dtype)
        if use.axis is None:
            return kept
        spread = kept.repeat_interleave(weight.shape[use.axis] // len(kept))
        return spread.view([-1 if axis == use.axis else 1 for axis in range(weight.dim())])


def _best(scores: Tensor, ratio: float) -> Tensor:
    kept = best_mask(scores.detach().float().cpu().numpy(), kept_count(ratio, scores.numel()))
    return torch.from_numpy(kept).to(scores.device)


def masks_for(
    pruning: PruningSection, modules: NamedModules, state: ExtraState, config: Any
) -> Iterator[PruningMask]:
    groups = modules.claimed(pruning.groups)
    for group in pruning.groups:
        for primaries, related in _sharing(pruning.unit, group, groups, modules):
            uses = [use for module in primaries for use in _own_uses(pruning.unit, module)]
            shared_by = getattr(config, "num_key_value_heads", None) if related else None
            scores = sum(_l1(use, pruning, shared_by) for use in uses if use.attribute == "weight")
            assert isinstance(scores, Tensor)
            for module in related:
                uses += _related_uses(pruning, module, primaries[0], len(scores))
            name = f"ggmlq_{pruning.key.removesuffix('_pruning')}"
            if pruning.method == "topk":
                # From the l1 order rather than at random, so that every process starts alike.
                start = nn.Parameter(scores / scores.mean().clamp(min=1e-30))
                state.add(primaries[0], name := f"{name}_scores", start)
            else:
                state.add(primaries[0], name := f"{name}_mask", _best(scores, group.dense_ratio))
            yield PruningMask(primaries[0], name, group.dense_ratio, pruning.offset, uses)


def _sharing(
    unit: Unit, group: PruningGroup, groups: dict[nn.Module, PruningGroup], modules: NamedModules
) -> list[tuple[list[nn.Module], list[nn.Module]]]:
    """Return the modules that share each mask, as gate and up must, and their related ones."""
    own = {name: m for name, m in modules.by_name.items() if groups.get(m) is group}
    patterns = [pattern for patterns in group.related for pattern in patterns]
    if unit is Unit.WEIGHTS or not patterns:
        return [([module], []) for module in own.values()]
    found = [modules.matching(group, pattern, norms_too=True) for pattern in patterns]
    if unit is Unit.CHANNELS:  # the j-th hit of each pattern goes with the j-th module
        hits = [list(each.values()) for each in found]
        return [([m], [h[j] for h in hits if j < len(h)]) for j, m in enumerate(own.values())]
    related = {name: module for each in found for name, module in each.items() if name not in own}

    def in_layer(named: dict[str, nn.Module], layer: str) -> list[nn.Module]:
        return [module for name, module in named.items() if _layer_of(name) == layer]

    layers = dict.fromkeys(map(_layer_of, own))
    return [(in_layer(own, layer), in_layer(related, layer)) for layer in layers]


def _layer_of(name: str) -> str:
    found = re.match(r".*\.[0-9]+\.", name)
    return found[0] if found else ""


def _outputs(module: nn.Module, *, is_related: bool = False) -> list[MaskedParameter]:
    uses = [MaskedParameter(module, "weight", output_axis(module), is_related)]
    has_bias = module._parameters.get("bias") is not None
    return uses + ([MaskedParameter(module, "bias", 0, is_related)] if has_bias else [])


def _own_uses(unit: Unit, module: nn.Module) -> list[MaskedParameter]:
    if unit is Unit.WEIGHTS:
        return [MaskedParameter(module, "weight", None)]
    if unit is Unit.HEADS:
        return [MaskedParameter(module, "weight", 1 - output_axis(module))]
    return _outputs(module)


def _related_uses(
    pruning: PruningSection, module: Any, primary: Any, units: int
) -> list[MaskedParameter]:
    """Mask a related module's columns if it reads the pruned outputs, or else its rows."""
    if pruning.unit is Unit.HEADS:
        return []  # Q, K and V have no effect once the output's columns are zero
    if isinstance(module, nn.BatchNorm2d):
        return _outputs(module, is_related=True) if module.affine else []
    inputs = 1 - output_axis(module)
    if module.weight.shape[inputs] == units:
        return [MaskedParameter(module, "weight", inputs, is_related=True)]
    if module.weight.shape == primary.weight.shape:
        return _outputs(module, is_related=True)
    raise pruning.table.error(
        f"in {pruning.key}, a related module of shape {tuple(module.weight.shape)} neither "
        f"reads nor makes the {units} outputs that are pruned"
    )


def _l1(use: MaskedParameter, pruning: PruningSection, key_value_heads: int | None) -> Tensor:
    weight = use.module.get_parameter("weight").detach().float().abs()
    if use.axis is None:
        return weight
    sums = weight.movedim(use.axis, 0).flatten(1).sum(1)
    if pruning.heads is None:
        return sums
    # Heads that share keys and values can only be removed together.
    units = math.gcd(pruning.heads, key_value_heads or pruning.heads)
    if len(sums) % pruning.heads:
        raise pruning.table.error(
            f"num_heads is {quoted(pruning.heads)}, which does not divide {len(sums)} inputs"
        )
    return sums.view(units, -1).sum(1)


class SnipPruner:
    """`snip_momentum` scores blocks by |weight x gradient|, and prunes them little by little."""

    def __init__(
        self, pruning: PruningSection, snip: SnipMomentum, modules: NamedModules, state: ExtraState
    ) -> None:
        self._snip, self._offset = snip, pruning.offset
        matrices = modules.matrices()
        embeddings = {id(m.weight) for m in matrices.values() if isinstance(m, nn.Embedding)}
        self._modules = [
            module
            for name, module in matrices.items()
            if id(module.weight) not in embeddings and self._divides(module)
            if not any(re.search(pattern, name) for pattern in snip.excluded)
        ]
        if not self._modules:
            raise pruning.table.error(
                "snip_momentum finds no matrix that its block_pattern divides"
            )
        self.masks = []
        for module in self._modules:
            weight = module.get_parameter("weight").detach()
            state.add(module, _SCORES, torch.zeros_like(self._pooled(module, weight.float())))
            state.add(module, _MASK, torch.ones_like(weight, dtype=torch.bool))
            uses = _own_uses(Unit.WEIGHTS, module)
            self.masks.append(PruningMask(module, _MASK, 1, self._offset, uses))

    def after_step(self, steps: int) -> None:
        """Score by the step's gradients, and prune to a sparsity that rises along a cubic."""
        snip = self._snip
        if steps > max(snip.end, 1):
            return
        for module in self._modules:
            weight = module.get_parameter("weight")
            if weight.grad is not None:
                saliency = self._pooled(module, (weight.detach() * weight.grad).abs().float())
                module.get_buffer(_SCORES).mul_(_MOMENTUM).add_(saliency)
        if steps >= snip.end:
            self._prune(1)
        elif steps >= self._offset and (steps - self._offset) % snip.stride == 0:
            self._prune(1 - (1 - (steps - self._offset) / (snip.end - self._offset)) ** 3)

    def _prune(self, progress: float) -> None:
        snip, scores = self._snip, [module.get_buffer(_SCORES) for module in self._modules]
        ratio, (dropped, run) = 1 - progress * (1 - snip.dense_ratio), snip.block
        if snip.n_of_m:  # the runs that lose least give up their N lowest weights
            lowest = [each.view(-1, run).topk(dropped, largest=False) for each in scores]
            scores = [each.values.sum(1) for each in lowest]
            ratio = max(1 - (1 - ratio) * run / dropped, 0)
        kept = _best(torch.cat([each.flatten().cpu() for each in scores]), ratio)
        for index, part in enumerate(torch.split(kept, [each.numel() for each in scores])):
            module, part = self._modules[index], part.to(scores[index].device)
            if snip.n_of_m:
                whole = torch.ones(len(part), run, dtype=torch.bool, device=part.device)
                part = whole.scatter(1, lowest[index].indices, False) | part[:, None]
            else:
                part = part.view(scores[index].shape)
                part = part.repeat_interleave(snip.block[0], 0).repeat_interleave(snip.block[1], 1)
            mask = module.get_buffer(_MASK).movedim(output_axis(module), 0)
            mask.copy_(part.view(mask.shape))

    def _divides(self, module: nn.Module) -> bool:
        rows, columns = _as_matrix(module, module.get_parameter("weight")).shape
        height = 1 if self._snip.n_of_m else self._snip.block[0]
        return rows % height == 0 and columns % self._snip.block[1] == 0

    def _pooled(self, module: nn.Module, values: Tensor) -> Tensor:
        matrix, (height, width) = _as_matrix(module, values), self._snip.block
        if self._snip.n_of_m:
            return matrix.contiguous()
        return matrix.reshape(len(matrix) // height, height, -1, width).sum((1, 3))


def _as_matrix(module: nn.Module, values: Tensor) -> Tensor:
    """Return values of the weight's shape as a matrix of outputs by inputs."""
    return values.movedim(output_axis(module), 0).flatten(1)

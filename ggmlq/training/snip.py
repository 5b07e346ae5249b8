"""`snip_momentum`: blocks are scored by |weight x gradient|, and pruned little by little."""

import re

import torch
from torch import Tensor, nn

from ..planning.recipes.compression import Pruning, SnipMomentum
from .masks import Mask, Use, best
from .modules import Modules, State, output_axis

_SCORES, _MASK = "ggmlq_sparse_scores", "ggmlq_sparse_mask"
_MOMENTUM = 0.9


class Snip:
    def __init__(
        self, pruning: Pruning, snip: SnipMomentum, modules: Modules, state: State
    ) -> None:
        self._snip, self._offset = snip, pruning.offset
        matrices = modules.matrices()
        tables = {id(m.weight) for m in matrices.values() if isinstance(m, nn.Embedding)}
        self._modules = [
            module
            for name, module in matrices.items()
            if id(module.weight) not in tables and self._divides(module)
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
            self.masks.append(Mask(module, _MASK, 1, self._offset, [Use(module, "weight", None)]))

    def after_step(self, steps: int) -> None:
        """While the step's gradients are still there. Sparsity rises along a cubic."""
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
        kept = best(torch.cat([each.flatten().cpu() for each in scores]), ratio)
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
    """Outputs by inputs."""
    return values.movedim(output_axis(module), 0).flatten(1)

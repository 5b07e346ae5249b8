"""Find the tensors that must lose a neuron, or a key-value group of heads, together."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import BadValueError, printable
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, Role
from ..plan.recipes import Unit
from ..runtimes.architectures import architecture_of

Layer = tuple[str, int]  # its stack and its number
Indices = NDArray[np.intp]


class Block(NamedTuple):
    """A layer's feed-forward or attention matrices.

    Each unit is some rows of the `producers` and their biases, and some columns of the `consumer`.
    """

    unit: Unit
    units: int
    producers: list[LazyTensor]
    consumer: LazyTensor

    @property
    def layer(self) -> Layer:
        return self.consumer.tags.stack, self.consumer.tags.layer or 0

    def positions(self, chosen: Indices, length: int) -> Indices:
        """Return the rows or columns that the chosen units take up, along an axis so long."""
        each = length // self.units
        if self.unit is Unit.NEURONS:  # where gate and up are one tensor, they follow each other
            return (np.arange(each)[:, None] * self.units + chosen).reshape(-1)
        return (chosen[:, None] * each + np.arange(each)).reshape(-1)


def biases_of(model: LazyModel) -> dict[LazyTensor, LazyTensor]:
    """Return the bias of each weight that has one. Legacy GPT files write `/w` and `/b`."""
    by_name = {(tensor.section, tensor.name): tensor for tensor in model.tensors}
    biases = {}
    for tensor in model.tensors:
        for ending, of_bias in (("weight", "bias"), ("/w", "/b")):
            bias = by_name.get((tensor.section, tensor.name.removesuffix(ending) + of_bias))
            if bias and tensor.shape and bias.shape and bias.shape[0] == tensor.shape[0]:
                biases[tensor] = bias
    return biases


def feed_forward_blocks(model: LazyModel) -> list[Block]:
    """Return the dense feed-forward blocks, if the architecture says what feeds each matrix."""
    before, blocks = architecture_of(model).matrices_before, []
    for tensors in _by_layer(model):
        for down in tensors:
            if down.tags.role is Role.DOWN and len(down.shape) == 2:
                producers = [t for t in tensors if t.tags.part in before.get(down.tags.part, ())]
                if producers:
                    blocks.append(Block(Unit.NEURONS, down.columns, producers, down))
    return _checked(model, blocks)


def attention_blocks(model: LazyModel) -> list[Block]:
    """Return the attention blocks, whose units are key-value groups of heads."""
    heads = model.count_setting("attention.head_count")
    groups, blocks = model.count_setting("attention.head_count_kv", heads), []
    for tensors in _by_layer(model):
        producers = [t for t in tensors if t.tags.role in (Role.Q, Role.K, Role.V)]
        for output in (t for t in tensors if t.tags.role is Role.O):
            if len(producers) != 3 or not 0 < groups <= heads or heads % groups:
                raise BadValueError(
                    f"{printable(model.path)} cannot lose heads: that needs a Q, a K and a V "
                    f"beside {output.label}, and metadata that counts their heads."
                )
            blocks.append(Block(Unit.HEADS, groups, producers, output))
    return _checked(model, blocks)


def _by_layer(model: LazyModel) -> list[list[LazyTensor]]:
    layers: dict[Layer, list[LazyTensor]] = {}
    for tensor in model.tensors:
        if tensor.tags.layer is not None and tensor.tags.part.endswith("weight"):
            layers.setdefault((tensor.tags.stack, tensor.tags.layer), []).append(tensor)
    return [layers[layer] for layer in sorted(layers)]


def _checked(model: LazyModel, blocks: list[Block]) -> list[Block]:
    for block in blocks:
        for tensor, axis in [(block.consumer, 1), *((t, 0) for t in block.producers)]:
            if len(tensor.shape) != 2 or not tensor.size or tensor.shape[axis] % (block.units or 1):
                raise BadValueError(
                    f"{printable(model.path)}: {tensor.label} has shape {tensor.shape}, which "
                    f"does not divide among {block.units} {block.unit}."
                )
    return blocks

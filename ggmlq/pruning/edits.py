"""The edits that prune a model, and the blocks of tensors that must lose a unit together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import BadValueError, printable
from ..kernels.array_checks import Bytes
from ..kernels.codec import decode
from ..kernels.pieces import PIECE_WEIGHTS, Piece
from ..model import views
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tensor import ColumnChoice, LazyTensor, Role
from ..plan.recipes import Unit
from ..qtype import is_quantized
from ..runtimes.architectures import architecture_of
from .scores import weight_ranks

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


class Shrink(NamedTuple):
    """An edit that removes neurons or heads from the tensors, and from the metadata's counts."""

    unit: Unit  # neurons, or heads
    kept: tuple[tuple[Layer, tuple[int, ...]], ...]  # neurons or key-value groups, in order

    def apply(self, model: LazyModel) -> LazyModel:
        of_neurons = self.unit is Unit.NEURONS
        blocks = feed_forward_blocks(model) if of_neurons else attention_blocks(model)
        kept = {layer: np.array(units, np.intp) for layer, units in self.kept}
        blocks = [block for block in blocks if block.layer in kept]
        biases, changed = biases_of(model), {}
        for block in blocks:
            units, consumer = kept[block.layer], block.consumer
            changed[consumer] = _with_columns(consumer, block.positions(units, consumer.columns))
            for tensor in [*block.producers, *filter(None, map(biases.get, block.producers))]:
                changed[tensor] = _with_rows(tensor, block.positions(units, tensor.shape[0]))
        counts = {layer: len(units) for layer, units in kept.items()}
        if of_neurons:
            sizes = _feed_forward_sizes(model, counts)
        else:
            sizes = _attention_sizes(model, blocks[0], counts[blocks[0].layer])
        metadata = model.metadata | {f"{model.architecture}.{k}": v for k, v in sizes.items()}
        tensors = [changed.get(tensor, tensor) for tensor in model.tensors]
        return replace(model, tensors=tensors, metadata=metadata)


def _feed_forward_sizes(model: LazyModel, counts: dict[Layer, int]) -> dict[str, Value]:
    key = "feed_forward_length"
    stated = model.setting(f"{model.architecture}.{key}")
    if not isinstance(stated, list):
        return {key: Value.of(Kind.U32, max(counts.values()))}
    by_number = {number: count for (_, number), count in counts.items()}
    return {key: Value.array(Kind.I32, [by_number.get(n, old) for n, old in enumerate(stated)])}


def _attention_sizes(model: LazyModel, block: Block, groups: int) -> dict[str, Value]:
    """Return the new head counts, and the heads' size, which llama.cpp would derive from them."""
    heads = model.count_setting("attention.head_count")
    head_size = block.consumer.columns // heads
    sizes = {"attention.head_count": heads // block.units * groups}
    sizes["attention.head_count_kv"] = groups
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        if not model.count_setting(key):
            sizes[key] = head_size
    return {key: Value.of(Kind.U32, size) for key, size in sizes.items()}


def _with_rows(tensor: LazyTensor, kept: Indices) -> LazyTensor:
    band = max(1, PIECE_WEIGHTS // views.row_width(tensor.shape))

    def rows(first: int, stop: int) -> Bytes:
        wanted = kept[first:stop]
        in_bands = np.split(wanted, np.flatnonzero(np.diff(wanted // band)) + 1)
        return np.concatenate(
            [views.stored_rows(tensor, int(r[0]), int(r[-1]) + 1)[r - r[0]] for r in in_bands]
        )

    view = views.from_rows(tensor, (len(kept), *tensor.shape[1:]), tensor.qtype, rows)
    shortcut = tensor.file_rows
    if shortcut is None:
        return view
    return views.with_shortcut(view, shortcut.reordered(tensor.columns, kept.astype(np.int64).take))


def _with_columns(tensor: LazyTensor, kept: Indices) -> LazyTensor:
    matrix = _as_floats(tensor)
    band = max(1, PIECE_WEIGHTS // matrix.columns)
    element = np.dtype(f"u{matrix.qtype.block_bytes}")

    def rows(first: int, stop: int) -> Bytes:
        out = np.empty((stop - first, len(kept)), element)
        for top in range(first, stop, band):
            whole = views.stored_rows(matrix, top, min(top + band, stop)).view(element)
            out[top - first :][: len(whole)] = whole.take(kept, axis=1)
        return out.view(np.uint8)

    view = views.from_rows(matrix, (matrix.shape[0], len(kept)), matrix.qtype, rows)
    return replace(view, former_columns=ColumnChoice(matrix.columns, tuple(kept.tolist())))


def _as_floats(tensor: LazyTensor) -> LazyTensor:
    if not is_quantized(tensor.qtype):
        return tensor
    return replace(views.as_float32(tensor), decoded_from=tensor.qtype)


class Slices(NamedTuple):
    tensor: int  # its index
    axis: int  # 0 or 1
    dropped: tuple[int, ...]


class ZeroSlices(NamedTuple):
    """An edit that zeroes whole rows or columns."""

    slices: tuple[Slices, ...]

    def apply(self, model: LazyModel) -> LazyModel:
        tensors = list(model.tensors)
        for index, axis, dropped in self.slices:
            tensors[index] = _without_slices(_as_floats(tensors[index]), axis, dropped)
        return replace(model, tensors=tensors)


def _without_slices(tensor: LazyTensor, axis: int, dropped: Sequence[int]) -> LazyTensor:
    is_dropped = np.zeros(tensor.shape[axis], np.bool_)
    is_dropped[list(dropped)] = True

    def rows(first: int, stop: int) -> Bytes:
        data = views.stored_rows(tensor, first, stop).copy()
        if axis == 0:
            data[is_dropped[first:stop]] = 0
        else:
            data.reshape(stop - first, len(is_dropped), -1)[:, is_dropped] = 0
        return data

    return views.from_rows(tensor, tensor.shape, tensor.qtype, rows)


class Threshold(NamedTuple):
    """The rank at which single weights stay. A mask would be as large as the tensor."""

    tensor: int  # its index
    start: int  # of the weights that it judges, in the flat tensor
    stop: int
    gains: bytes  # float32, for each column; empty for none
    rank: int  # weights of a higher rank stay
    ties_end: int  # and so do those of this rank that lie before here


class ZeroWeights(NamedTuple):
    """An edit that zeroes single weights."""

    thresholds: tuple[Threshold, ...]

    def apply(self, model: LazyModel) -> LazyModel:
        by_tensor: dict[int, list[Threshold]] = {}
        for threshold in self.thresholds:
            by_tensor.setdefault(threshold.tensor, []).append(threshold)
        tensors = list(model.tensors)
        for index, thresholds in by_tensor.items():
            tensors[index] = _without_weights(_as_floats(tensors[index]), thresholds)
        return replace(model, tensors=tensors)


def _without_weights(tensor: LazyTensor, thresholds: Sequence[Threshold]) -> LazyTensor:
    def read(piece: Piece) -> Bytes:
        data = tensor.read(piece).copy()
        values, elements = decode(data, tensor.qtype), data.view(f"u{tensor.qtype.block_bytes}")
        for threshold in thresholds:
            start = max(threshold.start, piece.start)
            stop = min(threshold.stop, piece.start + piece.size)
            if start < stop:
                part = slice(start - piece.start, stop - piece.start)
                ranks = weight_ranks(values[part], start, threshold.gains)
                early = max(threshold.ties_end - start, 0)
                stays = ranks > threshold.rank
                stays[:early] |= ranks[:early] == threshold.rank
                elements[part] *= stays
        return data

    return replace(tensor, read=read)

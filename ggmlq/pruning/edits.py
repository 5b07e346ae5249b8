"""The edits that prune a model: `Shrink` makes tensors smaller, and the others write zeros.

Resume state holds a digest of their `repr`, so a renamed class or field ends interrupted runs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..kernels.array_checks import Bytes
from ..kernels.codec import decode
from ..kernels.pieces import PIECE_WEIGHTS, Piece
from ..model import views
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tensor import ColumnChoice, LazyTensor
from ..plan.recipes import Unit
from ..qtype import is_quantized
from .blocks import Block, Indices, Layer, attention_blocks, biases_of, feed_forward_blocks
from .scores import weight_ranks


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

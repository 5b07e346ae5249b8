"""Pruning that keeps every shape: rows, columns or single weights become zero."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...encoding.array_checks import Bytes
from ...encoding.codec import decode
from ...encoding.pieces import Piece
from ...model import views
from ...model.model import LazyModel
from ...model.tensor import LazyTensor
from ...qtype import is_quantized
from .scores import weight_ranks


def as_floats(tensor: LazyTensor) -> LazyTensor:
    if not is_quantized(tensor.qtype):
        return tensor
    return replace(views.as_float32(tensor), decoded_from=tensor.qtype)


class Slices(NamedTuple):
    tensor: int  # its index
    axis: int  # 0 or 1
    dropped: tuple[int, ...]


class ZeroSlices(NamedTuple):
    slices: tuple[Slices, ...]

    def apply(self, model: LazyModel) -> LazyModel:
        tensors = list(model.tensors)
        for index, axis, dropped in self.slices:
            tensors[index] = _without_slices(as_floats(tensors[index]), axis, dropped)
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
    """It stands for a mask, which would be as large as the tensor."""

    tensor: int  # its index
    start: int  # of the weights that it judges, in the flat tensor
    stop: int
    gains: bytes  # float32, for each column; empty for none
    rank: int  # weights of a higher rank stay
    ties_end: int  # and so do those of this rank that lie before here


class ZeroWeights(NamedTuple):
    thresholds: tuple[Threshold, ...]

    def apply(self, model: LazyModel) -> LazyModel:
        by_tensor: dict[int, list[Threshold]] = {}
        for threshold in self.thresholds:
            by_tensor.setdefault(threshold.tensor, []).append(threshold)
        tensors = list(model.tensors)
        for index, thresholds in by_tensor.items():
            tensors[index] = _without_weights(as_floats(tensors[index]), thresholds)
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

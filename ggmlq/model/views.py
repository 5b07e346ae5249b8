"""Lazy rearrangements of a tensor. Each reads only what a piece needs.

A row here is a slice along the first axis, so the same operations serve weights and biases.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..kernels.array_checks import Bytes, Floats
from ..kernels.cpu import backend
from ..kernels.file_rows import FileRows, RowNumbers
from ..kernels.pieces import Piece, pieces
from ..kernels.threads import shared_recent
from ..qtype import QType, is_quantized, nbytes
from .tensor import LazyTensor

Rows = Callable[[int, int], NDArray[Any]]  # from the first row and the one after the last

_BAND_BYTES = 12 << 20
_BANDS_KEPT = 3  # of all tensors together
_READ_BYTES = 1 << 20
_GAP_WORTH_A_READ = 32 << 10  # reading this much costs about as much as one more call


def row_width(shape: tuple[int, ...]) -> int:
    return math.prod(shape[1:])


def from_rows(like: LazyTensor, shape: tuple[int, ...], qtype: QType, rows: Rows) -> LazyTensor:
    """Return a tensor that is named and tagged as `like`, and whose rows a function gives."""
    return replace(
        like, shape=shape, qtype=qtype, read=reader_of_rows(row_width(shape), qtype, rows)
    )


def reader_of_rows(width: int, qtype: QType, rows: Rows) -> Callable[[Piece], Bytes]:
    """Return the `read` of a tensor whose rows, of this many weights, a function gives."""

    def read(piece: Piece) -> Bytes:
        if not piece.size:
            return np.empty(0, np.uint8)
        first, skipped = divmod(piece.start, width)
        data = rows(first, -(-(piece.start + piece.size) // width)).reshape(-1).view(np.uint8)
        return data[nbytes(qtype, skipped) :][: nbytes(qtype, piece.size)]

    return read


def stored_rows(tensor: LazyTensor, first: int, stop: int) -> Bytes:
    width = row_width(tensor.shape)
    return tensor.read(Piece(first * width, (stop - first) * width)).reshape(stop - first, -1)


def float_rows(tensor: LazyTensor, first: int = 0, stop: int | None = None) -> Floats:
    """Return some rows as a new float32 array, which the caller may change."""
    width, count = row_width(tensor.shape), (tensor.shape[0] if stop is None else stop) - first
    return tensor.read_floats(Piece(first * width, count * width)).reshape(count, width)


def constant(name: str, values: Floats) -> LazyTensor:
    flat = values.reshape(-1)
    return LazyTensor(
        name, values.shape, QType.F32, lambda p: flat[p.start :][: p.size].copy().view(np.uint8)
    )


def zeros(name: str, shape: tuple[int, ...]) -> LazyTensor:
    return LazyTensor(name, shape, QType.F32, lambda piece: np.zeros(4 * piece.size, np.uint8))


def with_shortcut(view: LazyTensor, rows: FileRows | None) -> LazyTensor:
    """Give a view the extension's shortcut to its rows, which `rows` must describe."""
    if rows is None or len(view.shape) != 2:
        return view
    return replace(view, read=replace(rows, read=view.read, gives=view.qtype))


def _reordered(
    view: LazyTensor, source: LazyTensor, order: Callable[[RowNumbers], RowNumbers]
) -> LazyTensor:
    rows = source.file_rows
    return with_shortcut(view, rows.reordered(source.columns, order) if rows else None)


def as_float32(tensor: LazyTensor) -> LazyTensor:
    if tensor.qtype is QType.F32:
        return tensor
    view = replace(tensor, qtype=QType.F32, read=lambda p: tensor.read_floats(p).view(np.uint8))
    return with_shortcut(view, tensor.file_rows)


def scaled(tensor: LazyTensor, factor: float) -> LazyTensor:
    def read(piece: Piece) -> Bytes:
        values = tensor.read_floats(piece)
        with np.errstate(all="ignore"):  # the encoder refuses what is not finite
            values *= np.float32(factor)
        return values.view(np.uint8)

    return tensor if factor == 1 else replace(tensor, qtype=QType.F32, read=read)


def added(a: LazyTensor, b: LazyTensor) -> LazyTensor:
    def read(piece: Piece) -> Bytes:
        values: Floats = a.read_floats(piece) + b.read_floats(piece)
        return values.view(np.uint8)

    return replace(a, qtype=QType.F32, read=read)


def sliced(tensor: LazyTensor, first: int, stop: int) -> LazyTensor:
    """Return the rows from `first` up to `stop`."""
    skipped = first * row_width(tensor.shape)
    view = replace(
        tensor,
        shape=(stop - first, *tensor.shape[1:]),
        read=lambda piece: tensor.read(Piece(piece.start + skipped, piece.size)),
    )
    return _reordered(view, tensor, lambda rows: rows + first)


def stacked(parts: Sequence[LazyTensor]) -> LazyTensor:
    """Join tensors along their first axis."""
    if len(parts) == 1:
        return parts[0]
    if len({part.qtype for part in parts}) > 1:
        parts = [as_float32(part) for part in parts]
    starts = list(accumulate((part.size for part in parts), initial=0))

    def read(piece: Piece) -> Bytes:
        return _read_across(starts, parts.__getitem__, piece)

    rows = sum(part.shape[0] for part in parts)
    packings = [part.packing for part in parts if part.packing]
    names = tuple(name for packing in packings for name in packing.parts)
    packing = packings[0]._replace(parts=names) if packings else None
    return replace(parts[0], shape=(rows, *parts[0].shape[1:]), read=read, packing=packing)


def _read_across(starts: Sequence[int], part: Callable[[int], LazyTensor], piece: Piece) -> Bytes:
    """Read a piece of joined parts. `starts` says where each begins, and where the last ends."""
    chunks, at, end = [np.empty(0, np.uint8)], piece.start, piece.start + piece.size
    while at < end:
        index = bisect_right(starts, at) - 1
        stop = min(starts[index + 1], end)
        chunks.append(part(index).read(Piece(at - starts[index], stop - at)))
        at = stop
    return chunks[1] if len(chunks) == 2 else np.concatenate(chunks)


def stack_of(count: int, matrix: Callable[[int], LazyTensor]) -> LazyTensor:
    """Stack matrices of one shape and type on a new first axis, asking for each as it is read."""
    first = matrix(0)
    starts = range(0, (count + 1) * first.size, first.size)
    return replace(first, shape=(count, *first.shape), read=partial(_read_across, starts, matrix))


def matrix_of(stack: LazyTensor, index: int) -> LazyTensor:
    return replace(sliced(stack, index, index + 1), shape=stack.shape[1:])


def each_transposed(stack: LazyTensor) -> LazyTensor:
    return stack_of(stack.shape[0], cache(lambda index: transposed(matrix_of(stack, index))))


def row_runs(matrix: LazyTensor, period: int, first: int, count: int) -> LazyTensor:
    """Keep `count` rows of every `period`, beginning at row `first` of each."""
    runs, rest = matrix.shape[0] // period, matrix.shape[1:]

    def run(index: int) -> LazyTensor:
        return sliced(matrix, index * period + first, index * period + first + count)

    def rows(top: int, stop: int) -> Bytes:
        low, high = top // count, -(-stop // count)
        periods = stored_rows(matrix, low * period, high * period).reshape(high - low, period, -1)
        kept = np.ascontiguousarray(periods[:, first : first + count])
        return kept.reshape((high - low) * count, -1)[top - low * count : stop - low * count]

    if nbytes(matrix.qtype, period * row_width(matrix.shape)) > _GAP_WORTH_A_READ:
        return replace(stack_of(runs, run), shape=(runs * count, *rest))
    return from_rows(matrix, (runs * count, *rest), matrix.qtype, rows)


def runs_in_each(stack: LazyTensor, period: int, first: int, count: int) -> LazyTensor:
    """Apply `row_runs` to each matrix of a stack, whose rows `period` must divide."""
    matrices, rows, *rest = stack.shape
    runs = row_runs(replace(stack, shape=(matrices * rows, *rest)), period, first, count)
    return replace(runs, shape=(matrices, rows // period * count, *rest))


def rotary_order(tensor: LazyTensor, heads: int, *, undo: bool = False) -> LazyTensor:
    """transformers rotates a head's rows i and i + size/2 together, and GGML 2i and 2i + 1."""
    size = tensor.shape[0] // heads

    def order(numbers: RowNumbers) -> RowNumbers:
        head, row = np.divmod(numbers, size)
        outer, inner = np.divmod(row, size // 2 if undo else 2)
        return np.asarray(head * size + outer + inner * (2 if undo else size // 2))

    def rows(first: int, stop: int) -> Bytes:
        wanted = order(np.arange(first, stop))
        low = int(wanted.min())
        return np.asarray(stored_rows(tensor, low, int(wanted.max()) + 1)[wanted - low])

    return _reordered(from_rows(tensor, tensor.shape, tensor.qtype, rows), tensor, order)


def same_values(a: LazyTensor, b: LazyTensor) -> bool:
    if a.shape != b.shape:
        return False
    if a.qtype is not b.qtype:
        a, b = as_float32(a), as_float32(b)
    compared = [Piece(0, min(a.size, a.columns))] if a.remote else pieces(a.shape)
    return a.read is b.read or all(np.array_equal(a.read(p), b.read(p)) for p in compared)


def transposed(matrix: LazyTensor, bands: str = "bands") -> LazyTensor:
    """Transpose a matrix. Those with the same name for their `bands` share one small cache."""
    if isinstance(matrix.read, _Transposer):
        source = matrix.read.source
        return replace(matrix, shape=source.shape, read=source.read)
    matrix = as_float32(matrix) if is_quantized(matrix.qtype) else matrix
    return replace(matrix, shape=matrix.shape[::-1], read=_Transposer(matrix, bands))


def _transpose_into(out: NDArray[Any], columns: NDArray[Any]) -> None:
    if columns.itemsize in (2, 4):
        backend().transpose(columns.view(np.uint8), out.view(np.uint8), columns.itemsize)
    else:
        out[...] = columns.T


class _Transposer:
    """The `read` of a transposed matrix, which reads the source a band of columns at a time."""

    def __init__(self, source: LazyTensor, bands: str) -> None:
        self.source = source
        self._element = np.dtype(f"u{source.qtype.block_bytes}")
        self._band_width = max(1, _BAND_BYTES // max(nbytes(source.qtype, source.shape[0]), 1))
        self._bands = shared_recent(bands, _BANDS_KEPT)
        self._key = object()  # not `self`, which the bands would then keep alive

    def __call__(self, piece: Piece) -> Bytes:
        return reader_of_rows(self.source.shape[0], self.source.qtype, self._rows)(piece)

    def _rows(self, first: int, stop: int) -> NDArray[Any]:
        height, width = self.source.shape[0], self._band_width
        out = np.empty((stop - first, height), self._element)
        for start in range(first - first % width, stop, width):
            band = self._bands.get((self._key, start), partial(self._load, start))
            columns = band[:, max(first - start, 0) : stop - start]
            _transpose_into(out[max(start - first, 0) :][: columns.shape[1]], columns)
        return out

    def _load(self, start: int) -> NDArray[Any]:
        source, (height, columns) = self.source, self.source.shape
        width = min(self._band_width, columns - start)
        if width == columns:
            return stored_rows(source, 0, height).view(self._element)
        band = np.empty((height, width), self._element)
        if nbytes(source.qtype, columns - width) > _GAP_WORTH_A_READ:
            for row in range(height):
                band[row] = source.read(Piece(row * columns + start, width)).view(self._element)
            return band
        step = max(1, _READ_BYTES // nbytes(source.qtype, columns))
        for top in range(0, height, step):
            rows = stored_rows(source, top, min(top + step, height)).view(self._element)
            band[top : top + step] = rows[:, start : start + width]
        return band

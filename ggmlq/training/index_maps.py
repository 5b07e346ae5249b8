"""Find where in the torch model each weight of the file comes from.

A family's conversion fuses, splits, transposes, reorders and scales. Rather than invert each of
those, run the real conversion on probes: tensors whose values are their own positions.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import BadValueError
from ..kernels.array_checks import Bytes, Floats
from ..kernels.pieces import Piece, row_bands
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType

Positions = NDArray[np.int64]

_DIGIT_BITS = 20  # float32 keeps these exactly, even after scaling
_ONES, _LOW_DIGIT, _HIGH_DIGIT = range(3)


@dataclass(frozen=True)
class IndexMap:
    """Where some rows of a file's tensor lie in one torch weight.

    The file's [rows[i], j] is `scale` times the flat weight's [starts[i] + steps[j]].
    """

    name: str  # the first that the torch weight has
    rows: Positions  # ascending
    starts: Positions
    steps: Positions
    scale: float

    def put_back(self, values: Floats, first_row: int, flat: torch.Tensor) -> None:
        """Copy consecutive rows of the file's tensor to their positions in the flat weight."""
        low, high = np.searchsorted(self.rows, [first_row, first_row + len(values)])
        if low == high:
            return
        if high - low < len(values):
            values = values[self.rows[low:high] - first_row]
        rows = torch.from_numpy(values if self.scale == 1 else values / np.float32(self.scale))
        rows, starts = rows.to(flat.device, flat.dtype), self.starts[low:high]
        down, across = _stride(starts), _stride(self.steps)
        if down and across:
            flat.as_strided(rows.shape, (down, across), int(starts[0])).copy_(rows)
        elif across == 1 and not (starts % rows.shape[1]).any() and len(flat) % rows.shape[1] == 0:
            flat.view(-1, rows.shape[1])[torch.from_numpy(starts // rows.shape[1])] = rows
        else:
            flat[torch.from_numpy(starts[:, None] + self.steps)] = rows


def _stride(positions: Positions) -> int | None:
    steps = np.diff(positions) if len(positions) > 1 else np.ones(1, np.int64)
    return int(steps[0]) if steps[0] > 0 and (steps == steps[0]).all() else None


def trace(
    weights: Mapping[str, torch.Tensor],
    convert: Callable[[list[LazyTensor]], LazyModel],
    indices: Iterable[int],
) -> dict[int, list[IndexMap]]:
    """Return the index maps of the converted model's tensors that have these indices."""
    first_names: dict[int, str] = {}
    for name, weight in weights.items():
        first_names.setdefault(id(weight), name)
    names = list(first_names.values())
    bases = np.cumsum([0, *(weights[name].numel() for name in names)])
    models = []
    for kind in (_ONES, _LOW_DIGIT, _HIGH_DIGIT):
        readers = {
            n: partial(_probe, kind, int(base)) for n, base in zip(names, bases, strict=False)
        }
        probes = [
            LazyTensor(name, tuple(weight.shape), QType.F32, readers[first_names[id(weight)]])
            for name, weight in weights.items()
        ]
        models.append(convert(probes))
    return {i: _index_maps([model.tensors[i] for model in models], names, bases) for i in indices}


def _probe(kind: int, base: int, piece: Piece) -> Bytes:
    if kind == _ONES:
        return np.ones(piece.size, np.float32).view(np.uint8)
    positions = np.arange(base + piece.start, base + piece.start + piece.size)
    digits = positions >> _DIGIT_BITS if kind == _HIGH_DIGIT else positions & (1 << _DIGIT_BITS) - 1
    return digits.astype(np.float32).view(np.uint8)


def _index_maps(probed: list[LazyTensor], names: list[str], bases: Positions) -> list[IndexMap]:
    ones, low, high = probed
    columns = ones.columns

    def row(tensor: LazyTensor, index: int) -> Floats:
        return tensor.read_floats(Piece(index * columns, columns))

    def first_column(tensor: LazyTensor) -> Floats:
        parts = row_bands((tensor.size // columns, columns), 1)
        return np.concatenate([tensor.read_floats(part)[::columns].copy() for part in parts])

    def positions(read: Callable[[LazyTensor], Floats]) -> Positions:
        digits = [np.rint(read(tensor) / scale).astype(np.int64) for tensor in (low, high)]
        return np.asarray(digits[0] + (digits[1] << _DIGIT_BITS))

    scale = float(row(ones, 0)[0])
    refusal = BadValueError(
        f"{ones.label} is computed from the model's weights, not just rearranged, so it cannot be "
        'trained as quantized; give it the type "keep" in a recipe.'
    )
    if scale == 0:
        raise refusal
    starts, maps = positions(first_column), []
    owners = np.searchsorted(bases, starts, side="right") - 1
    for owner in np.unique(owners):
        rows = np.flatnonzero(owners == owner)
        top, bottom = (positions(partial(row, index=int(index))) for index in rows[[0, -1]])
        inside = (
            0 <= owner < len(names) and bases[owner] <= top.min() <= top.max() < bases[owner + 1]
        )
        alike = np.array_equal(top - top[0], bottom - bottom[0])
        if not (inside and alike and (row(ones, int(rows[-1])) == scale).all()):
            raise refusal
        maps.append(IndexMap(names[owner], rows, starts[rows] - bases[owner], top - top[0], scale))
    return maps

"""Integer codes on an even grid, whoever packed them: as floats, and as GGML's blocks."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from ...files.safetensors import Entry
from ...kernels.array_checks import Bytes, Floats
from ...kernels.cpu import backend
from ...kernels.pieces import PIECE_WEIGHTS
from ...model.tensor import LazyTensor
from ...qtype import QType
from .codes import each_byte, joined_blocks, paired_halves
from .packed import Blocks, packed_tensor, whole

FloatRows = Callable[[int, int], Floats]

_BLOCK = 32
# By the bits of a code: the type with no offset, and the type with one.
_TYPES = {4: (QType.Q4_0, QType.Q4_1), 5: (QType.Q5_0, QType.Q5_1), 8: (QType.Q8_0, None)}
_ROUNDED_SCALES = {"F16": "", "BF16": "scales below 1e-5", "F32": "each group's scale"}
_LEAST_NORMAL_HALF = 2.0**-14


@dataclass
class IntegerWeights:
    """Each weight is scale * (code - zero), or scale * code + bias, by its row and its group.

    With neither zeros nor biases, the zero is the middle code. The functions give rows.
    """

    shape: tuple[int, ...]
    bits: int
    group_size: int
    scale_entry: Entry
    codes: Callable[[int, int], Bytes]
    scales: FloatRows
    zeros: FloatRows | None = None
    biases: FloatRows | None = None
    group_entry: Entry | None = None  # each column's group, as int32

    def tensor(self, scheme: str, name: str) -> LazyTensor:
        return packed_tensor(scheme, name, self.shape, self._floats, self._blocks)

    @property
    def _middle(self) -> int:
        return 1 << self.bits - 1

    @cached_property
    def _is_in_order(self) -> bool:
        if self.group_entry is None:
            return True
        groups = whole(self.group_entry).view("<i4")
        # These are placeholders: compressed-tensors has saved -1s, and GPTQ's tools have saved 0s.
        is_unset = (groups == -1).all() or not groups.any()
        return bool(is_unset or (groups == np.arange(len(groups)) // self.group_size).all())

    def _groups(self) -> NDArray[np.intp]:
        """Return each column's group."""
        if self.group_entry is None or self._is_in_order:
            return np.arange(self.shape[-1]) // self.group_size
        groups = whole(self.group_entry).view("<i4").astype(np.intp)
        if groups.min() < 0 or groups.max() * self.group_size >= self.shape[-1]:
            raise self.group_entry.error("names a group that has no scale; download it again")
        return groups

    def _floats(self, first: int, stop: int) -> Floats:
        columns = self.shape[-1]
        values = self.codes(first, stop)[:, :columns].astype(np.float32)
        spread: Callable[[Floats], Floats]
        if self._is_in_order and columns % self.group_size == 0:
            values = values.reshape(stop - first, -1, self.group_size)
            spread = partial(np.expand_dims, axis=2)
        else:
            spread = partial(_by_column, self._groups())
        zeros = self.zeros(first, stop) if self.zeros else None
        if zeros is not None and (zeros != self._middle).any():
            values -= spread(zeros)
        elif not self.biases:
            values -= self._middle
        values *= spread(self.scales(first, stop))
        if self.biases:
            values += spread(self.biases(first, stop))
        return values

    def _all_of(self, rows: FloatRows) -> Iterator[Floats]:
        height = math.prod(self.shape[:-1])
        step = max(PIECE_WEIGHTS * self.group_size // self.shape[-1] // 4, 1)
        return (rows(first, min(first + step, height)) for first in range(0, height, step))

    def _blocks(self) -> Blocks | None:
        if self.shape[-1] % _BLOCK or self.group_size % _BLOCK or not self._is_in_order:
            return None
        width = min(bits for bits in _TYPES if bits >= self.bits)
        zeros = self._all_of(self.zeros) if self.zeros else ()
        if not self.biases and all((part == self._middle).all() for part in zeros):
            rounded = _ROUNDED_SCALES[self.scale_entry.dtype]
            return Blocks(_TYPES[width][0], partial(self._block_rows, width, False), rounded)
        qtype = _TYPES[width][1]
        if qtype is None:
            return None
        # A bias is stored as the scales are, but a zero's product with one has more digits.
        rounded = _ROUNDED_SCALES[self.scale_entry.dtype] if self.biases else "each group's offset"
        if self.scale_entry.dtype == "F32":
            rounded = "each group's scale and offset"
        return Blocks(qtype, partial(self._block_rows, width, True), rounded)

    def _block_rows(self, width: int, has_offset: bool, first: int, stop: int) -> Bytes:
        columns, scales = self.shape[-1], self.scales(first, stop)
        codes = np.ascontiguousarray(self.codes(first, stop)[:, :columns]).reshape(-1, _BLOCK)
        numbers = [scales]
        if has_offset and self.biases:
            numbers.append(self.biases(first, stop))
        elif has_offset and self.zeros:
            with np.errstate(all="ignore"):
                numbers.append(-scales * self.zeros(first, stop))
        elif shift := ((0 if width == 8 else 1 << width - 1) - self._middle) % 256:
            codes = codes + np.uint8(shift)  # Q8_0's codes are signed
        halves = self._as_halves(np.stack(numbers, axis=2))
        heads = halves.view(f"u{2 * len(numbers)}").repeat(self.group_size // _BLOCK, axis=1)
        fields: list[NDArray[np.generic]] = [heads[:, : columns // _BLOCK]]
        if width == 5:
            fields.append(np.packbits(codes > 15, bitorder="little"))
            codes = (codes.view(np.uint64) & each_byte(15)).view(np.uint8)
        fields.append(codes if width == 8 else paired_halves(codes, _BLOCK))
        return joined_blocks(len(codes), *fields)

    def _as_halves(self, numbers: Floats) -> NDArray[np.float16]:
        """Round scales and offsets, and refuse those that float16 would spoil."""
        with np.errstate(all="ignore"):
            halves = numbers.astype("<f2")
        sizes = np.abs(numbers)
        if not np.isfinite(sizes.max()):
            raise self.scale_entry.error("holds a NaN or an infinity; download the model again")
        # Tiny scales lose digits, which matters only if the whole tensor is that small.
        is_tiny = sizes[..., 0].max() < _LEAST_NORMAL_HALF and (halves != numbers)[..., 0].any()
        if sizes.max() > np.finfo(np.float16).max or (is_tiny and self._is_all_tiny):
            raise self.scale_entry.error(
                "has scales that do not fit float16, as GGML's blocks need; choose BF16 or F32"
            )
        return halves

    @cached_property
    def _is_all_tiny(self) -> bool:
        # Below this, a scale would keep fewer digits than bfloat16 has.
        return all(np.abs(x).max() < _LEAST_NORMAL_HALF / 8 for x in self._all_of(self.scales))


def _by_column(groups: NDArray[np.intp], numbers: Floats) -> Floats:
    """Return `numbers[:, groups]`. Picking rows and transposing them takes a third of the time."""
    out = np.empty((len(numbers), len(groups)), np.float32)
    picked = np.ascontiguousarray(numbers.T).take(groups, axis=0)
    backend().transpose(picked.view(np.uint8), out.view(np.uint8), out.itemsize)
    return out


def group_size(columns: int, scales: Entry, groups: int, stated: list[object]) -> int:
    """Return how many columns share a scale. The last group may be short.

    The shapes mostly tell, and where they would allow two sizes, the settings' sizes decide.
    """
    if groups == 1:
        return columns

    def fitting(sizes: Iterable[object]) -> list[int]:
        return [n for n in sizes if type(n) is int and n > 0 and -(-columns // n) == groups]

    usual = {columns // groups, *(1 << n for n in range(columns.bit_length()))}
    sizes = set(fitting(stated) or fitting(usual))
    if len(sizes) != 1:
        raise scales.error(
            f"has {groups} groups for {columns} columns, which fits no one group_size of "
            "config.json; use the checkpoint's own config.json"
        )
    return sizes.pop()

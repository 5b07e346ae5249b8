"""A tensor as a checkpoint's file stores it, in safetensors' names for the types."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..encoding.array_checks import Bytes
from ..errors import BadValueError, printable, quoted
from .input_file import InputFile

_DTYPES_BY_BITS = {
    64: "F64 I64 U64 C64",
    32: "F32 I32 U32",
    16: "F16 BF16 I16 U16",
    8: "BOOL I8 U8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    6: "F6_E2M3 F6_E3M2",
    4: "F4",
}
BITS = {dtype: bits for bits, dtypes in _DTYPES_BY_BITS.items() for dtype in dtypes.split()}

_BYTES_WORTH_A_READ = 128 << 10  # reading this much costs about as much as one more step


@dataclass(frozen=True)
class Entry:
    file: InputFile
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # of the first element, from the start of the file
    nbytes: int
    strides: tuple[int, ...] | None = None  # in elements, unless they lie in order

    def error(self, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.file.path)}: tensor {quoted(self.name)} {problem}.")

    def read(self, start: int, count: int) -> Bytes:
        """Elements in row-major order."""
        size = BITS[self.dtype] // 8
        if self.strides is None:
            return self.file.read(self.offset + start * size, count * size)
        steps = [0 if n == 1 else s * size for n, s in zip(self.shape, self.strides, strict=True)]
        out = np.empty(count, f"u{size}")
        done = 0
        while done < count:
            corner = [int(index) for index in np.unravel_index(start + done, self.shape)]
            box = _largest_box(self.shape, corner, count - done)
            offset = self.offset + sum(i * step for i, step in zip(corner, steps, strict=True))
            _gather(self.file, offset, steps, out[done : done + math.prod(box)].reshape(box))
            done += math.prod(box)
        return out.view(np.uint8)


def _largest_box(shape: tuple[int, ...], corner: list[int], most: int) -> list[int]:
    """The shape of the longest run of elements from `corner` that is also a box."""
    box = [1] * len(shape)
    for axis in reversed(range(len(shape))):
        box[axis] = min(shape[axis] - corner[axis], most // math.prod(box))
        if box[axis] != shape[axis]:
            break
    return box


def _gather(file: InputFile, offset: int, steps: list[int], out: NDArray[Any]) -> None:
    """Halves the box until its bytes lie close enough together to be read at once."""
    reaches = [(extent - 1) * step for extent, step in zip(out.shape, steps, strict=True)]
    span = sum(reaches) + out.itemsize
    if span <= max(_BYTES_WORTH_A_READ, 4 * out.nbytes):
        out[...] = np.ndarray(out.shape, out.dtype, file.read(offset, span), strides=steps)
        return
    axis = reaches.index(max(reaches))
    half, before = out.shape[axis] // 2, (slice(None),) * axis
    _gather(file, offset, steps, out[(*before, slice(half))])
    _gather(file, offset + half * steps[axis], steps, out[(*before, slice(half, None))])

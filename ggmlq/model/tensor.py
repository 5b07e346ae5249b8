"""A tensor: what its header says, what it is to its model, and a way to read any piece of it."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from typing import NamedTuple

from ..errors import printable, quoted
from ..kernels.array_checks import Bytes, Floats
from ..kernels.codec import decode
from ..kernels.file_rows import LONGEST_ROW, FileRows
from ..kernels.pieces import Piece
from ..qtype import QType, nbytes

MAIN_STACK = "blk"

_LAYER_IN_NAME = re.compile(r"(?:^|[./])(?:blk\.|blocks\.|layers\.|h\.?)([0-9]{1,9})[./]")


class Role(StrEnum):
    OUTPUT = "output"
    EMBEDDING = "embedding"
    Q = "Q"
    K = "K"
    V = "V"
    QKV = "QKV"
    O = "O"  # noqa: E741
    UP = "up"
    GATE = "gate"
    DOWN = "down"
    OTHER = "other"


class Tags(NamedTuple):
    """What a tensor is to its model. It is set on opening, so nothing later parses a name.

    `enc.blk.3.attn_q.weight` is the part `attn_q.weight` of layer 3 in the stack `enc.blk`.
    """

    stack: str = ""  # empty outside the layers
    layer: int | None = None
    part: str = ""
    role: Role = Role.OTHER
    like: Role | None = None  # for a size target, where llama-quantize's mixtures give it no role
    kept: str | None = None  # why no preset or rule converts it
    locked: bool = False  # and `include` does not either
    native: bool = False  # trained in its quantized type, so no other type holds it better

    @property
    def block(self) -> int | None:
        """The layer's number if it is in the stack that llama.cpp counts, and otherwise None."""
        return self.layer if self.stack == MAIN_STACK else None


def position_of(name: str) -> Tags:
    """Return the stack, layer and part that a name spells, in any container's naming."""
    match = _LAYER_IN_NAME.search(name)
    if match is None:
        return Tags(part=name)
    return Tags(name[: match.start(1)].removesuffix("."), int(match[1]), name[match.end() :])


class ColumnChoice(NamedTuple):
    """The columns that pruning kept."""

    of: int  # how many there were
    kept: tuple[int, ...]


class Packing(NamedTuple):
    """How a tensor was quantized in its checkpoint. It stays so marked, whatever is done to it."""

    scheme: str
    parts: tuple[str, ...]  # the packed weights that were joined to make it
    rounded: str = ""  # what loses digits as its codes become blocks


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """All that is known of a tensor but its values. It can be pickled."""

    name: str
    shape: tuple[int, ...]  # NumPy's order
    qtype: QType
    _: KW_ONLY
    tags: Tags = field(default_factory=Tags)
    section: str | None = None  # in a Bark bundle, where names repeat
    shard: int = 0
    remote: bool = False  # only its header was fetched, and reading it is slow
    former_name: str | None = None  # before layers were renumbered; an imatrix knows this one
    former_columns: ColumnChoice | None = None  # before pruning; an imatrix may know those
    decoded_from: QType | None = None  # the stored type, if it was decoded to be changed
    packing: Packing | None = None
    least_type: QType | None = None  # a coarser type would round a merged adapter's change away
    checkpoint_names: tuple[str, ...] = ()  # of the checkpoint tensors it was made from
    checkpoint_columns: tuple[int, ...] | None = None  # where each was there, if they were moved

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def experts(self) -> int:
        """How many matrices are stacked in it."""
        return math.prod(self.shape[-3:-2])

    @property
    def nbytes(self) -> int:
        return nbytes(self.qtype, self.size)

    @property
    def label(self) -> str:
        return f"tensor {quoted(self.name)}" + (f" ({self.section})" if self.section else "")


@dataclass(frozen=True, eq=False)
class LazyTensor(TensorInfo):
    """A tensor whose values are read a piece at a time."""

    read: Callable[[Piece], Bytes]  # the stored bytes; safe to call from any thread

    def read_floats(self, piece: Piece | None = None) -> Floats:
        """Return a piece as flat float32, or else the whole tensor, which must be small."""
        return decode(self.read(piece or Piece(0, self.size)), self.qtype)

    @property
    def file_rows(self) -> FileRows | None:
        """The extension's shortcut to the rows, if `read` has one for this shape and type."""
        rows = self.read
        if not isinstance(rows, FileRows) or rows.gives is not self.qtype:
            return None
        fits = rows.columns in (None, self.columns) and 0 < self.columns <= LONGEST_ROW
        return rows if fits and self.columns % rows.stored.block_size == 0 else None

    def info(self) -> TensorInfo:
        return TensorInfo(**{key: value for key, value in vars(self).items() if key != "read"})


Tensors = dict[str, LazyTensor]


def listed(tensors: Sequence[TensorInfo], most: int = 3) -> str:
    """Return the first few tensors' names, for a message."""
    names = ", ".join(printable(tensor.name) for tensor in tensors[:most])
    return names + (f" and {len(tensors) - most} more" if len(tensors) > most else "")

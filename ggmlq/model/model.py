"""A model as the pipeline sees it: metadata, and tensors that hand out pieces on demand.

Renaming, fusing, merging an adapter and dropping layers each turn one LazyModel into another.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..encoding.array_checks import Bytes, Floats
from ..encoding.codec import decode
from ..encoding.pieces import Piece
from ..errors import quoted
from ..qtype import QType, nbytes

if TYPE_CHECKING:
    from ..containers.input_file import InputFile
    from ..containers.legacy import Section
    from .metadata import Value

_BLOCK_PREFIX = re.compile(r"blk\.([0-9]{1,9})\.")
_ANY_LAYER = re.compile(r"(?:^|[./])(?:blk\.|blocks\.|layers\.|h\.?)([0-9]{1,9})[./]")


@dataclass(frozen=True, eq=False)
class LazyTensor:
    name: str
    shape: tuple[int, ...]  # NumPy's order
    qtype: QType
    read: Callable[[Piece], Bytes]  # the stored bytes; safe to call from any thread
    section: str | None = None  # in a Bark bundle, where names repeat
    shard: int = 0
    former_name: str | None = None  # before layers were renumbered; an imatrix knows this one
    decoded_from: QType | None = None  # the stored type, if an adapter was merged into it
    checkpoint_names: tuple[str, ...] = ()  # of the checkpoint tensors it was made from

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def nbytes(self) -> int:
        return nbytes(self.qtype, self.size)

    @property
    def label(self) -> str:
        return f"tensor {quoted(self.name)}" + (f" ({self.section})" if self.section else "")

    def read_floats(self, piece: Piece | None = None) -> Floats:
        """Flat. Without a piece, the whole tensor: for vectors only."""
        return decode(self.read(piece or Piece(0, self.size)), self.qtype)


@dataclass(frozen=True, eq=False)
class LazyModel:
    path: str
    format: str  # "gguf", "safetensors", "checkpoint" or a legacy dialect
    tensors: list[LazyTensor]
    files: list["InputFile"]  # all that is read; they are closed together, and never overwritten
    metadata: dict[str, "Value"] = field(default_factory=dict)
    sections: list["Section"] = field(default_factory=list)  # if it is written as a legacy file
    shards: int = 1
    bare: bool = False  # tensor names follow no convention that is known here
    warnings: list[str] = field(default_factory=list)

    def setting(self, key: str, default: Any = None) -> Any:
        return self.metadata[key].decode() if key in self.metadata else default

    @property
    def architecture(self) -> str:
        return str(self.setting("general.architecture", ""))

    def close(self) -> None:
        for file in self.files:
            file.close()


def block_number(name: str) -> int | None:
    """The n of a GGUF name that starts with `blk.n.`."""
    match = _BLOCK_PREFIX.match(name)
    return int(match[1]) if match else None


def layer_number(name: str) -> int | None:
    """The layer in any container's naming."""
    match = _ANY_LAYER.search(name)
    return int(match[1]) if match else None

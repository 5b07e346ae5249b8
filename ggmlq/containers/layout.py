"""Where each byte of an output file goes."""

from dataclasses import dataclass, field

from ..model.model import LazyTensor
from ..qtype import QType

Typed = tuple[LazyTensor, QType]


@dataclass
class FileLayout:
    """What is neither fixed bytes nor a tensor is zero."""

    path: str
    size: int = 0
    fixed: list[tuple[int, bytes]] = field(default_factory=list)
    offsets: dict[LazyTensor, int] = field(default_factory=dict)

    def add_bytes(self, data: bytes) -> None:
        self.fixed.append((self.size, data))
        self.size += len(data)

    def add_tensor(self, tensor: LazyTensor, size: int) -> None:
        self.offsets[tensor] = self.size
        self.size += size

    def align(self, alignment: int) -> None:
        self.size += -self.size % alignment

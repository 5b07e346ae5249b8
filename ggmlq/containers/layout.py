"""Where each byte of an output file goes."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..encoding.array_checks import Bytes
from ..model.tensor import TensorInfo
from ..qtype import QType, nbytes


@dataclass
class OutputTensor:
    index: int  # among the model's tensors
    tensor: TensorInfo
    qtype: QType  # that it is written in

    @property
    def nbytes(self) -> int:
        return nbytes(self.qtype, self.tensor.size)


@dataclass
class FileLayout:
    """What is neither fixed bytes nor a tensor is zero."""

    path: str
    size: int = 0
    fixed: list[tuple[int, bytes]] = field(default_factory=list)
    offsets: dict[int, int] = field(default_factory=dict)  # by the tensor's index

    def add_bytes(self, data: bytes) -> None:
        self.fixed.append((self.size, data))
        self.size += len(data)

    def add_tensor(self, output: OutputTensor) -> None:
        self.offsets[output.index] = self.size
        self.size += output.nbytes

    def align(self, alignment: int) -> None:
        self.size += -self.size % alignment


class Writable(Protocol):
    @property
    def layout(self) -> FileLayout: ...

    def write(self, offset: int, data: bytes | Bytes) -> None: ...


class Place(NamedTuple):
    """Of a tensor."""

    file: Writable
    offset: int
    qtype: QType

    def offset_of(self, weight: int) -> int:
        return self.offset + nbytes(self.qtype, weight)

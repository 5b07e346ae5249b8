"""A model: metadata, and tensors that hand out pieces on demand.

Renaming, fusing, merging an adapter and dropping layers each turn one LazyModel into another.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple, Protocol

from ..errors import GgmlqError
from .metadata import Kind, Value
from .tensor import LazyTensor, Role


class Container(Enum):
    GGUF = "gguf"
    LEGACY = "bin"  # the values are the files' usual endings


class Section(NamedTuple):
    """The bytes in a legacy file before the tensors that have this name as their `section`."""

    name: str | None
    header: bytes
    ftype_at: int | None  # the offset of its ftype, or None if that is left as it is


class SourceFiles(Protocol):
    """The files that a model is read from, which are closed together and never overwritten."""

    @property
    def paths(self) -> list[str]: ...

    @property
    def nbytes(self) -> int: ...

    def check_unchanged(self) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True, eq=False)
class LazyModel:
    path: str
    format: str  # "gguf", "safetensors", "checkpoint" or a legacy dialect
    tensors: list[LazyTensor]
    files: SourceFiles
    metadata: dict[str, Value] = field(default_factory=dict)
    container: Container = Container.GGUF  # the kind of file that it is written as
    sections: Sequence[Section] = ()
    shards: int = 1
    bare: bool = False  # tensor names follow no convention that is known here
    refusal: GgmlqError | None = None  # why it can be read, but not converted
    gguf_refusal: GgmlqError | None = None  # why it can be written only as safetensors
    origin: object = None  # of a converted checkpoint: what writing one again needs
    # A packed source's weights are floats. This returns it with blocks of their very codes.
    in_own_codes: "Callable[[], LazyModel] | None" = None

    def setting(self, key: str, default: Any = None) -> Any:
        return self.metadata[key].decode() if key in self.metadata else default

    @property
    def architecture(self) -> str:
        return str(self.setting("general.architecture", ""))

    def count_setting(self, key: str, default: int = 0) -> int:
        """Return one of the architecture's integer keys, or the first layer's if it varies."""
        stored = self.metadata.get(f"{self.architecture}.{key}")
        value = stored.decode(1) if stored else default
        if isinstance(value, list) and value:
            value = value[0]
        return value if isinstance(value, int) else default

    def with_metadata(self, values: Mapping[str, Value]) -> "LazyModel":
        return replace(self, metadata={**self.metadata, **values})

    def with_counts(self, counts: Mapping[str, int]) -> "LazyModel":
        """Return the model with these of the architecture's integer keys set."""
        return self.with_metadata(
            {f"{self.architecture}.{key}": Value.of(Kind.U32, n) for key, n in counts.items()}
        )

    @property
    def blocks(self) -> set[int]:
        """The numbers of the layers that have tensors, in the main stack."""
        return {t.tags.block for t in self.tensors if t.tags.block is not None}

    @property
    def layer_count(self) -> int:
        return self.count_setting("block_count", max(self.blocks, default=-1) + 1)

    @property
    def tied(self) -> bool:
        """Whether it has no output matrix of its own."""
        return all(tensor.tags.role is not Role.OUTPUT for tensor in self.tensors)

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors)

    def close(self) -> None:
        self.files.close()

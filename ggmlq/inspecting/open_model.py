"""`open_model`, and the read-only view of a model that it gives."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..inputs import StrPath, as_path
from ..kernels.array_checks import stored_form
from ..kernels.pieces import pieces
from ..model.metadata import Value
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType, nbytes
from ..run.report import ByName
from ..source import SourceSpec


class Tensor:
    """A tensor of an open model. Its data is read only by `read` and `read_raw`."""

    def __init__(self, tensor: LazyTensor) -> None:
        self._tensor = tensor
        self.name: str = tensor.name
        self.shape: tuple[int, ...] = tensor.shape
        self.qtype: QType = tensor.qtype
        self.nbytes: int = tensor.nbytes
        self.section: str | None = tensor.section

    def read(self) -> NDArray[np.float32]:
        """Return the weights as float32."""
        out = np.empty(self._tensor.size, np.float32)
        for piece in pieces(self.shape):
            out[piece.start : piece.start + piece.size] = self._tensor.read_floats(piece)
        return out.reshape(self.shape)

    def read_raw(self) -> NDArray[Any]:
        """Return the stored bytes, shaped as `quantize_array` returns them."""
        out = np.empty(self.nbytes, np.uint8)
        for piece in pieces(self.shape):
            data = self._tensor.read(piece)
            out[nbytes(self.qtype, piece.start) :][: data.size] = data
        shape, dtype = stored_form(self.qtype, self.shape)
        return out.view(dtype).reshape(shape)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {self.shape} {self.qtype.name}>"


class _Metadata(Mapping[str, Any]):
    """A model's keys. Values are decoded on access, since a vocabulary is large."""

    def __init__(self, values: dict[str, Value]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        return self._values[key].decode()

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Model:
    """An open model: its `path`, `format`, `metadata` and `tensors`, by number or by name."""

    def __init__(self, model: LazyModel) -> None:
        self._model = model
        self.path: str = model.path
        self.format: str = model.format
        self.metadata: Mapping[str, Any] = _Metadata(model.metadata)
        self.tensors: ByName[Tensor] = ByName(map(Tensor, model.tensors))

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.path!r}: {self.format}, {len(self.tensors)} tensors>"


def open_model(path: StrPath) -> Model:
    """Open a model of any supported kind, reading and checking its header only."""
    return Model(SourceSpec(as_path(path, "path")).open(file_alone=True))

"""Looking at models without writing any: `open_model`, and comparing two tensor by tensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .inputs import StrPath, as_path
from .kernels.array_checks import stored_form
from .kernels.codec import Difference, difference
from .kernels.pieces import Piece, pieces
from .kernels.threads import run_jobs
from .model.metadata import Value
from .model.model import LazyModel
from .model.tensor import LazyTensor
from .qtype import QType, nbytes
from .remarks import advance
from .run.report import ByName, full_name
from .runtimes.weight_scales import with_scales_applied
from .source import SourceSpec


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


@dataclass(frozen=True)
class TensorDifference:
    name: str
    section: str | None
    shape: tuple[int, ...]
    original_qtype: QType
    qtype: QType
    relative_rmse: float
    max_error: float
    not_finite: int


@dataclass(frozen=True)
class ShapeMismatch:
    name: str
    original_shape: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Comparison:
    original: str
    quantized: str
    relative_rmse: float  # of the tensors whose type or values differ
    tensors: list[TensorDifference]  # worst first
    only_in_original: list[str]
    only_in_quantized: list[str]
    shape_mismatches: list[ShapeMismatch]


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop the leading dimensions of size 1, as ggml's writer does."""
    return _without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape


def compare_models(original: LazyModel, quantized: LazyModel, threads: int | None) -> Comparison:
    scaled = (with_scales_applied(model, model.tensors) for model in (original, quantized))
    first, second = ({full_name(t.name, t.section): t for t in m.tensors} for m in scaled)
    pairs: dict[LazyTensor, LazyTensor] = {}
    mismatches = []
    for name, a in first.items():
        if (b := second.get(name)) is None:
            continue
        if _without_leading_ones(a.shape) == _without_leading_ones(b.shape):
            pairs[a] = b
        else:
            mismatches.append(ShapeMismatch(name, a.shape, b.shape))

    done, weights = 0, sum(a.size for a in pairs)

    def work(job: tuple[LazyTensor, Piece]) -> tuple[LazyTensor, Piece, Difference]:
        a, piece = job
        return a, piece, difference(a.read(piece), a.qtype, pairs[a].read(piece), pairs[a].qtype)

    def collect(result: tuple[LazyTensor, Piece, Difference]) -> None:
        nonlocal done
        a, piece, found = result
        sums[a].add(found)
        done += piece.size
        advance("comparing", done, weights)

    sums, overall = {a: Difference() for a in pairs}, Difference()
    jobs = ((a, piece) for a in pairs for piece in pieces(a.shape))
    run_jobs(work, jobs, threads, collect)
    rows = []
    for a, total in sums.items():
        before, after = (t.decoded_from or t.qtype for t in (a, pairs[a]))
        if total.noise or before is not after:
            overall.add(total)
        errors = total.relative_rmse, total.max_error, total.not_finite
        rows.append(TensorDifference(a.name, a.section, a.shape, before, after, *errors))
    return Comparison(
        original.path,
        quantized.path,
        overall.relative_rmse,
        sorted(rows, key=lambda row: (not row.not_finite, -row.relative_rmse)),
        [name for name in first if name not in second],
        [name for name in second if name not in first],
        mismatches,
    )

"""Importance matrices, in GGUF form and in the legacy form. Entries are read when needed.

A calibration file is an imatrix in GGUF form that also holds correlations and sensitivities.
docs/file-formats.md describes it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import quoted
from ..kernels.array_checks import Floats
from ..model.metadata import Kind, Value
from ..model.naming import last_name
from ..model.tensor import LazyTensor, TensorInfo
from ..qtype import QType
from .folder import refuse_impostors
from .gguf import MAGIC, lay_out_file, read_one_file
from .input_file import MAX_NAME_BYTES, MAX_TENSORS, Cursor, InputFile
from .output_file import FileLayout, OutputTensor, writing

VERSION = 1
MAX_RANK = 512
_MAX_FACTOR_VALUES = 1 << 26
_MAX_ENTRY_VALUES = 1 << 26

_VERSION_KEY = "ggmlq.calibration.version"
_CORRELATIONS = "ggmlq.correlations"
_SENSITIVITIES = "ggmlq.sensitivities"


@dataclass(frozen=True)
class Imatrix:
    """An open imatrix. Each entry gives its columns' mean squared activations.

    They are flat, and zero for an expert that was never used.
    """

    file: InputFile
    entries: dict[str, Callable[[], Floats]]
    dataset: str | None
    chunks: int
    # Only a calibration file has these.
    correlations: dict[str, LazyTensor] = field(default_factory=dict)
    sensitivities: dict[str, float] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return self.file.path


@dataclass(frozen=True)
class MeasuredInput:
    """The statistics of one input, which several matrices may share."""

    matrices: tuple[str, ...]  # all that multiply this input
    sums: NDArray[np.float32]  # of squares: (experts, columns)
    counts: NDArray[np.float32]  # of tokens: (experts,)
    correlations: NDArray[np.float16] | None  # (columns, rank)
    importance: NDArray[np.float32] | None = None  # (columns,), if tokens count unequally


@dataclass(frozen=True)
class Calibration:
    inputs: Sequence[MeasuredInput]
    sensitivities: Mapping[str, float]
    datasets: Sequence[str]
    chunks: int
    chunk_size: int

    @property
    def tokens(self) -> int:
        return self.chunks * self.chunk_size


def _arrays_of(calibration: Calibration) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield the file's tensors one by one, since the inputs may be read from the disk."""
    for number, measured in enumerate(calibration.inputs):
        for name in measured.matrices:
            yield f"{name}.in_sum2", measured.sums
            yield f"{name}.counts", measured.counts[:, None]
        if measured.correlations is not None:
            yield f"correlations.{number}", measured.correlations
            if measured.importance is not None:
                yield f"importance.{number}", measured.importance


def lay_out_calibration(path: str, calibration: Calibration) -> FileLayout:
    factor_numbers = {
        name: number
        for number, measured in enumerate(calibration.inputs)
        if measured.correlations is not None
        for name in measured.matrices
    }
    names = [last_name(path) for path in calibration.datasets]  # the file may be published
    metadata = {
        "general.type": Value.of(Kind.STRING, "imatrix"),
        "imatrix.datasets": Value.array(Kind.STRING, names),
        "imatrix.chunk_count": Value.of(Kind.U32, calibration.chunks),
        "imatrix.chunk_size": Value.of(Kind.U32, calibration.chunk_size),
        _VERSION_KEY: Value.of(Kind.U32, VERSION),
        **_table_keys(_CORRELATIONS, Kind.U32, factor_numbers),
        **_table_keys(_SENSITIVITIES, Kind.F32, calibration.sensitivities),
    }
    tensors = []
    for index, (name, array) in enumerate(_arrays_of(calibration)):
        qtype = QType.F16 if array.dtype == np.float16 else QType.F32
        tensors.append(OutputTensor(index, TensorInfo(name, array.shape, qtype), qtype))
    return lay_out_file(path, metadata, tensors)


def write_calibration(layout: FileLayout, calibration: Calibration, *, force: bool) -> None:
    with writing([layout], force=force) as [file]:
        for index, (_, array) in enumerate(_arrays_of(calibration)):
            file.write(layout.offsets[index], array.tobytes())


def _table_keys(table: str, kind: Kind, values: Mapping[str, float]) -> dict[str, Value]:
    return {
        f"{table}.matrices": Value.array(Kind.STRING, list(values)),
        f"{table}.values": Value.array(kind, list(values.values())),
    }


def read_imatrix(file: InputFile) -> Imatrix:
    if file.head(4) == MAGIC:
        return _read_gguf_form(file)
    refuse_impostors(file)
    return _read_legacy_form(file)


def _read_gguf_form(file: InputFile) -> Imatrix:
    metadata, tensors = read_one_file(file)
    sums, counts = (
        {t.name.removesuffix(suffix): t for t in tensors if t.name.endswith(suffix)}
        for suffix in (".in_sum2", ".counts")
    )
    if not sums:
        raise file.error(
            "is a GGUF file but not an imatrix; make one with `ggmlq calibrate` or llama-imatrix"
        )
    for name in sorted(sums.keys() ^ counts.keys()):
        raise file.error(f"is corrupt: {quoted(name)} has only one of .in_sum2 and .counts")
    for name, total in sums.items():
        experts = counts[name].size
        sized = 0 < experts <= total.size <= _MAX_ENTRY_VALUES and total.size % experts == 0
        if not (sized and total.qtype is counts[name].qtype is QType.F32):
            raise file.error(f"is corrupt: the sums and counts of {quoted(name)} do not agree")
    datasets, chunks = metadata.get("imatrix.datasets"), metadata.get("imatrix.chunk_count")
    names = datasets.decode(1) if datasets and datasets.kind is Kind.ARRAY else []
    imatrix = Imatrix(
        file,
        {name: partial(_means, sums[name], counts[name]) for name in sums},
        str(names[0]) if names else None,
        chunks.decode() if chunks and chunks.kind is Kind.U32 else 0,
    )
    if _VERSION_KEY in metadata:
        shapes = {name: (n.size, sums[name].size // n.size) for name, n in counts.items()}
        _read_calibration(imatrix, metadata, tensors, shapes)
    return imatrix


def _read_calibration(
    imatrix: Imatrix,
    metadata: Mapping[str, Value],
    tensors: Sequence[LazyTensor],
    shapes: Mapping[str, tuple[int, int]],
) -> None:
    """Add what only a calibration file has. `shapes` has each entry's experts and columns."""
    file = imatrix.file
    version = metadata[_VERSION_KEY]
    if version.kind is not Kind.U32 or version.decode() == 0:
        raise file.error(f"is corrupt: {_VERSION_KEY} is not a version")
    if version.decode() > VERSION:
        raise file.error(
            f"is a calibration file of version {version.decode()}, and this ggmlq reads only "
            f"version {VERSION}; upgrade ggmlq"
        )

    by_name = {tensor.name: tensor for tensor in tensors}
    for name, number in _read_table(file, metadata, _CORRELATIONS, Kind.U32).items():
        factor = by_name.get(f"correlations.{number}")
        if factor is None or name not in shapes:
            raise file.error(f"is corrupt: {quoted(name)} lacks its correlations or its sums")
        experts, columns = shapes[name]
        if factor.qtype is not QType.F16 or factor.shape[:-1] != (columns,):
            raise file.error(
                f"is corrupt: the correlations of {quoted(name)} must be F16 with {columns} "
                f"rows, not {factor.qtype.name} of shape {factor.shape}"
            )
        if not 0 < factor.columns <= MAX_RANK or factor.size > _MAX_FACTOR_VALUES:
            raise file.error(
                f"has correlations of shape {factor.shape} for {quoted(name)}; the limits are a "
                f"rank of 1 to {MAX_RANK} and {_MAX_FACTOR_VALUES} values"
            )
        imatrix.correlations[name] = factor
        if (weighted := by_name.get(f"importance.{number}")) is not None:
            if (weighted.qtype, weighted.shape, experts) != (QType.F32, (columns,), 1):
                raise file.error(
                    f"is corrupt: importance.{number} must be F32 of shape ({columns},), and "
                    f"{quoted(name)} a single matrix"
                )
            imatrix.entries[name] = weighted.read_floats  # in place of the plain means

    for name, value in _read_table(file, metadata, _SENSITIVITIES, Kind.F32).items():
        if not 0 < value < math.inf:
            raise file.error(f"is corrupt: the sensitivity of {quoted(name)} is {value}")
        imatrix.sensitivities[name] = value


def _read_table(
    file: InputFile, metadata: Mapping[str, Value], table: str, kind: Kind
) -> dict[str, Any]:
    def read_array(key: str, element: Kind) -> list[Any]:
        value = metadata.get(key)
        if value is None or value.kind is not Kind.ARRAY or value.array_head[0] is not element:
            raise file.error(f"is corrupt: {key} must be an array of {element.name}")
        return list(value.decode())

    names = read_array(f"{table}.matrices", Kind.STRING)
    values = read_array(f"{table}.values", kind)
    if not len(names) == len(set(names)) == len(values):
        raise file.error(f"is corrupt: {table} must give one value for each matrix")
    return dict(zip(names, values, strict=True))


def _means(sums: LazyTensor, counts: LazyTensor) -> Floats:
    rows = counts.read_floats()[:, None]
    with np.errstate(all="ignore"):
        means = sums.read_floats().reshape(len(rows), -1) / rows
    return np.where(rows == 0, np.float32(0), means).ravel()


def _read_legacy_form(file: InputFile) -> Imatrix:
    cursor = Cursor(file)
    count, first_name_length = cursor.unpack("2i")
    if not (0 < count <= MAX_TENSORS and 0 < first_name_length <= MAX_NAME_BYTES):
        raise file.error("is not an imatrix; make one with `ggmlq calibrate` or llama-imatrix")
    cursor.position = 4

    def means(offset: int, size: int, calls: int) -> Floats:
        with np.errstate(all="ignore"):
            return file.read(offset, 4 * size).view(np.float32) / np.float32(max(calls, 1))

    entries: dict[str, Callable[[], Floats]] = {}
    for _ in range(count):
        name = cursor.name(cursor.unpack("i")[0])
        calls, size = cursor.unpack("2i")
        cursor.bounded(size, _MAX_ENTRY_VALUES, f"the length of the entry {quoted(name)}")
        offset = cursor.skip(4 * size, f"the entry {quoted(name)}")
        entries[name] = partial(means, offset, size, calls)
    if cursor.position == file.size:
        return Imatrix(file, entries, None, 0)
    chunks, length = cursor.unpack("2i", "the trailer")
    return Imatrix(file, entries, cursor.name(length) or None, chunks)

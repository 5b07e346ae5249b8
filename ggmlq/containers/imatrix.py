"""Importance matrices, in GGUF form and in the legacy form. Entries are read when needed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..encoding.array_checks import Floats
from ..errors import quoted
from ..model.metadata import Kind
from ..model.tensor import LazyTensor
from ..qtype import QType
from .gguf_reader import MAGIC, read_one_file
from .input_file import MAX_NAME_BYTES, MAX_TENSORS, Cursor, InputFile
from .recognise import refuse_impostors

MAX_ENTRY_VALUES = 1 << 26


@dataclass(frozen=True)
class Imatrix:
    """An entry gives each column's mean squared activation, flat; zeros for an unused expert."""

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


def read_imatrix(file: InputFile) -> Imatrix:
    if file.head(4) == MAGIC:
        return _read_gguf_form(file)
    refuse_impostors(file)
    return _read_legacy_form(file)


def _read_gguf_form(file: InputFile) -> Imatrix:
    from .calibration import read_additions  # late, since most runs have no imatrix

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
        sized = 0 < experts <= total.size <= MAX_ENTRY_VALUES and total.size % experts == 0
        if not (sized and total.qtype is counts[name].qtype is QType.F32):
            raise file.error(f"is corrupt: the sums and counts of {quoted(name)} do not agree")
    shapes = {name: (n.size, sums[name].size // n.size) for name, n in counts.items()}
    additions = read_additions(file, metadata, tensors, shapes)
    entries: dict[str, Callable[[], Floats]] = {
        name: partial(_means, sums[name], counts[name]) for name in sums
    }
    entries.update({name: tensor.read_floats for name, tensor in additions.importance.items()})
    datasets, chunks = metadata.get("imatrix.datasets"), metadata.get("imatrix.chunk_count")
    names = datasets.decode(1) if datasets and datasets.kind is Kind.ARRAY else []
    return Imatrix(
        file,
        entries,
        str(names[0]) if names else None,
        chunks.decode() if chunks and chunks.kind is Kind.U32 else 0,
        additions.correlations,
        additions.sensitivities,
    )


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
        cursor.bounded(size, MAX_ENTRY_VALUES, f"the length of the entry {quoted(name)}")
        offset = cursor.skip(4 * size, f"the entry {quoted(name)}")
        entries[name] = partial(means, offset, size, calls)
    if cursor.position == file.size:
        return Imatrix(file, entries, None, 0)
    chunks, length = cursor.unpack("2i", "the trailer")
    return Imatrix(file, entries, cursor.name(length) or None, chunks)

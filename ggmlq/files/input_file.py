"""Reading a file at any offset, parsing headers within its bounds, and telling if it changed."""

import hashlib
import os
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import BadValueError, printable
from ..inputs import StrPath
from ..kernels._kernels import skip_strings
from ..kernels.array_checks import Bytes
from ..kernels.file_rows import FileRows
from ..kernels.pieces import Piece
from ..model.model import LazyModel
from ..qtype import COPY_ONLY, QType, nbytes
from .descriptors import Descriptor, DescriptorBudget

# Far above any real model's, and low enough that a corrupt header costs little.
_MAX_HEADER_BYTES = 256 << 20
MAX_TENSORS = 1 << 18
MAX_KEYS = 1 << 16
MAX_NAME_BYTES = 65535
_MAX_STRINGS = 1 << 23
MAX_RANK = 8
_MAX_ELEMENTS = 1 << 48

_SAMPLES, _SAMPLE_BYTES = 16, 4096


def quick_stamp(file: str | int) -> list[int]:
    """Return a file's size and time of change as JSON keeps them, or [] if it is absent."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return []
    return [status.st_size, status.st_mtime_ns]


def checksum(path: str) -> str:
    """Return the SHA-256 of a whole file, which tells a copy of it where the time cannot."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _check_stamp(path: str, now: list[int], before: list[int] | None) -> None:
    if now and before and now != before:
        raise BadValueError(
            f"{printable(path)} changed while it was being read; run again when it is complete."
        )


def _open(path: str, stamp: list[int] | None = None) -> int:
    with open(path, "rb", buffering=0) as file:
        _check_stamp(path, quick_stamp(file.fileno()), stamp)
        return os.dup(file.fileno())


class InputFile:
    """A file that any thread may read at any offset.

    It is never memory-mapped: mapped pages count as memory, and crash when a file shrinks.
    """

    is_local = True
    commit: str | None = None  # of a file from the Hub

    def __init__(self, path: StrPath, budget: DescriptorBudget | None = None) -> None:
        self.path = os.fspath(path)
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise self.error("is not a regular file; a model cannot be read from a pipe or folder")
        number = _open(self.path)
        self.size, self.modified = self._stamp = quick_stamp(number)
        self._real_path = os.path.realpath(path)
        reopen = partial(_open, self._real_path, self._stamp)
        self._descriptor = Descriptor(number, reopen, budget or DescriptorBudget())
        self._lock = threading.Lock()

    def close(self) -> None:
        self._descriptor.close()

    def check_unchanged(self) -> None:
        """Refuse a file that has changed. One that was deleted while open was still read whole."""
        if self.is_local and not self._descriptor.closed:
            _check_stamp(self.path, quick_stamp(self._real_path), self._stamp)

    def error(self, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.path)} {problem}.")

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise BadValueError(
                f"{printable(self.path)} is cut off or corrupt: {what} needs at least {end} bytes, "
                f"and the file has {self.size}. Download or copy it again."
            )

    def read_into(self, offset: int, out: memoryview) -> None:
        if self._descriptor.closed:
            raise self.error("is closed; read its tensors inside the `with` block")
        while out.nbytes:
            count = self._descriptor.call(self._read_some, offset, out[: 1 << 30])
            if count == 0:
                raise self.error("shrank while it was being read; run again when it is complete")
            offset, out = offset + count, out[count:]

    def _read_some(self, number: int, offset: int, out: memoryview) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(number, [out], offset)
        with self._lock, open(number, "rb", buffering=0, closefd=False) as file:
            file.seek(offset)
            return file.readinto(out) or 0

    def read(self, offset: int, count: int) -> Bytes:
        data = np.empty(count, np.uint8)
        self.read_into(offset, data.data)
        return data

    def head(self, count: int) -> bytes:
        return self.read(0, min(count, self.size)).tobytes()

    def tensor_reader(self, offset: int, qtype: QType) -> Callable[[Piece], Bytes]:
        def read(piece: Piece) -> Bytes:
            return self.read(offset + nbytes(qtype, piece.start), nbytes(qtype, piece.size))

        if self.is_local and qtype not in COPY_ONLY and hasattr(os, "preadv"):
            return FileRows(read, self._descriptor.call, offset, qtype, qtype)
        return read


class InputFiles:
    """The open files of one source, which are closed together."""

    def __init__(self, *, headers_only: bool = False, stream: bool = False) -> None:
        self.headers_only = headers_only  # so weights are not worth downloading
        self.stream = stream  # weights on the Hub are fetched as they are read
        self.commits: dict[str, str] = {}  # by the address of a revision on the Hub
        self._files: list[InputFile] = []
        self._budget = DescriptorBudget()

    def __iter__(self) -> Iterator[InputFile]:
        return iter(self._files)

    def open(self, path: StrPath) -> InputFile:
        return self.add(InputFile(path, self._budget))

    def add(self, file: InputFile) -> InputFile:
        self._files.append(file)
        return file

    def forget(self, file: InputFile) -> None:
        file.close()
        self._files.remove(file)

    @property
    def paths(self) -> list[str]:
        return [file.path for file in self._files if file.is_local]

    @property
    def nbytes(self) -> int:
        sizes = {file.path: file.size for file in self._files}  # some are opened twice
        return sum(sizes.values())

    def check_unchanged(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def close(self) -> None:
        for file in self._files:
            file.close()


class Cursor:
    """A position in a header. Each length is checked against the file before it is used."""

    def __init__(self, file: InputFile, position: int = 0) -> None:
        self.file, self.position = file, position
        self._window, self._window_start = b"", 0
        self._budget = _MAX_HEADER_BYTES

    def _load(self, count: int, what: str, ahead: int = 4096) -> int:
        """Have `count` bytes in the window, and return where they start in it."""
        at = self.position - self._window_start
        if at < 0 or at + count > len(self._window):
            self.file.require(self.position + count, what)
            size = min(max(count, ahead), self.file.size - self.position)
            self._window = self.file.read(self.position, size).tobytes()
            self._window_start, at = self.position, 0
        return at

    def _check_span(self, start: int, count: int, what: str) -> None:
        self.file.require(start + count, what)
        if count > self._budget:
            raise self.file.error(f"has a header over the limit of {_MAX_HEADER_BYTES >> 20} MiB")

    def take(self, count: int, what: str = "the header") -> bytes:
        self._check_span(self.position, count, what)
        self._budget -= count
        at = self._load(count, what)
        self.position += count
        return self._window[at : at + count]

    def unpack(self, layout: str, what: str = "the header") -> tuple[Any, ...]:
        return struct.unpack("<" + layout, self.take(struct.calcsize("<" + layout), what))

    def bounded(self, value: int, limit: int, what: str) -> int:
        if not 0 <= value <= limit:
            raise self.file.error(f"is corrupt: {what} is {value}, and the limit is {limit}")
        return value

    def name(self, length: int) -> str:
        """Read a name. Bytes that are not UTF-8 survive the trip back through `encode_name`."""
        data = self.take(self.bounded(length, MAX_NAME_BYTES, "a name's length"))
        return data.decode("utf-8", "surrogateescape")

    def skip(self, count: int, what: str) -> int:
        """Skip some bytes, and return their offset."""
        self.file.require(self.position + count, what)
        self.position += count
        return self.position - count

    def take_strings(self, count: int, width: int, what: str) -> bytes:
        """Return the raw bytes of `count` strings, each after a length of `width` bytes."""
        start = self.position
        self.bounded(count, _MAX_STRINGS, f"the length of {what}")
        while count:
            self._check_span(start, self.position - start + count * width, what)
            at = self._load(width, what, ahead=1 << 20)
            at, count = skip_strings(self._window, at, count, width)
            self.position = self._window_start + at
        size, self.position = self.position - start, start
        return self.take(size, what)

    def check_shape(self, shape: tuple[int, ...], qtype: QType, label: str) -> int:
        """Refuse a shape that no tensor can have, and return the size of its data in bytes."""
        elements = 1
        for extent in shape:  # zeros aside, so that an empty tensor's shape is sane too
            elements *= self.bounded(extent, _MAX_ELEMENTS, f"a dimension of {label}") or 1
        self.bounded(elements, _MAX_ELEMENTS, f"the element count of {label}")
        if (shape[-1] if shape else 1) % qtype.block_size:
            raise self.file.error(
                f"is corrupt: {label} has shape {shape}, which is not whole {qtype.name} blocks"
            )
        return 0 if 0 in shape else nbytes(qtype, elements)


class Stamp(NamedTuple):
    """What tells a file from another in a later run or on another machine, at little cost.

    Resume states hold digests of its repr, so its name and fields are part of their format.
    """

    name: str
    size: int
    version: str  # the Hub's commit, or the time of the last change
    sample: str = ""  # a digest of some bytes, since tools may set that time


def _stamp(file: InputFile) -> Stamp:
    if file.commit is not None:
        return Stamp(os.path.basename(file.path).partition("@")[0], file.size, file.commit)
    digest = hashlib.sha256()
    with closing(InputFile(file.path)) as reader:  # `file` may be closed
        count = min(reader.size, _SAMPLE_BYTES)
        for number in range(_SAMPLES + 1):
            digest.update(reader.read((reader.size - count) * number // _SAMPLES, count).data)
    return Stamp(os.path.basename(file.path), file.size, str(file.modified), digest.hexdigest())


def file_stamp(path: str) -> Stamp:
    with closing(InputFile(path)) as file:
        return _stamp(file)


def source_stamps(source: LazyModel) -> list[Stamp]:
    assert isinstance(source.files, InputFiles)
    return sorted({_stamp(file) for file in source.files})

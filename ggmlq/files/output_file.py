"""Where each byte of an output file goes.

Destinations that end up complete or untouched: temporary file, fsync, rename.
"""

import os
import signal
import stat
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NamedTuple, Protocol

from ..kernels.array_checks import Bytes
from ..model.tensor import TensorInfo
from ..qtype import QType, nbytes
from .descriptors import Descriptor, DescriptorBudget
from .scratch import marked_as_live, remove_leftovers, temporary_names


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


class TensorSlot(NamedTuple):
    """Of a tensor."""

    file: Writable
    offset: int
    qtype: QType

    def offset_of(self, weight: int) -> int:
        return self.offset + nbytes(self.qtype, weight)


# Windows sizes a file by writing zeros, and so would write all of it twice.
_SIZED_FIRST = sys.platform != "win32"
_WRITE_BACK_BYTES = 16 << 20


class OutputFile:
    def __init__(
        self, layout: FileLayout, temporary: str, budget: DescriptorBudget, *, kept: bool = False
    ) -> None:
        self.layout, self.temporary = layout, temporary
        self.kept = kept  # so an earlier run may have begun it, and a later one may finish it
        self.path = os.path.realpath(layout.path)  # a link keeps pointing at the model
        self._budget = budget
        self._descriptor: Descriptor | None = None
        self._lock = threading.Lock()
        self._written_back = 0
        self._unsynced = True

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._name(error)
            raise

    def _name(self, error: OSError) -> None:
        if error.errno is not None:
            error.filename = self.layout.path

    def create(self) -> None:
        flags = os.O_WRONLY | getattr(os, "O_BINARY", 0)
        only_new = 0 if self.kept else os.O_EXCL
        with self.naming_errors():
            if self.kept:
                self._take_older_mode(stat.S_IRUSR | stat.S_IWUSR)
            number = os.open(self.temporary, flags | os.O_CREAT | only_new, 0o666)
            reopen = partial(os.open, self.temporary, flags)
            self._descriptor = Descriptor(number, reopen, self._budget)
            self._take_older_mode(stat.S_IRUSR | stat.S_IWUSR)
            if _SIZED_FIRST or self.kept:  # which finds a file system's limit before any work
                self._descriptor.call(os.ftruncate, self.layout.size)

    def write(self, offset: int, data: bytes | Bytes) -> None:
        """From any thread."""
        assert self._descriptor is not None
        try:
            self._descriptor.call(self._write, offset, data)
            self._unsynced = True
        except OSError as error:
            self._name(error)
            raise

    def _write(self, number: int, offset: int, rest: Any) -> None:
        """`rest` is bytes, or a flat array of them."""
        while len(rest):
            if hasattr(os, "pwrite"):
                count = os.pwrite(number, rest, offset)
            else:
                with self._lock:
                    os.lseek(number, offset, os.SEEK_SET)
                    count = os.write(number, rest)
            offset, rest = offset + count, rest[count:] if count < len(rest) else b""
        self._write_back(number, offset)

    def _write_back(self, number: int, offset: int) -> None:
        if offset - self._written_back >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on what is new, so that the final sync has little left. It also
            # frees the pages that the disk has finished, which cost less to reuse than fresh ones.
            self._written_back = offset
            with suppress(OSError):
                os.posix_fadvise(number, 0, offset, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        """Every `write` that has returned is then on the disk."""
        assert self._descriptor is not None
        if self._unsynced:
            self._unsynced = False
            try:
                with self.naming_errors():
                    self._descriptor.call(os.fsync)
            except BaseException:
                self._unsynced = True
                raise

    def finish(self) -> None:
        """The headers come last, since some systems fill all before a write with zeros."""
        assert self._descriptor is not None
        for offset, data in self.layout.fixed:
            self.write(offset, data)
        with self.naming_errors():
            self._descriptor.call(self._sync)
            self._descriptor.close()

    def _sync(self, number: int) -> None:
        if os.fstat(number).st_size < self.layout.size:  # it ends in padding
            self._write(number, self.layout.size - 1, b"\0")
        self._take_older_mode()
        os.fsync(number)

    def discard(self) -> None:
        with suppress(OSError):
            if self._descriptor is not None:
                self._descriptor.close()
        if not self.kept:
            with suppress(OSError):
                os.unlink(self.temporary)

    def _take_older_mode(self, extra_bits: int = 0) -> None:
        with suppress(OSError):  # there may be no older file, or no permissions to keep
            os.chmod(self.temporary, stat.S_IMODE(os.stat(self.path).st_mode) | extra_bits)


@contextmanager
def writing(
    layouts: Sequence[FileLayout], kept: Mapping[str, str] | None = None
) -> Iterator[list[OutputFile]]:
    """The files take their names when the block ends without an error.

    `kept` gives some paths a temporary file of the caller's, which an error does not remove.
    """
    kept = kept or {}
    budget, names = DescriptorBudget(), temporary_names([os.path.realpath(x.path) for x in layouts])
    files = [
        OutputFile(layout, kept.get(layout.path, name), budget, kept=layout.path in kept)
        for layout, name in zip(layouts, names, strict=True)
    ]
    # The first to be made and the last to be renamed show, between them, that the run is alive.
    first_in_folder = {os.path.dirname(file.path): file for file in reversed(files)}
    last_in_folder = {os.path.dirname(file.path): file for file in files}
    with _cleanup_before_termination(), ExitStack() as marks:
        try:
            for file in first_in_folder.values():
                remove_leftovers(file.path)
            for file in files:
                file.create()
                if file in (*first_in_folder.values(), *last_in_folder.values()):
                    marks.enter_context(marked_as_live(file.temporary))
            yield files
            for file in files:
                file.finish()
            if files:
                _rename_all(files)
        finally:
            for file in files:
                file.discard()


def save_bytes(path: str, data: bytes) -> None:
    layout = FileLayout(path)
    layout.add_bytes(data)
    with writing([layout]):
        pass


def _keep_aside(path: str, backup: str) -> None:
    """A second link leaves the older file in place too, should the process be killed."""
    try:
        os.link(path, backup)
    except OSError:
        os.replace(path, backup)


def _rename_all(files: Sequence[OutputFile]) -> None:
    """The last rename commits. Until then, older files are kept aside so they can come back."""
    backups = {file: file.temporary.removesuffix("tmp") + "old" for file in files[:-1]}
    try:
        for file in files:
            with file.naming_errors():
                if file in backups and os.path.exists(file.path):
                    _keep_aside(file.path, backups[file])
                os.replace(file.temporary, file.path)
    finally:
        committed = not os.path.exists(files[-1].temporary)
        for file, backup in backups.items():
            with suppress(OSError):
                if not committed and os.path.exists(backup):
                    os.replace(backup, file.path)  # does nothing if they are links to one file
                elif not committed and not os.path.exists(file.temporary):
                    os.unlink(file.path)
                os.unlink(backup)
    for folder in {os.path.dirname(file.path) for file in files}:
        sync_folder(folder)


def sync_folder(folder: str) -> None:
    with suppress(OSError):  # Windows, and some file systems, cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _Terminated(BaseException):
    pass


@contextmanager
def _cleanup_before_termination() -> Iterator[None]:
    """Signals that would end the process at once still do, after the block has unwound."""
    caught: list[int] = []

    def unwind(number: int, frame: FrameType | None) -> None:
        caught.append(number)
        if len(caught) == 1:
            raise _Terminated

    in_main = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [n for n in numbers if in_main and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, unwind)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if caught:
            signal.raise_signal(caught[0])
            raise SystemExit(128 + caught[0])  # process 1 of a container ignores the default

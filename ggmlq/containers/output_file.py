"""Destinations that end up complete or untouched: temporary file, fsync, rename."""

import os
import signal
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType

from ..encoding.array_checks import Bytes
from .descriptors import Descriptor, DescriptorBudget
from .layout import FileLayout


def _hidden_sibling(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.tmp")


class OutputFile:
    def __init__(self, layout: FileLayout, budget: DescriptorBudget) -> None:
        self.layout = layout
        self.path = os.path.realpath(layout.path)  # a link keeps pointing at the model
        self.temporary = _hidden_sibling(self.path)
        self._budget = budget
        self._descriptor: Descriptor | None = None
        self._lock = threading.Lock()

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno is not None:
                error.filename = self.layout.path
            raise

    def create(self) -> None:
        flags = os.O_WRONLY | getattr(os, "O_BINARY", 0)
        with self.naming_errors():
            number = os.open(self.temporary, flags | os.O_CREAT | os.O_EXCL, 0o666)
            reopen = partial(os.open, self.temporary, flags)
            self._descriptor = Descriptor(number, reopen, self._budget)
        self._take_older_mode(stat.S_IWUSR)
        with self._opened() as number:
            os.ftruncate(number, self.layout.size)
        for offset, data in self.layout.fixed:
            self.write(offset, data)

    def write(self, offset: int, data: bytes | Bytes) -> None:
        """From any thread."""
        rest = memoryview(data) if isinstance(data, bytes) else data.data
        with self._opened() as number:
            while rest.nbytes:
                if hasattr(os, "pwrite"):
                    count = os.pwrite(number, rest, offset)
                else:
                    with self._lock:
                        os.lseek(number, offset, os.SEEK_SET)
                        count = os.write(number, rest)
                offset, rest = offset + count, rest[count:]

    def finish(self) -> None:
        with self._opened() as number:
            self._take_older_mode()
            os.fsync(number)
        with self.naming_errors():
            self._close()

    def discard(self) -> None:
        with suppress(OSError):
            self._close()
        with suppress(OSError):
            os.unlink(self.temporary)

    def _close(self) -> None:
        if self._descriptor is not None:
            self._descriptor.close()

    @contextmanager
    def _opened(self) -> Iterator[int]:
        assert self._descriptor is not None
        with self.naming_errors(), self._descriptor.use() as number:
            yield number

    def _take_older_mode(self, extra_bits: int = 0) -> None:
        with suppress(OSError):  # there may be no older file, or no permissions to keep
            os.chmod(self.temporary, stat.S_IMODE(os.stat(self.path).st_mode) | extra_bits)


@contextmanager
def writing(layouts: Sequence[FileLayout]) -> Iterator[list[OutputFile]]:
    """The files take their names when the block ends without an error."""
    budget = DescriptorBudget()
    files = [OutputFile(layout, budget) for layout in layouts]
    with _cleanup_before_termination():
        try:
            for file in files:
                file.create()
            yield files
            for file in files:
                file.finish()
            if files:
                _rename_all(files)
        finally:
            for file in files:
                file.discard()


def _keep_aside(path: str, backup: str) -> None:
    """A second link leaves the older file in place too, should the process be killed."""
    try:
        os.link(path, backup)
    except OSError:
        os.replace(path, backup)


def _rename_all(files: Sequence[OutputFile]) -> None:
    """The last rename commits. Until then, older files are kept aside so they can come back."""
    backups = {file: _hidden_sibling(file.path) for file in files[:-1]}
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
        with suppress(OSError):  # Windows, and some file systems, cannot sync a folder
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

"""Output files: where each byte goes, and the writer that leaves them complete or untouched."""

import os
import shutil
import stat
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from ..errors import ExistsError, InUseError, option, printable
from ..kernels.array_checks import Bytes
from ..model.tensor import TensorInfo
from ..qtype import QType, nbytes
from .descriptors import Descriptor, DescriptorBudget
from .in_use import refuse_in_use, replace_file
from .scratch import temporary_names, unwinding_on_termination

# Windows sizes a file by writing zeros, and so would write all of it twice.
_SIZED_FIRST = sys.platform != "win32"
_WRITE_BACK_BYTES = 16 << 20
_MOST_LINKS = 40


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
    """The places of a file's tensors and fixed bytes, such as headers. All else is zero."""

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


class OutputFile:
    """A file that is being written under a temporary name. Any thread may `write` to it."""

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
        """Make errors name the destination, and not the temporary file."""
        try:
            yield
        except OSError as error:
            if error.errno is not None:
                error.filename = self.layout.path
            raise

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
        assert self._descriptor is not None
        with self.naming_errors():
            self._descriptor.call(self._write, offset, data)
        self._unsynced = True

    def _write(self, number: int, offset: int, data: bytes | Bytes) -> None:
        rest = memoryview(data) if isinstance(data, bytes) else data.data
        while len(rest):
            if hasattr(os, "pwrite"):
                count = os.pwrite(number, rest, offset)
            else:
                with self._lock:
                    os.lseek(number, offset, os.SEEK_SET)
                    count = os.write(number, rest)
            offset, rest = offset + count, rest[count:]
        self._write_back(number, offset)

    def _write_back(self, number: int, offset: int) -> None:
        if offset - self._written_back >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on what is new, so that the final sync has little left. It also
            # frees the pages that the disk has finished, which cost less to reuse than fresh ones.
            self._written_back = offset
            with suppress(OSError):
                os.posix_fadvise(number, 0, offset, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        """Put every `write` that has returned on the disk."""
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
        """Write the headers and sync, last, since some systems fill a gap before a write."""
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

    def close(self) -> None:
        with suppress(OSError):
            if self._descriptor is not None:
                self._descriptor.close()

    def _take_older_mode(self, extra_bits: int = 0) -> None:
        with suppress(OSError):  # there may be no older file, or no permissions to keep
            os.chmod(self.temporary, stat.S_IMODE(os.stat(self.path).st_mode) | extra_bits)


@contextmanager
def writing(
    layouts: Sequence[FileLayout], kept: Mapping[str, str] | None = None, *, force: bool = False
) -> Iterator[list[OutputFile]]:
    """Yield temporary files, which are synced and renamed if the block ends without an error.

    Without `force`, a file that has appeared at one of the paths by then is refused.
    `kept` gives some paths a temporary file of the caller's, which an error does not remove.
    """
    kept, budget = kept or {}, DescriptorBudget()
    paths = [layout.path for layout in layouts]
    with unwinding_on_termination(), temporary_names(paths) as names, ExitStack() as stack:
        files = [
            OutputFile(layout, kept.get(layout.path, name), budget, kept=layout.path in kept)
            for layout, name in zip(layouts, names, strict=True)
        ]
        for file in files:
            stack.callback(file.close)
            file.create()
        yield files
        for file in files:
            file.finish()
        if not force:
            refuse_existing(paths)
        try:
            if files:
                _rename_all(files)
        except InUseError as error:
            if kept or not any(layout.offsets for layout in layouts):  # little or no work is lost
                raise
            folder = printable(_rescue(files))
            raise InUseError(f"{error} Then move the finished work out of {folder}.") from None


def save_bytes(path: str, data: bytes, *, force: bool = False) -> None:
    layout = FileLayout(path)
    layout.add_bytes(data)
    with writing([layout], force=force):
        pass


def own_descriptor(path: str) -> int | None:
    """Return the number of the open file that a path such as /dev/stdout or /dev/fd/3 names."""
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(path)
        is_table = os.path.realpath(folder) in ("/dev/fd", f"/proc/{os.getpid()}/fd")
        if is_table and name.isascii() and name.isdigit():
            return int(name)
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return None


def refuse_existing(paths: Iterable[str]) -> None:
    for path in paths:
        if os.path.exists(path) and own_descriptor(path) is None:
            raise ExistsError(
                f"{printable(path)} exists; choose another name, or pass {option('force', True)} "
                "to replace it."
            )


def _keep_aside(path: str, backup: str) -> None:
    """Back up a file by a second link if possible, so that a kill leaves it in place."""
    refuse_in_use(path)  # or Windows would not let the link be removed either
    try:
        os.link(path, backup)
    except OSError:
        replace_file(path, backup)


def _rename_all(files: Sequence[OutputFile]) -> None:
    """Rename all the files or none. Until the last rename, older files are kept aside."""
    backups = {file: file.temporary.removesuffix("tmp") + "old" for file in files[:-1]}
    try:
        for file in files:
            with file.naming_errors():
                if file in backups and os.path.exists(file.path):
                    _keep_aside(file.path, backups[file])
                replace_file(file.temporary, file.path)
    except InUseError:
        for file in files:  # the new files are sound, so the older ones must not overwrite them
            if not os.path.exists(file.temporary):
                replace_file(file.path, file.temporary)
        raise
    finally:
        committed = not os.path.exists(files[-1].temporary)
        for file, backup in backups.items():
            with suppress(OSError):
                if not committed and os.path.exists(backup):
                    replace_file(backup, file.path)  # does nothing if they are links to one file
                elif not committed and not os.path.exists(file.temporary):
                    os.unlink(file.path)
                os.unlink(backup)
    for folder in {os.path.dirname(file.path) for file in files}:
        sync_folder(folder)


def _rescue(files: Sequence[OutputFile]) -> str:
    """Move finished files to a new folder, where shards can keep their names, and return it."""
    folder = os.path.join(os.path.dirname(files[0].path), f"finished-{os.urandom(4).hex()}")
    os.mkdir(folder)
    for file in files:
        shutil.move(file.temporary, os.path.join(folder, os.path.basename(file.path)))
    return folder


def sync_folder(folder: str) -> None:
    with suppress(OSError):  # Windows, and some file systems, cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

"""A run's hidden files: locks, temporary files, scratch folders, and work kept for resuming.

A lock ends with its process, which is how a later run tells a killed run's files from a live one's.
"""

import errno
import os
import re
import shutil
import signal
import sys
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from glob import escape, glob
from tempfile import gettempdir
from types import FrameType

from ..errors import BadValueError, InUseError, NoSpaceError, option, printable
from .in_use import remove_file

STATE, _LOCK = "state.json", "lock"
_KEPT_CHARACTERS = 40  # of the destination's name, which may be as long as a name can be
# After the name come eight digits for the run, and four for the file.
_TEMPORARY = re.compile(r"\.(.+)\.([0-9a-f]{8})([0-9a-f]{4}|lock)\.tmp", re.S)
_SHARD_ENDING = "-00000-of-00000.gguf"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_held = ContextVar["KeptFolder | None"]("held", default=None)


class _Terminated(BaseException):
    pass


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the block, as Ctrl-C does, before they end the process."""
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


@contextmanager
def locked(path: str, busy: str = "", *, wait: float = 0) -> Iterator[None]:
    """Hold a lock on a file that exists only meanwhile.

    If another run holds it, raise a BadValueError that says `busy`. If the file system has no
    locks, raise an OSError.
    """
    from filelock import FileLock, Timeout  # late, since it takes 25 ms and reading needs no lock

    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=wait)
    except Timeout:
        raise BadValueError(busy) from None
    except NotImplementedError:
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK), path) from None
    try:
        yield
    finally:
        if sys.platform == "win32":  # which removes no open file
            lock.release()
        _remove(path)
        lock.release()


@contextmanager
def temporary_names(paths: Sequence[str]) -> Iterator[list[str]]:
    """Yield a hidden name beside each path, and at the end remove whatever has such a name."""
    run, places = os.urandom(4).hex(), [os.path.split(os.path.realpath(path)) for path in paths]
    with ExitStack() as stack:
        for folder, name in dict(places).items():  # one lock in each folder speaks for the run
            remove_leftovers(os.path.join(folder, name))
            lock = _temporary_name(folder, name, run + _LOCK)
            stack.callback(_remove, lock)
            try:
                stack.enter_context(locked(lock, wait=5))  # a later run may be trying it
            except (BadValueError, OSError):
                # no later run can lock it either, so the file alone protects the run
                with suppress(OSError):
                    open(lock, "ab").close()
        names = [
            _temporary_name(folder, name, f"{run}{number % 0x10000:04x}")
            for number, (folder, name) in enumerate(places)
        ]
        for name in names:
            stack.callback(_remove, name)
        yield names


@contextmanager
def scratch_folder(parent: str | None = None, *, catch_signals: bool = True) -> Iterator[str]:
    """Yield a hidden folder, by default in TMPDIR, and remove those that killed runs left there.

    A folder that stays while the caller's own code runs should leave the signals to that code.
    """
    place = parent or gettempdir()
    try:
        with (
            unwinding_on_termination() if catch_signals else nullcontext(),
            temporary_names([os.path.join(place, "ggmlq-scratch")]) as [folder],
        ):
            os.mkdir(folder, 0o700)
            yield folder
    except OSError as error:
        if parent or not (isinstance(error, NoSpaceError) or error.errno in _NO_ROOM):
            raise
        raise NoSpaceError(
            f"The temporary folder {printable(place)} lacks the space; make room, or name another "
            f"in TMPDIR. {printable(error.strerror or error)}"
        ) from None


def remove_leftovers(path: str) -> None:
    """Remove the temporary files that killed runs left for this destination or its shards."""
    folder, name = os.path.split(os.path.realpath(path))
    by_run: dict[str, list[re.Match[str]]] = {}
    with suppress(OSError):
        for match in filter(None, map(_TEMPORARY.fullmatch, os.listdir(folder))):
            by_run.setdefault(match[2], []).append(match)
    for run, matches in by_run.items():
        if not any(_belongs_to(name, match[1]) for match in matches):
            continue
        # The lock is made first and removed last, so files without one are no live run's.
        locks = glob(os.path.join(escape(folder), f".*.{run}{_LOCK}.tmp"))
        with suppress(BadValueError, OSError), locked(locks[0]) if locks else nullcontext():
            for match in matches:
                if match[3] != _LOCK:
                    _remove(os.path.join(folder, match[0]))


def _temporary_name(folder: str, name: str, digits: str) -> str:
    return os.path.join(folder, f".{name[:_KEPT_CHARACTERS]}.{digits}.tmp")


def _remove(path: str) -> None:
    with suppress(OSError):
        if os.path.isdir(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            os.unlink(path)


def _belongs_to(destination: str, shortened: str) -> bool:
    stem = destination.removesuffix(".gguf")
    as_shard = shortened[: len(stem)] + re.sub("[0-9]", "0", shortened[len(stem) :])
    whole, shard = destination[:_KEPT_CHARACTERS], (stem + _SHARD_ENDING)[:_KEPT_CHARACTERS]
    return shortened == whole or as_shard == shard


class KeptFolder:
    """The hidden folder in which a run that can be resumed keeps its unfinished files."""

    def __init__(self, destination: str) -> None:
        self.destination = destination
        folder, name = os.path.split(os.path.realpath(destination))
        checksum = zlib.crc32(os.fsencode(name))  # long names may differ only at their ends
        self.path = os.path.join(folder, f".{name[:_KEPT_CHARACTERS]}.{checksum:08x}.resume")

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _files(self) -> list[str]:
        return [self.file(name) for name in os.listdir(self.path) if name != _LOCK]

    @property
    def has_work(self) -> bool:
        return os.path.exists(self.file(STATE))

    @property
    def nbytes(self) -> int:
        """The disk space that it holds. Its files are sparse where the system allows."""
        statuses = map(os.lstat, self._files())
        return sum(min(s.st_size, 512 * getattr(s, "st_blocks", s.st_size)) for s in statuses)

    def empty(self) -> None:
        for path in self._files():
            remove_file(path)

    def clear_up(self) -> None:
        """Empty it after a success, which a file that is in use must not turn into a failure."""
        for path in self._files():
            with suppress(InUseError):
                remove_file(path)

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make the folder and lock it. It is removed if the run leaves it empty."""
        shown, flag = printable(self.destination), option("resume", True)
        with suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        if os.path.islink(self.path) or os.path.isfile(self.path):
            raise BadValueError(f"{printable(self.path)} is in the way; move it.")
        busy = f"Another run with {flag} is writing {shown}; wait for it."
        with ExitStack() as stack:
            stack.callback(self._remove_if_empty)
            try:
                stack.enter_context(locked(self.file(_LOCK), busy))
            except OSError as error:
                raise BadValueError(
                    f"A file beside {shown} cannot be locked ({printable(error.strerror)}), which "
                    f"{flag} needs; choose another folder or file system."
                ) from None
            stack.callback(_held.reset, _held.set(self))
            yield

    def remove(self) -> bool:
        """Remove the folder unless a run is using it, and say whether one went."""
        if os.path.isdir(self.path):
            with suppress(BadValueError, OSError), self.held():
                self.empty()
                return True
        return False

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.path)


def space_held(folder: str) -> int:
    """Return the bytes on this folder's disk that the present run's kept files already take."""
    kept = _held.get()
    if kept is None or os.stat(kept.path).st_dev != os.stat(folder).st_dev:
        return 0
    return kept.nbytes

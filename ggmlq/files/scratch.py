"""Naming a run's hidden files, and removing those that a killed run left.

The hidden folder in which a run that can be resumed keeps its unfinished files.
"""

import errno
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import IO

from ..errors import BadValueError, option, printable

KEPT_CHARACTERS = 40  # of the destination's name, which may be as long as a name can be
# After the name come eight digits for the run, and four for the file.
_TEMPORARY = re.compile(r"\.(.+)\.([0-9a-f]{8})[0-9a-f]{4}\.tmp", re.S)
_SHARD_ENDING = "-00000-of-00000.gguf"


def temporary_names(paths: Sequence[str]) -> list[str]:
    run = os.urandom(4).hex()
    return [
        os.path.join(folder, f".{name[:KEPT_CHARACTERS]}.{run}{number % 0x10000:04x}.tmp")
        for number, (folder, name) in enumerate(map(os.path.split, paths))
    ]


@contextmanager
def marked_as_live(temporary: str) -> Iterator[None]:
    """One file in a folder speaks for its run. The mark goes when the process does."""
    with ExitStack() as stack:
        if sys.platform != "win32":  # where being open is the mark
            with suppress(OSError):
                _lock(stack.enter_context(open(temporary, "r+b")))
        yield


def _lock(file: IO[bytes]) -> None:
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _may_be_live(temporary: str) -> bool:
    try:
        if sys.platform == "win32":
            os.rename(temporary, temporary)  # which fails while it is open
        else:
            with open(temporary, "r+b") as file:
                _lock(file)
    except OSError:
        return True
    return False


def remove_leftovers(path: str) -> None:
    """Those of this destination, and of its shards."""
    folder, name = os.path.split(os.path.realpath(path))
    by_run: dict[str, list[re.Match[str]]] = {}
    with suppress(OSError):
        for match in filter(None, map(_TEMPORARY.fullmatch, os.listdir(folder))):
            by_run.setdefault(match[2], []).append(match)
    for matches in by_run.values():
        if not any(_belongs_to(name, match[1]) for match in matches):
            continue
        leftovers = [os.path.join(folder, match[0]) for match in matches]
        if all(os.path.isfile(found) and not _may_be_live(found) for found in leftovers):
            for leftover in leftovers:
                with suppress(OSError):
                    os.unlink(leftover)


def _belongs_to(destination: str, shortened: str) -> bool:
    stem = destination.removesuffix(".gguf")
    as_shard = shortened[: len(stem)] + re.sub("[0-9]", "0", shortened[len(stem) :])
    whole, shard = destination[:KEPT_CHARACTERS], (stem + _SHARD_ENDING)[:KEPT_CHARACTERS]
    return shortened == whole or as_shard == shard


STATE, _LOCK = "state.json", "lock"
_held = ContextVar["KeptFolder | None"]("held", default=None)


class KeptFolder:
    def __init__(self, destination: str) -> None:
        self.destination = destination
        folder, name = os.path.split(os.path.realpath(destination))
        checksum = zlib.crc32(os.fsencode(name))  # long names may differ only at their ends
        self.path = os.path.join(folder, f".{name[:KEPT_CHARACTERS]}.{checksum:08x}.resume")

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
            os.unlink(path)

    @contextmanager
    def held(self) -> Iterator[None]:
        """By one run at a time. The folder goes if that run leaves it empty."""
        number = None
        while number is None:
            number = self._try_to_hold()
        token = _held.set(self)
        try:
            yield
        finally:
            _held.reset(token)
            if sys.platform == "win32":  # which removes no open file
                os.close(number)
            with suppress(OSError):
                if not self._files():
                    os.unlink(self.file(_LOCK))
            if sys.platform != "win32":
                os.close(number)
            with suppress(OSError):
                os.rmdir(self.path)

    def _try_to_hold(self) -> int | None:
        """None if the run before removed the folder just then."""
        with suppress(FileExistsError):
            os.mkdir(self.path, 0o700)
        try:
            if not stat.S_ISDIR(os.lstat(self.path).st_mode):
                raise BadValueError(f"{printable(self.path)} is in the way; move it.")
            number = os.open(self.file(_LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            return None
        try:
            _lock_number(number)
        except OSError as error:
            os.close(number)
            raise self._refusal(error) from None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(number), os.stat(self.file(_LOCK))):
                return number
        os.close(number)
        return None

    def _refusal(self, error: OSError) -> BadValueError:
        shown, flag = printable(self.destination), option("resume", True)
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return BadValueError(f"Another run with {flag} is writing {shown}; wait for it.")
        return BadValueError(
            f"The file system of {shown} cannot lock files, which {flag} needs; choose another."
        )


def _lock_number(number: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(number, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(number, fcntl.LOCK_EX | fcntl.LOCK_NB)


def space_held(folder: str) -> int:
    """On this folder's disk, by unfinished files that the present run will finish or remove."""
    kept = _held.get()
    if kept is None or os.stat(kept.path).st_dev != os.stat(folder).st_dev:
        return 0
    return kept.nbytes


def remove_kept_work(destination: str) -> bool:
    """Whether there was any, which no run was using."""
    folder = KeptFolder(destination)
    if not os.path.isdir(folder.path):
        return False
    try:
        with folder.held():
            folder.empty()
    except (BadValueError, OSError):
        return False
    return True

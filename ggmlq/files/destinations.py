"""What can be known about a destination before any work.

A file without a name, for what one pass hands to the next. Not even a kill leaves it behind.
"""

import errno
import os
import re
import shutil
import stat
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from ..errors import (
    BadValueError,
    ExistsError,
    MissingPathError,
    NoSpaceError,
    UnwritableError,
    option,
    printable,
)
from ..kernels.array_checks import Bytes
from .output_file import FileLayout
from .scratch import space_held

_MOST_LINKS = 40
_CONFIGS = ("config.json", "adapter_config.json", "model_index.json", "params.json")
_CHECKPOINT_FILE = re.compile(
    r"(?!ggml).*\.(safetensors|bin|pt|pth|ckpt|json|jinja|model|txt|md|py)$|licen[cs]e|notice",
    re.I | re.S,
)


def check_folder(path: str) -> str:
    """Returns the folder that the file is written in, after following links."""
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder) or not os.path.isdir(os.path.dirname(path) or "."):
        raise MissingPathError(f"The folder of {printable(path)} does not exist; create it first.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise _unwritable(path)
    return folder


def try_folder(path: str) -> None:
    """Permissions do not tell all, so before long planning, or in place of a run, make a file."""
    from tempfile import TemporaryFile

    folder = check_folder(path)
    try:
        TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT):
            raise
        raise _unwritable(path) from None


def _unwritable(path: str) -> UnwritableError:
    return UnwritableError(f"The folder of {printable(path)} is read-only; choose another.")


def check_destinations(
    layouts: Sequence[FileLayout], inputs: Iterable[str], *, force: bool = False
) -> None:
    """Only `force` replaces a file, and nothing replaces an input or a part of its checkpoint."""
    inputs = [path for path in inputs if os.path.exists(path)]
    sources = [os.stat(path) for path in inputs]
    checkpoints = {_folder_of(path) for path in inputs if os.path.basename(path) in _CONFIGS}
    if len({os.path.realpath(layout.path) for layout in layouts}) < len(layouts):
        raise BadValueError("Two of the files to write have the same name; choose another.")
    for layout in layouts:
        shown = printable(layout.path)
        check_folder(layout.path)
        with suppress(FileNotFoundError):  # but a name that is too long fails here, not at the end
            older = os.stat(layout.path)
            if any(os.path.samestat(older, source) for source in sources):
                raise BadValueError(f"{shown} is the same file as a source; choose another name.")
            if not stat.S_ISREG(older.st_mode):
                raise BadValueError(f"{shown} is a folder or a device; name a file to write.")
            if older.st_size and own_descriptor(layout.path) is not None:
                raise BadValueError(f"{shown} is an open file that holds data; name a new one.")
        for path in (layout.path, os.path.realpath(layout.path)):
            if _folder_of(path) in checkpoints and _CHECKPOINT_FILE.match(os.path.basename(path)):
                raise BadValueError(
                    f"{shown} would be taken for a file of the source's own checkpoint; write it "
                    "in another folder."
                )
    if not force:
        refuse_existing(layout.path for layout in layouts)
    check_space(layouts)


def _folder_of(path: str) -> str:
    """Of the name itself, since the Hub's cache holds links to files that lie elsewhere."""
    return os.path.normcase(os.path.realpath(os.path.dirname(path)))


def check_space(layouts: Sequence[FileLayout]) -> None:
    needed_by_disk: Counter[int] = Counter()
    for layout in layouts:
        shown, folder = printable(layout.path), check_folder(layout.path)
        disk, usage = os.stat(folder).st_dev, shutil.disk_usage(folder)
        if disk not in needed_by_disk:
            needed_by_disk[disk] = -space_held(folder)
        needed_by_disk[disk] += layout.size
        if usage.total and usage.free < needed_by_disk[disk]:  # some network drives report zeros
            raise NoSpaceError(
                f"{shown} needs {needed_by_disk[disk]} bytes of space, and its disk has "
                f"{usage.free} free; make room, or choose another folder."
            )


def own_descriptor(path: str) -> int | None:
    """The number of an open file that is named as /dev/stdout or /dev/fd/3 are."""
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


class ScratchFile:
    """It lies beside `layout.path`. Safe to use from any thread."""

    def __init__(self, layout: FileLayout) -> None:
        self.layout, self._lock = layout, threading.Lock()
        self._file = tempfile.TemporaryFile(dir=check_folder(layout.path))  # noqa: SIM115

    def write(self, offset: int, data: bytes | Bytes) -> None:
        with self._lock:
            self._file.seek(offset)
            self._file.write(data if isinstance(data, bytes) else data.data)

    def read(self, offset: int, count: int) -> Bytes:
        with self._lock:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(count), np.uint8).copy()

    def close(self) -> None:
        self._file.close()

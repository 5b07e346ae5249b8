"""The checks on a destination that come before any work."""

import errno
import os
import re
import shutil
import stat
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..errors import BadValueError, MissingPathError, NoSpaceError, UnwritableError, printable
from .in_use import refuse_in_use, remove_file
from .output_file import FileLayout, own_descriptor, refuse_existing
from .scratch import space_held

_LONGEST_WINDOWS_NAME = 255
_CONFIGS = ("config.json", "adapter_config.json", "model_index.json", "params.json")
_CHECKPOINT_FILE = re.compile(
    r"(?!ggml).*\.(safetensors|bin|pt|pth|ckpt|json|jinja|model|txt|md|py)$|licen[cs]e|notice",
    re.I | re.S,
)


def check_folder(path: str) -> str:
    """Return the folder that the file is written in, after following links, if it is writable."""
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder) or not os.path.isdir(os.path.dirname(path) or "."):
        raise MissingPathError(f"The folder of {printable(path)} does not exist; create it first.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise _unwritable(path)
    return folder


def try_folder(path: str) -> None:
    """Make and remove a file beside `path`, since permissions do not tell all."""
    # tempfile would try two billion names in a folder that Windows does not let it write.
    probe = os.path.join(check_folder(path), f".ggmlq-{os.urandom(6).hex()}")
    try:
        open(probe, "xb").close()
        remove_file(probe)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT):
            raise
        raise _unwritable(path) from None


def _unwritable(path: str) -> UnwritableError:
    return UnwritableError(f"The folder of {printable(path)} is read-only; choose another.")


def check_destinations(
    layouts: Sequence[FileLayout], inputs: Iterable[str], *, force: bool = False
) -> None:
    """Refuse files that cannot or must not be written.

    Only `force` replaces a file, and nothing replaces an input or a part of its checkpoint.
    """
    inputs = [path for path in inputs if os.path.exists(path)]
    sources = [os.stat(path) for path in inputs]
    checkpoints = {_folder_of(path) for path in inputs if os.path.basename(path) in _CONFIGS}
    if len({os.path.realpath(layout.path) for layout in layouts}) < len(layouts):
        raise BadValueError("Two of the files to write have the same name; choose another.")
    for layout in layouts:
        shown = printable(layout.path)
        check_folder(layout.path)
        if os.name == "nt":
            _check_name_for_windows(layout.path)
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
    for layout in layouts:
        refuse_in_use(layout.path)
    check_space(layouts)


def _check_name_for_windows(path: str) -> None:
    """Refuse the bad names for which Windows may only say that there is no such file yet."""
    name = os.path.basename(path)
    if ":" in name:  # it would name a stream
        raise BadValueError(f"Windows allows no colon in a file's name; rename {printable(path)}.")
    if len(name) > _LONGEST_WINDOWS_NAME:
        raise OSError(errno.ENAMETOOLONG, "File name too long", path)


def _folder_of(path: str) -> str:
    """Return the folder of the name itself, since the Hub's cache links to files elsewhere."""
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

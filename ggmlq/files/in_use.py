"""Replacing and removing files on Windows, which does neither while a program has one open.

Virus scanners and indexers open each new file for a moment, so a refusal is not final at first.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

from ..errors import InUseError, printable

_ON_WINDOWS = sys.platform == "win32"
_PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8)  # in seconds


def _patiently(change: Callable[[], None], path: str) -> None:
    if not _ON_WINDOWS:
        return change()
    for pause in _PAUSES:
        with suppress(PermissionError):
            return change()
        time.sleep(pause)
    raise InUseError(
        f"Windows cannot replace or remove {printable(path)}, which is open in another program or "
        "is protected; close that program, or allow writing."
    )


def replace_file(source: str, destination: str) -> None:
    blamed = destination if os.path.exists(destination) else source
    _patiently(lambda: os.replace(source, destination), blamed)


def remove_file(path: str) -> None:
    _patiently(lambda: os.unlink(path), path)


def refuse_in_use(path: str) -> None:
    """Refuse a file that could not be replaced now, and leave it as it is."""

    def rehearse() -> None:
        if not os.access(path, os.W_OK):
            raise PermissionError
        open(path, "rb+").close()
        os.rename(path, path)

    if _ON_WINDOWS and os.path.isfile(path):
        _patiently(rehearse, path)

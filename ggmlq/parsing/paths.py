"""Paths as arguments."""

import os
from contextlib import suppress

from ..errors import BadTypeError, BadValueError, quoted

StrPath = str | os.PathLike[str]


def as_path(value: object, what: str) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise BadTypeError(f"{what} must be a path, not {type(value).__name__}.")
    path = os.fsdecode(value)
    with suppress(UnicodeEncodeError):
        if path and b"\0" not in os.fsencode(path):
            return path
    raise BadValueError(f"{what} is not a usable path: {quoted(path)}.")

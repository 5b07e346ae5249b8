"""The errors raised for bad input, and helpers for wording them."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from difflib import get_close_matches


class GgmlqError(Exception):
    """The base of every error for bad input. Each is also a built-in, mostly ValueError."""


class BadValueError(GgmlqError, ValueError):
    pass


class BadTypeError(GgmlqError, TypeError):
    pass


class NoSuchTensorError(GgmlqError, KeyError):
    __str__ = Exception.__str__  # a KeyError would quote the sentence


class MissingPathError(GgmlqError, FileNotFoundError):
    """A file or folder is missing, or could not be fetched from the Hub."""


class ExistsError(GgmlqError, FileExistsError):
    pass


class UnwritableError(GgmlqError, PermissionError):
    pass


class InUseError(UnwritableError):
    """Windows will not replace or remove a file, most likely since a program has it open."""


class NoSpaceError(GgmlqError, OSError):
    pass


class ClusterError(GgmlqError, OSError):
    pass


class MissingExtraError(GgmlqError, ImportError):
    pass


class UnknownArchitectureError(BadValueError):
    """The installed llama.cpp lacks the model's architecture, so the file may well be right."""


class RuntimeFailedError(BadValueError):
    """llama.cpp was killed, aborted, could not load a file, or computed NaN from it."""


class KilledError(RuntimeFailedError):
    """The process that ran llama.cpp was killed from outside, as when memory runs out."""


def _as_keyword(keyword: str, value: str | bool) -> str:
    return f"{keyword}={value}"


# The command line sets this, so that messages name its flags.
option_spelling = ContextVar[Callable[[str, str | bool], str]]("spelling", default=_as_keyword)


def option(keyword: str, value: str | bool = "") -> str:
    """Spell an option as the caller would: `arch=NAME` and `pure=True`, or as flags."""
    return option_spelling.get()(keyword, value)


def printable(text: object) -> str:
    """Escape what a terminal would act on, or could not encode."""
    if (shown := str(text)).isprintable():
        return shown
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)


def quoted(text: object) -> str:
    shown = str(text)
    return f"'{printable(shown if len(shown) <= 200 else shown[:200] + '...')}'"


def suggestion(word: str, choices: Iterable[str], *, always: bool = False) -> str:
    """Return a sentence that offers the close choices, after a space, or "" if none is close.

    `always` offers the closest however far, for a pattern, which is only a part of a name.
    """
    by_lower = {choice[:200].lower(): choice for choice in choices}
    near = get_close_matches(word[:200].lower(), by_lower, n=3, cutoff=0.5)
    if always and not near:
        near = get_close_matches(word[:200].lower(), by_lower, n=3, cutoff=0)
    return f" Closest: {', '.join(printable(by_lower[key]) for key in near)}." if near else ""

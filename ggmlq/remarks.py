"""Warnings and notices for the report of the call that is under way.

They travel in a context variable, so concurrent calls keep theirs apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass
class Remarks:
    warnings: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)  # the warnings that `strict` refuses


_current = ContextVar[Remarks | None]("remarks", default=None)


@contextmanager
def collecting() -> Iterator[Remarks]:
    """An enclosing collection does not get these. Outside any, remarks go nowhere."""
    remarks = Remarks()
    token = _current.set(remarks)
    try:
        yield remarks
    finally:
        _current.reset(token)


def current_remarks() -> Remarks:
    return _current.get() or Remarks()


def warn(sentence: str) -> None:
    current_remarks().warnings.append(sentence)


def note(sentence: str) -> None:
    current_remarks().notices.append(sentence)


def object_to(sentence: str) -> None:
    """Warn that the result is not what was asked for, or may not run."""
    warn(sentence)
    current_remarks().objections.append(sentence)

"""Warnings and notices for the report of the call that is under way.

They travel in a context variable, so concurrent calls keep theirs apart.

Progress of the long steps that come before or after encoding, for whoever watches.
"""

from collections.abc import Callable, Iterator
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


def warn_unless_strict(sentence: str) -> None:
    """Warn that the result is not what was asked for, or may not run."""
    warn(sentence)
    current_remarks().objections.append(sentence)


Watcher = Callable[[str, int, int], object]  # the stage, what is done, and its total

_watchers = ContextVar[tuple[Watcher, ...]]("watchers", default=())


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def advance(stage: str, done: int, total: int) -> None:
    for watcher in _watchers.get():
        watcher(stage, done, total)

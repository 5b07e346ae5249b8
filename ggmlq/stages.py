"""Progress of the long steps that come before or after encoding, for whoever watches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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

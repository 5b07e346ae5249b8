"""What a call says besides its result: warnings and notices for its report, and its progress.

They travel in context variables, so concurrent calls keep theirs apart.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

Watcher = Callable[[str, int, int], object]  # gets the stage's name, what is done, and its total
Progress = Callable[[int, int], object]  # a user's function, which gets only the two counts


@dataclass
class Remarks:
    warnings: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    objections: list[str] = field(default_factory=list)  # the warnings that `strict` refuses

    def pass_on(self) -> None:
        """Add these remarks to the collection that is under way."""
        current = current_remarks()
        current.warnings += self.warnings
        current.notices += self.notices
        current.objections += self.objections


_current = ContextVar[Remarks | None]("remarks", default=None)
_watchers = ContextVar[tuple[Watcher, ...]]("watchers", default=())
_listener = ContextVar[Callable[[str], object] | None]("listener", default=None)


@contextmanager
def collecting() -> Iterator[Remarks]:
    """Gather the block's remarks, and keep them from an enclosing collection."""
    remarks = Remarks()
    token = _current.set(remarks)
    try:
        yield remarks
    finally:
        _current.reset(token)


def current_remarks() -> Remarks:
    """Return the collection that is under way. Outside any, remarks go nowhere."""
    return _current.get() or Remarks()


def warn(sentence: str) -> None:
    current_remarks().warnings.append(sentence)


def note(sentence: str) -> None:
    current_remarks().notices.append(sentence)


def warn_unless_strict(sentence: str) -> None:
    """Warn that the result is right but not quite what was asked for, which `strict` refuses."""
    warn(sentence)
    current_remarks().objections.append(sentence)


def announce(sentence: str) -> None:
    """Say what the coming work will take. It is in no report, since by then it is of no use."""
    if listener := _listener.get():
        listener(sentence)


@contextmanager
def listening(listener: Callable[[str], object]) -> Iterator[None]:
    """Give `listener` the block's announcements as they are made."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Tell `watcher` of the progress that the block makes."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


@contextmanager
def reporting_progress(progress: Progress | None, stage: str, total: int) -> Iterator[None]:
    """Tell a user's function of one stage.

    The other stages repeat its last counts, so that the function can stop those too.
    """
    counts = (0, total)

    def watch(current: str, done: int, total: int) -> None:
        nonlocal counts
        if current == stage:
            counts = (done, total)
        if progress:
            progress(*counts)

    with watching(watch):
        yield


def advance(stage: str, done: int, total: int) -> None:
    """Tell the watchers how far a stage has come. A call that one of them makes is not watched."""
    watchers, token = _watchers.get(), _watchers.set(())
    try:
        for watcher in watchers:
            watcher(stage, done, total)
    finally:
        _watchers.reset(token)

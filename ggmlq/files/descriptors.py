"""File descriptors for any number of shards, within a small limit of open files."""

import os
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

_FEWEST, _MOST = 8, 256


def _share_of_limit() -> int:
    """Return how many files a budget may hold open.

    A run has two budgets, each may borrow as many again, and the caller has files of its own.
    """
    if sys.platform == "win32":
        return _MOST
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST if limit == resource.RLIM_INFINITY else min(max(limit // 16, _FEWEST), _MOST)


class DescriptorBudget:
    """A limit on open files. The first few stay open, and the others are opened for each use."""

    def __init__(self) -> None:
        self.held: set[Descriptor] = set()
        self.most_held = _share_of_limit()
        self.borrowed = threading.Semaphore(self.most_held)


class Descriptor:
    """A file descriptor that is closed between uses if the budget is spent."""

    def __init__(self, number: int, reopen: Callable[[], int], budget: DescriptorBudget) -> None:
        self._number: int | None = number
        self._reopen, self._budget = reopen, budget
        self.closed = False
        if len(budget.held) < budget.most_held:
            budget.held.add(self)
        else:
            self._release()

    def call(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call a function with the open file's number as its first argument, from any thread."""
        if self._number is not None:
            return function(self._number, *arguments)
        with self._budget.borrowed:
            number = self._reopen()
            try:
                return function(number, *arguments)
            finally:
                os.close(number)

    def close(self) -> None:
        self.closed = True
        self._release()

    def _release(self) -> None:
        number, self._number = self._number, None
        self._budget.held.discard(self)
        if number is not None:
            os.close(number)

    __del__ = _release

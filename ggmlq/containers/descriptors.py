"""File descriptors for any number of shards, within a small limit of open files."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_HELD = 8
_BORROWED = 12


class DescriptorBudget:
    """The first few files stay open. The others are opened for each read or write."""

    def __init__(self) -> None:
        self.held: set[Descriptor] = set()
        self.borrowed = threading.Semaphore(_BORROWED)


class Descriptor:
    """`with descriptor.use() as number:` works from any thread."""

    def __init__(self, number: int, reopen: Callable[[], int], budget: DescriptorBudget) -> None:
        self._number: int | None = number
        self._reopen, self._budget = reopen, budget
        self.closed = False
        if len(budget.held) < _HELD:
            budget.held.add(self)
        else:
            self._release()

    @contextmanager
    def use(self) -> Iterator[int]:
        if self._number is not None:
            yield self._number
            return
        with self._budget.borrowed:
            number = self._reopen()
            try:
                yield number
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

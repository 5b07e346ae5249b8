"""What several threads need at about the same time, made only once."""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from .threads import stop_if_abandoned

Made = TypeVar("Made")


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


class Recent:
    """The last few values that were asked for. Jobs are taken in order, so a few are enough."""

    def __init__(self, most: int) -> None:
        self._kept = deque[_Slot](maxlen=most)
        self._slots = WeakValueDictionary[Hashable, _Slot]()  # also those still being made
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Made]) -> Made:
        with self._lock:
            slot = self._slots.get(key)
            if slot is None:
                slot = self._slots[key] = _Slot()
                self._kept.append(slot)
        with slot.lock:
            if slot.value is None:
                slot.value = make()
            value: Made = slot.value
        return value


_by_purpose = WeakValueDictionary[tuple[str, int], Recent]()


def shared_recent(purpose: str, most: int) -> Recent:
    """One for all tensors. It goes when the last of them does, and a forked child gets its own."""
    return _by_purpose.setdefault((purpose, os.getpid()), Recent(most))


class SharedJobs:
    """Jobs that are each done once, by the threads that would otherwise wait for them."""

    def __init__(self, jobs: Iterable[Callable[[], object]]) -> None:
        self._left = dict(enumerate(jobs))
        self._locks = [threading.Lock() for _ in self._left]

    def finish(self) -> None:
        for wait in (False, True):
            for number, lock in enumerate(self._locks):
                if number not in self._left or (lock.locked() and not wait):
                    continue
                with lock:
                    if number in self._left:
                        stop_if_abandoned()
                        self._left[number]()
                        del self._left[number]

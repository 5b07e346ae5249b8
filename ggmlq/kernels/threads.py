"""Running jobs on threads, and sharing the work and the values that several of them need."""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar, copy_context
from functools import partial
from numbers import Integral
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from ..errors import BadTypeError, BadValueError
from .cpu import usable_cpus

Job = TypeVar("Job")
Result = TypeVar("Result")

_abandoned = ContextVar[threading.Event | None]("abandoned", default=None)
_by_purpose = WeakValueDictionary[tuple[str, int], "Recent"]()


class _Abandoned(BaseException):
    pass


def stop_if_abandoned() -> None:
    """End a job whose run was interrupted. Long jobs call this often, so Ctrl-C is prompt."""
    abandoned = _abandoned.get()
    if abandoned is not None and abandoned.is_set():
        raise _Abandoned


def call_abandonably(function: Callable[[], Result]) -> Result:
    """Call a function that may wait for long, such as a request, without holding up Ctrl-C.

    In a helper of `run_jobs` it runs on a thread of its own, which an abandoned job leaves behind.
    """
    if _abandoned.get() is None:
        return function()
    results: list[Result] = []
    failures: list[BaseException] = []

    def call() -> None:
        try:
            results.append(function())
        except BaseException as error:
            failures.append(error)

    in_this_context = partial(copy_context().run, call)
    thread = threading.Thread(target=in_this_context, name="ggmlq request", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # the system has no more threads to give
        return function()
    while thread.is_alive():
        stop_if_abandoned()
        thread.join(0.1)
    if failures:
        raise failures[0]
    return results[0]


def check_threads(threads: object) -> None:
    if threads is None:
        return
    if not isinstance(threads, Integral) or isinstance(threads, bool):
        raise BadTypeError(f"threads must be an integer or None, not {threads!r}.")
    if int(threads) < 1:
        raise BadValueError(f"threads must be at least 1, or None for all CPUs, not {threads}.")


def run_jobs(
    work: Callable[[Job], Result],
    jobs: Iterable[Job],
    threads: int | None,
    collect: Callable[[Result], object] = lambda result: None,
) -> None:
    """Call `work` on each job, and `collect` on each result, in order and in this thread.

    This thread works too, so Ctrl-C lands between jobs. The others end with the call, so forking
    is safe. Of several failures the earliest job's is raised, whatever the timing.
    """
    queue, lock = iter(jobs), threading.Lock()
    stop, abandoned = threading.Event(), threading.Event()
    results: dict[int, Result] = {}
    failures: dict[int, BaseException] = {}
    helpers: list[threading.Thread] = []
    wanted, taken, collected = threads or usable_cpus(), 0, 0

    def work_one() -> bool:
        nonlocal taken
        number = -1
        try:
            with lock:
                if stop.is_set():
                    return False
                number, taken = taken, taken + 1
                try:
                    job = next(queue)
                except StopIteration:
                    stop.set()
                    return False
                if len(helpers) + 1 < wanted:
                    recruit()
            results[number] = work(job)
        except Exception as error:
            failures[number] = error
            stop.set()
        return True

    def keep_working() -> None:
        _abandoned.set(abandoned)
        try:
            while work_one():
                pass
        except BaseException as error:  # or the job would be lost without a word
            failures[-1] = error
            stop.set()

    def recruit() -> None:
        nonlocal wanted
        in_this_context = partial(copy_context().run, keep_working)
        helpers.append(threading.Thread(target=in_this_context, name="ggmlq"))
        try:
            helpers[-1].start()
        except RuntimeError:  # the system has no more threads to give
            wanted = 0

    def collect_ready() -> None:
        nonlocal collected
        while collected in results:
            collect(results.pop(collected))
            collected += 1

    def dismiss_helpers() -> None:
        with lock:
            stop.set()
        for helper in helpers:
            if helper.ident is not None:
                helper.join()

    try:
        while work_one():
            collect_ready()
        dismiss_helpers()
    except BaseException:
        abandoned.set()
        dismiss_helpers()
        raise
    if failures:
        raise failures[min(failures)]
    collect_ready()


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.value: Any = None


class Recent:
    """A cache of the last few values, each made by one thread while the others wait.

    Jobs are taken in order, so a few are enough.
    """

    def __init__(self, most: int) -> None:
        self._kept = deque[_Slot](maxlen=most)
        self._slots = WeakValueDictionary[Hashable, _Slot]()  # also those still being made
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Result]) -> Result:
        with self._lock:
            slot = self._slots.get(key)
            if slot is None:
                slot = self._slots[key] = _Slot()
                self._kept.append(slot)
        with slot.lock:
            if slot.value is None:
                slot.value = make()
            value: Result = slot.value
        return value


def shared_recent(purpose: str, most: int) -> Recent:
    """Return the cache that all tensors share for a purpose.

    It is freed with the last of them, and a forked child gets its own.
    """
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

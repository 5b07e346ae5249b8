"""Running tasks on this machine's threads."""

import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import TypeVar

from ..encoding.codec import Measured
from ..encoding.cpus import usable_cpus
from ..encoding.threads import run_jobs
from .tasks import Task, TaskEncoder

Stored = TypeVar("Stored")

_FETCHERS = 8  # threads beyond those that encode, so that some are always waiting for the Hub


def run_tasks(
    encoder: TaskEncoder,
    tasks: Iterable[Task],
    threads: int | None,
    store: Callable[[Task, Iterable[Measured]], Stored],
    collect: Callable[[Task, Stored], object],
) -> None:
    """`store` is called from any thread; `collect` from this one, in the tasks' order."""
    threads = threads or usable_cpus()
    turn = threading.Semaphore(threads) if encoder.streams else nullcontext()

    def work(task: Task) -> tuple[Task, Stored]:
        return task, store(task, encoder.encode(task, turn))

    fetchers = _FETCHERS if encoder.streams else 0
    run_jobs(work, tasks, threads + fetchers, lambda result: collect(*result))

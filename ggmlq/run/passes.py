"""One pass over the source: every task is encoded, written at its offset, and counted."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ..files.output_file import TensorSlot, Writable
from ..kernels.codec import Measured
from ..kernels.cpu import usable_cpus
from ..kernels.threads import run_jobs
from ..plan.plan import Inputs, Plan
from ..remarks import Progress
from .tasks import Outcome, Task, TaskEncoder

if TYPE_CHECKING:
    from .ray_cluster import Cluster
    from .resume import Journal

Stored = TypeVar("Stored")

_FETCHERS = 8  # threads beyond those that encode, so that some are always waiting for the Hub


class Finished(NamedTuple):
    """How many of a tensor's first weights are written, and what they measured."""

    weights: int
    outcomes: list[Outcome]  # by plan


class Tally:
    """How far a pass has come. This is all that resuming stores."""

    def __init__(self, tensors: dict[int, Finished] | None = None) -> None:
        self.tensors = tensors or {}  # by index
        self.weights = sum(finished.weights for finished in self.tensors.values())

    def has(self, task: Task) -> bool:
        finished = self.tensors.get(task.tensor)
        return finished is not None and task.piece.start + task.piece.size <= finished.weights

    def add(self, task: Task, outcomes: Sequence[Outcome]) -> None:
        """Count the next task. The entry is replaced whole, so Ctrl-C cannot leave half of it."""
        before, sums = self.tensors.get(task.tensor), list(outcomes)
        if before:
            sums = [Outcome() for _ in outcomes]
            for total, older, newer in zip(sums, before.outcomes, outcomes, strict=True):
                total.add(older)
                total.add(newer)
        end = task.piece.start + task.piece.size
        self.tensors[task.tensor] = Finished(end, sums)
        self.weights += end - (before.weights if before else 0)

    def outcome(self, tensor: int, plan: int) -> Outcome:
        return self.tensors[tensor].outcomes[plan] if tensor in self.tensors else Outcome()


def run_tasks(
    encoder: TaskEncoder,
    tasks: Iterable[Task],
    threads: int | None,
    store: Callable[[Task, Iterable[Measured]], Stored],
    collect: Callable[[Task, Stored], object],
) -> None:
    """Encode on this machine. Any thread calls `store`; this one calls `collect`, in order."""
    threads = threads or usable_cpus()
    turn = threading.Semaphore(threads) if encoder.streams else nullcontext()

    def work(task: Task) -> tuple[Task, Stored]:
        return task, store(task, encoder.encode(task, turn))

    fetchers = _FETCHERS if encoder.streams else 0
    run_jobs(work, tasks, threads + fetchers, lambda result: collect(*result))


def run_plans(
    plans: Sequence[Plan],
    inputs: Inputs,
    files: Sequence[Writable],
    threads: int | None,
    progress: Progress | None = None,
    journal: "Journal | None" = None,
    cluster: "Cluster | None" = None,
) -> list[list[Outcome]]:
    """Read the source once for all the plans, and return each one's outcomes by tensor."""
    encoder = TaskEncoder(plans, inputs)
    places = [_places(plan, files) for plan in plans]
    tally, total = journal.tally if journal else Tally(), inputs.model.size

    def store(task: Task, pieces: Iterable[Measured]) -> list[Outcome]:
        outcomes = []
        for of_plan, piece in zip(places, pieces, strict=True):
            place = of_plan[task.tensor]
            place.file.write(place.offset_of(task.piece.start), piece.data)
            outcomes.append(Outcome(piece.difference, piece.histogram))
        return outcomes

    def collect(task: Task, outcomes: list[Outcome]) -> None:
        tally.add(task, outcomes)
        if journal:
            journal.save_if_due()
        if progress:
            progress(tally.weights, total)

    if progress:
        progress(tally.weights, total)
    tasks = (task for task in encoder.tasks() if not tally.has(task))
    left = total - tally.weights
    if cluster:
        from .ray_batches import BatchRun

        BatchRun(cluster, encoder, plans, inputs, tasks, left).run(store, collect)
    else:
        run_tasks(encoder, tasks, threads, store, collect)
    inputs.check_unchanged()
    tensors = range(len(inputs.model.tensors))
    return [[tally.outcome(tensor, plan) for tensor in tensors] for plan in range(len(plans))]


def _places(plan: Plan, files: Sequence[Writable]) -> dict[int, TensorSlot]:
    by_path = {file.layout.path: file for file in files}
    types = {decision.index: decision.qtype for decision in plan.decisions}
    return {
        index: TensorSlot(by_path[layout.path], offset, types[index])
        for layout in plan.layouts
        for index, offset in layout.offsets.items()
    }

"""One pass over the source: every task is encoded, written at its offset, and counted."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ..files.output_file import OutputFile
from ..kernels.codec import Measured
from ..plan.plan import Inputs, Plan
from ..qtype import QType, nbytes
from ..remarks import Progress
from .resume import Journal
from .tasks import Outcome, Tally, Task, TaskEncoder, run_tasks

if TYPE_CHECKING:
    from .ray_cluster import Cluster


def run_plans(
    plans: Sequence[Plan],
    inputs: Inputs,
    files: Sequence[OutputFile],
    threads: int | None,
    progress: Progress | None = None,
    journal: Journal | None = None,
    cluster: "Cluster | None" = None,
) -> list[list[Outcome]]:
    """Read the source once for all the plans, and return each one's outcomes by tensor."""
    encoder = TaskEncoder(plans, inputs)
    places = [_places(plan, files) for plan in plans]
    tally, total = journal.tally if journal else Tally(), inputs.model.size

    def store(task: Task, pieces: Iterable[Measured]) -> list[Outcome]:
        outcomes = []
        for of_plan, piece in zip(places, pieces, strict=True):
            file, offset, qtype = of_plan[task.tensor]
            file.write(offset + nbytes(qtype, task.piece.start), piece.data)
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
        from .ray_cluster import BatchRun  # late, since it loads the network code

        BatchRun(cluster, encoder, plans, inputs, tasks, left).run(store, collect)
    else:
        run_tasks(encoder, tasks, threads, store, collect)
    inputs.check_unchanged()
    tensors = range(len(inputs.model.tensors))
    return [[tally.outcome(tensor, plan) for tensor in tensors] for plan in range(len(plans))]


def _places(plan: Plan, files: Sequence[OutputFile]) -> dict[int, tuple[OutputFile, int, QType]]:
    """Return each tensor's file, offset and type, by its index."""
    by_path = {file.layout.path: file for file in files}
    types = {decision.index: decision.qtype for decision in plan.decisions}
    return {
        index: (by_path[layout.path], offset, types[index])
        for layout in plan.layouts
        for index, offset in layout.offsets.items()
    }

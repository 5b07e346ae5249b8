"""One pass over the source: every task is encoded, written at its offset, and counted."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from ..containers.layout import Place, Writable
from ..encoding.codec import Measured
from ..planning.inputs import Inputs
from ..planning.plan import Plan
from .direct import DirectRun
from .local import run_tasks
from .tally import Tally
from .tasks import Outcome, Task, TaskEncoder

if TYPE_CHECKING:  # which a plain run does not wait for
    from .ray_cluster import Cluster
    from .resume import Journal

Progress = Callable[[int, int], object]


def run_plans(
    plans: Sequence[Plan],
    inputs: Inputs,
    files: Sequence[Writable],
    threads: int | None,
    progress: Progress | None = None,
    journal: "Journal | None" = None,
    cluster: "Cluster | None" = None,
) -> list[list[Outcome]]:
    """The source is read once for all. Returns each plan's outcomes, by the tensors' index."""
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
    elif (direct := DirectRun(encoder, places[0])).serves_some():
        direct.run(tasks, left, threads, lambda task: store(task, encoder.encode(task)), collect)
    else:
        run_tasks(encoder, tasks, threads, store, collect)
    inputs.check_unchanged()
    tensors = range(len(inputs.model.tensors))
    return [[tally.outcome(tensor, plan) for tensor in tensors] for plan in range(len(plans))]


def _places(plan: Plan, files: Sequence[Writable]) -> dict[int, Place]:
    by_path = {file.layout.path: file for file in files}
    types = {decision.index: decision.qtype for decision in plan.decisions}
    return {
        index: Place(by_path[layout.path], offset, types[index])
        for layout in plan.layouts
        for index, offset in layout.offsets.items()
    }

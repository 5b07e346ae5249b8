"""Running plans on this machine's threads."""

from collections.abc import Callable, Sequence

from ..containers.layout import Writable
from ..encoding.threads import run_jobs
from ..planning.inputs import Inputs
from ..planning.plan import Plan
from ..qtype import QType, nbytes
from .tasks import Outcome, Task, TaskEncoder

Progress = Callable[[int, int], object]


def run_plans(
    plans: Sequence[Plan],
    inputs: Inputs,
    files: Sequence[Writable],
    threads: int | None,
    progress: Progress | None = None,
) -> list[list[Outcome]]:
    """The source is read once for all. Returns each plan's outcomes, by the tensors' index."""
    encoder = TaskEncoder(plans, inputs)
    places = [_places(plan, files) for plan in plans]
    outcomes = [[Outcome() for _ in plan.decisions] for plan in plans]
    done, total = 0, inputs.model.size

    def work(task: Task) -> tuple[Task, list[Outcome]]:
        results = []
        for place, piece in zip(places, encoder.encode(task), strict=True):
            file, offset, qtype = place[task.tensor]
            file.write(offset + nbytes(qtype, task.piece.start), piece.data)
            results.append(Outcome(piece.difference, piece.histogram))
        return task, results

    def collect(result: tuple[Task, list[Outcome]]) -> None:
        nonlocal done
        task, results = result
        for of_plan, outcome in zip(outcomes, results, strict=True):
            of_plan[task.tensor].add(outcome)
        done += task.piece.size
        if progress:
            progress(done, total)

    if progress:
        progress(0, total)
    run_jobs(work, encoder.tasks(), threads, collect)
    return outcomes


def _places(plan: Plan, files: Sequence[Writable]) -> dict[int, tuple[Writable, int, QType]]:
    """Each tensor's file, offset and type."""
    by_path = {file.layout.path: file for file in files}
    types = {decision.index: decision.qtype for decision in plan.decisions}
    return {
        index: (by_path[layout.path], offset, types[index])
        for layout in plan.layouts
        for index, offset in layout.offsets.items()
    }

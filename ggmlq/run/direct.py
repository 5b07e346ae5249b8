"""Groups of tasks that the extension reads, encodes and writes by itself.

Encoding a piece empties the caches, after which Python is ten times as slow. So a group's tasks
are prepared together, and counted together, and no Python runs between them. This is only a
shortcut: a task that it does not finish is run in the usual way, which finds any fault.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from ..containers.layout import Place
from ..containers.output_file import OutputFile
from ..encoding._kernels import write_rows
from ..encoding.cpus import usable_cpus
from ..encoding.file_rows import as_measures
from ..encoding.threads import run_jobs, stop_if_abandoned
from ..errors import GgmlqError
from .tasks import Outcome, Task, TaskEncoder

_FEWEST_WEIGHTS = 1 << 16  # a smaller piece leaves the caches as they were
_MOST_TASKS = 32
_GROUPS_PER_THREAD = 16  # at least, so that the threads finish together


class DirectRun:
    """For one plan. `places` is by the tensors' index."""

    def __init__(self, encoder: TaskEncoder, places: Mapping[int, Place]) -> None:
        self._encoder, self._places = encoder, places
        self._rows = {
            tensor: rows
            for tensor, place in places.items()
            if isinstance(place.file, OutputFile) and (rows := encoder.rows_to_write(tensor))
        }

    def serves_some(self) -> bool:
        return bool(self._rows)

    def run(
        self,
        tasks: Iterable[Task],
        weights: int,
        threads: int | None,
        run_usually: Callable[[Task], list[Outcome]],
        collect: Callable[[Task, list[Outcome]], object],
    ) -> None:
        """`collect` is called from this thread, in the tasks' order."""
        threads = threads or usable_cpus()

        def work(group: list[Task]) -> list[tuple[Task, list[Outcome]]]:
            written = self._write([task for task in group if self._serves(task)])
            return [(task, written.get(task) or run_usually(task)) for task in group]

        def collect_all(results: list[tuple[Task, list[Outcome]]]) -> None:
            for result in results:
                collect(*result)

        groups = self._groups(tasks, weights // (threads * _GROUPS_PER_THREAD))
        run_jobs(work, groups, threads, collect_all)

    def _serves(self, task: Task) -> bool:
        return task.piece.size >= _FEWEST_WEIGHTS and task.tensor in self._rows

    def _groups(self, tasks: Iterable[Task], most_weights: int) -> Iterator[list[Task]]:
        """The served tasks of a group have one source file and one destination."""
        group, weights, files = list[Task](), 0, None
        for task in tasks:
            own, limit = files, most_weights
            if self._serves(task):
                own = self._rows[task.tensor].with_descriptor, self._places[task.tensor].file
                limit = min(limit, self._encoder.most_at_once(task.tensor))
            elif task.piece.size >= _FEWEST_WEIGHTS:  # it may be slow, so it goes alone
                own, limit = None, 0
            too_large = weights + task.piece.size > limit or len(group) == _MOST_TASKS
            if group and (too_large or own != files):
                yield group
                group, weights = [], 0
            group.append(task)
            weights, files = weights + task.piece.size, own
        if group:
            yield group

    def _write(self, tasks: list[Task]) -> dict[Task, list[Outcome]]:
        """Returns the tasks that are done."""
        if not tasks:
            return {}
        last = tasks[-1]
        rows, file = self._rows[last.tensor], self._places[last.tensor].file
        assert isinstance(file, OutputFile)
        end = self._places[last.tensor].offset_of(last.piece.start + last.piece.size)
        done: dict[Task, list[Outcome]] = {}
        with suppress(GgmlqError, OSError):
            done = file.write_with(
                lambda sink: rows.with_descriptor(self._encode, sink, tasks), end
            )
        return done

    def _encode(self, source: int, sink: int, tasks: list[Task]) -> dict[Task, list[Outcome]]:
        conversions = [self._encoder.conversions_of(task.tensor)[0] for task in tasks]
        writers = []
        for task, conversion in zip(tasks, conversions, strict=True):
            offset = self._places[task.tensor].offset_of(task.piece.start)
            rows = self._rows[task.tensor]
            writers.append(rows.writer(conversion, task.piece, source, sink, offset))
        stop_if_abandoned()
        results = write_rows(tuple(writers))
        return {
            task: [Outcome(*as_measures(found, conversion.target))]
            for task, conversion, found in zip(tasks, conversions, results, strict=True)
            if found and not as_measures(found, conversion.target)[0].not_finite
        }

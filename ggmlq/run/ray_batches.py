"""Running tasks on Ray, in batches. The driver writes what comes back, and holds little."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..kernels.codec import Measured
from ..plan.plan import Inputs, Plan
from .ray_cluster import Cluster
from .tasks import Outcome, SideInput, Task, TaskEncoder

_BATCH_SECONDS = 0.5
_BATCH_BYTES = 8 << 20  # of output
_STRETCH = 2  # of both, to finish a tensor whose feedback another worker would prepare again
_BATCHES_PER_CPU = 2  # one runs while the other travels
_MOST_AHEAD = 32  # times those in flight; of batches that wait for a lost one, as outcomes only
_SECONDS_BETWEEN_COUNTS = 5  # of the CPUs, since nodes come and go


@dataclass
class _Batch:
    tasks: list[Task]
    # Ray needs them to make a result again, if its node is lost before it is read
    side_inputs: list[Any]
    outcomes: list[list[Outcome]] | None = None
    failure: Exception | None = None


class BatchRun:
    def __init__(
        self,
        cluster: Cluster,
        encoder: TaskEncoder,
        plans: Sequence[Plan],
        inputs: Inputs,
        tasks: Iterable[Task],
        weights: int,
    ) -> None:
        self._cluster, self._encoder = cluster, encoder
        self._job = cluster.share(inputs.spec.source, inputs.source, plans)
        self._tasks, self._weights_left = iter(tasks), weights
        self._next = next(self._tasks, None)
        self._in_flight: dict[Any, _Batch] = {}  # by Ray's reference
        self._in_order = deque[_Batch]()
        self._cpus, self._counted_at = cluster.cpus(), time.monotonic()
        self._weights_per_second = 0.0  # of one worker, lately
        # Ray's references, for this tensor and some to come.
        self._side_inputs: dict[tuple[int, SideInput], Any] = {}
        self._to_estimate = deque(encoder.slow_estimates(self._next.tensor) if self._next else ())

    def run(
        self,
        store: Callable[[Task, Iterable[Measured]], list[Outcome]],
        collect: Callable[[Task, list[Outcome]], object],
    ) -> None:
        """Run all the tasks. `collect` is called in order, and the earliest failure is raised."""
        try:
            while self._next or self._in_order:
                self._fill()
                for reference in self._cluster.ready(list(self._in_flight)):
                    self._receive(reference, store)
                while self._in_order and (self._in_order[0].outcomes or self._in_order[0].failure):
                    batch = self._in_order.popleft()
                    if batch.failure:
                        raise batch.failure
                    for task, outcomes in zip(batch.tasks, batch.outcomes or (), strict=True):
                        collect(task, outcomes)
        finally:
            for reference in self._in_flight:
                self._cluster.ray.cancel(reference)

    def _fill(self) -> None:
        if time.monotonic() - self._counted_at > _SECONDS_BETWEEN_COUNTS:
            self._cpus, self._counted_at = self._cluster.cpus(), time.monotonic()
        most = _BATCHES_PER_CPU * self._cpus
        while (
            self._next and len(self._in_flight) < most and len(self._in_order) < _MOST_AHEAD * most
        ):
            self._submit(self._take(self._weights_left // most))

    def _take(self, fair_share: int) -> list[Task]:
        """Take a batch. They shrink towards the end, so that all workers finish together."""
        wanted = min(self._weights_per_second * _BATCH_SECONDS, fair_share)
        tasks: list[Task] = []
        weights = nbytes = 0
        while self._next:
            stretch = _STRETCH if tasks and self._shares_feedback(tasks[-1], self._next) else 1
            if tasks and (weights >= stretch * wanted or nbytes >= stretch * _BATCH_BYTES):
                break
            tasks.append(self._next)
            weights += self._next.piece.size
            nbytes += self._encoder.output_bytes(self._next)
            self._next = next(self._tasks, None)
        self._weights_left -= weights
        return tasks

    def _shares_feedback(self, first: Task, second: Task) -> bool:
        same = first.tensor == second.tensor
        return same and SideInput.CORRELATIONS in self._encoder.side_inputs_of(first.tensor)

    def _submit(self, tasks: list[Task]) -> None:
        tensors = list(dict.fromkeys(task.tensor for task in tasks))
        names = [
            (tensor, kind) for tensor in tensors for kind in self._encoder.side_inputs_of(tensor)
        ]
        side_inputs = [self._side_input(name) for name in names]
        batch = _Batch(tasks, side_inputs)
        self._in_flight[self._cluster.submit("encode", *self._job, tasks, names, *side_inputs)] = (
            batch
        )
        self._in_order.append(batch)
        for name in names:
            if not self._next or name[0] != self._next.tensor:
                del self._side_inputs[name]

    def _side_input(self, name: tuple[int, SideInput]) -> Any:
        """Share an imatrix's entry, or have one worker make an estimate for all."""
        if name[1] is SideInput.ESTIMATE:
            while self._to_estimate and (
                name not in self._side_inputs or len(self._side_inputs) <= self._cpus
            ):
                tensor = self._to_estimate.popleft()
                estimate = self._cluster.submit("estimate", *self._job, tensor)
                self._side_inputs[tensor, SideInput.ESTIMATE] = estimate
        elif name not in self._side_inputs:
            self._side_inputs[name] = self._cluster.ray.put(self._encoder.load(*name))
        return self._side_inputs[name]

    def _receive(
        self, reference: Any, store: Callable[[Task, Iterable[Measured]], list[Outcome]]
    ) -> None:
        result = self._cluster.result(reference)
        batch = self._in_flight.pop(reference)
        batch.side_inputs = []
        if isinstance(result, Exception):
            batch.failure, self._next = result, None
            return
        batch.outcomes = list(map(store, batch.tasks, result.pieces))
        # A tensor that is only copied says little of the next, so the rate may only double.
        weights = sum(task.piece.size for task in batch.tasks)
        most = 2 * max(self._weights_per_second, weights / _BATCH_SECONDS)
        self._weights_per_second = min(weights / max(result.seconds, 1e-6), most)

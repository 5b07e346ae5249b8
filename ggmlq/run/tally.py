"""How far a pass has come, and what it has measured so far."""

from collections.abc import Sequence
from typing import NamedTuple

from .tasks import Outcome, Task


class Finished(NamedTuple):
    """The first weights of a tensor."""

    weights: int
    outcomes: list[Outcome]  # by plan


class Tally:
    def __init__(self, tensors: dict[int, Finished] | None = None) -> None:
        self.tensors = tensors or {}  # by index
        self.weights = sum(finished.weights for finished in self.tensors.values())

    def has(self, task: Task) -> bool:
        finished = self.tensors.get(task.tensor)
        return finished is not None and task.piece.start + task.piece.size <= finished.weights

    def add(self, task: Task, outcomes: Sequence[Outcome]) -> None:
        """In the tasks' order. The entry is replaced whole, so Ctrl-C cannot leave half of it."""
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

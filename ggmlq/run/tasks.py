"""Tasks are independent: each reads one piece of a tensor, and encodes it for every plan."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Final, Literal, NamedTuple, TypeVar

import numpy as np

from ..errors import BadValueError, printable
from ..kernels._kernels import FEEDBACK_ROWS
from ..kernels.array_checks import Bytes, Floats, effort_number
from ..kernels.codec import Conversion, Difference, Measured, decode
from ..kernels.cpu import usable_cpus
from ..kernels.feedback import SharedFeedback
from ..kernels.file_rows import FileRows
from ..kernels.pieces import Piece, pieces, row_bands
from ..kernels.threads import Recent, run_jobs
from ..model.tensor import TensorInfo
from ..plan.importance import ImportanceKind
from ..plan.plan import Decision, Inputs, Plan
from ..qtype import CODEBOOKS, QType, nbytes

_TENSORS_KEPT = 4
_OUTPUT_BITS_PER_PIECE_WEIGHT = 144  # 9 MiB
_QUICK_SCALE, _SLOW_SCALE = 40, 4
_STREAM_SCALE = 4  # each piece is a request
_AT_ONCE = nullcontext()
_FETCHERS = 8  # threads beyond those that encode, so that some are always waiting for the Hub

Stored = TypeVar("Stored")


class Task(NamedTuple):
    tensor: int  # its index
    piece: Piece


SideInput = ImportanceKind | Literal["correlations"]  # what tasks may need beside the weights
CORRELATIONS: Final = "correlations"


@dataclass
class Outcome:
    """The error and the histogram of codes of one piece, or of a whole tensor."""

    difference: Difference = field(default_factory=Difference)
    histogram: list[int] | None = None

    def add(self, other: "Outcome") -> None:
        self.difference.add(other.difference)
        if other.histogram is not None:
            counts = zip(self.histogram or [0] * 16, other.histogram, strict=True)
            self.histogram = [a + b for a, b in counts]


def _check_finite(tensor: TensorInfo, data: Bytes, piece: Piece, *, bare: bool) -> None:
    """Refuse a NaN or an infinity, which the kernels carry into float types.

    A mask's -inf is the exception. Besides what is named so, a mask may be any matrix that is no
    weight, such as GPT's `attn.bias`, or such a vector of a model whose names say nothing.
    """
    values = data.view(np.float64) if tensor.qtype is QType.F64 else decode(data, tensor.qtype)
    damaged, module = ~np.isfinite(values), tensor.name.removesuffix(".weight")
    is_buffer = module == tensor.name and (bare or tensor.size > tensor.columns)
    if is_buffer or "mask" in module.rpartition(".")[2].lower():
        damaged &= values != -np.inf
    if damaged.any():
        first = int(np.argmax(damaged))
        index = tuple(map(int, np.unravel_index(piece.start + first, tensor.shape)))
        value = "NaN" if np.isnan(values[first]) else f"an infinity ({values[first]})"
        raise BadValueError(
            f"the value at index {index} is {value}, so the model would compute NaN. Start from "
            "an undamaged copy, or from a checkpoint saved before training diverged."
        )


class TaskEncoder:
    """Encodes the tasks of plans that have the same inputs. Any thread may use it."""

    def __init__(self, plans: Sequence[Plan], inputs: Inputs) -> None:
        self._plans, self._model, self._importances = plans, inputs.model, inputs.importances
        self._decisions: dict[int, list[Decision]] = {}  # by tensor, then by plan
        for plan in plans:
            plan.check_inputs(inputs)
            for decision in plan.decisions:
                self._decisions.setdefault(decision.index, []).append(decision)
        self.streams = inputs.spec.source.stream
        self._file_rows = {index: self._rows_in_file(index) for index in self._decisions}
        self._slowly_estimated = set(filter(self._has_slow_estimate, self._decisions))
        self._conversions = Recent(_TENSORS_KEPT)
        self._feedback = SharedFeedback()
        self.supplied: dict[tuple[int, SideInput], Floats] = {}  # by another process

    def tasks(self) -> Iterator[Task]:
        """List the tasks in the first plan's order, without reading anything."""
        cuts = [(index, self._cut(index)) for index in self._decisions]
        for index, parts in cuts:
            for piece in parts:
                yield Task(index, piece)

    def encode(
        self, task: Task, turn: AbstractContextManager[object] = _AT_ONCE
    ) -> Iterator[Measured]:
        """Yield the piece for each plan. `turn` is held while encoding, but not fetching."""
        tensor = self._model.tensors[task.tensor]
        conversions = self._conversions_of(task.tensor)
        shortcut = self._file_rows[task.tensor]
        if shortcut:
            with turn:
                found = shortcut.encode(conversions[0], task.piece)
            if found and not found.difference.not_finite:
                yield found
                return
        data = tensor.read(task.piece)
        shared: dict[int, Measured] = {}  # by the conversion's id, while a later plan needs it
        for number, conversion in enumerate(conversions, 1):
            if (encoded := shared.pop(id(conversion), None)) is None:
                try:
                    with turn:
                        encoded = conversion.convert_and_measure(data, task.piece)
                    if encoded.difference.not_finite:
                        _check_finite(tensor, data, task.piece, bare=self._model.bare)
                except BadValueError as error:
                    where = f"{printable(self._model.path)}: {tensor.label}"
                    raise BadValueError(f"{where}: {error}") from None
            if any(later is conversion for later in conversions[number:]):
                shared[id(conversion)] = encoded
            yield encoded

    def _conversions_of(self, index: int) -> list[Conversion]:
        is_supplied = (index, ImportanceKind.ESTIMATED) in self.supplied
        if index in self._slowly_estimated and not is_supplied:
            self._importances.estimator.finish_reading(self._model.tensors[index])
        return self._conversions.get(index, partial(self._prepare, index))

    def output_bytes(self, task: Task) -> int:
        return sum(nbytes(d.qtype, task.piece.size) for d in self._decisions[task.tensor])

    def side_inputs_of(self, index: int) -> list[SideInput]:
        """List what another process cannot make for a tensor, or should not make again."""
        decisions = self._decisions[index]
        needed: dict[SideInput, bool] = {
            ImportanceKind.IMATRIX: any(d.importance is ImportanceKind.IMATRIX for d in decisions),
            ImportanceKind.ESTIMATED: index in self._slowly_estimated,
            CORRELATIONS: any(d.feedback for d in decisions),
        }
        return [kind for kind in needed if needed[kind]]

    def slow_estimates(self, first: int) -> list[int]:
        """List the tensors whose estimate reads matrices, in order, from this one on."""
        order = list(self._decisions)
        return [index for index in order[order.index(first) :] if index in self._slowly_estimated]

    def load(self, index: int, kind: SideInput) -> Floats:
        tensor = self._model.tensors[index]
        if (index, kind) in self.supplied:
            return self.supplied[index, kind].copy()
        if isinstance(kind, ImportanceKind):
            return self._importances.load(tensor, kind)
        return self._importances.correlations(tensor)

    def _has_slow_estimate(self, index: int) -> bool:
        estimated = any(d.importance is ImportanceKind.ESTIMATED for d in self._decisions[index])
        return estimated and self._importances.estimator.reads_matrices(self._model.tensors[index])

    def _rows_in_file(self, index: int) -> FileRows | None:
        """Let the extension read the rows by itself, unless several plans share each read."""
        decision, *others = self._decisions[index]
        return self._model.tensors[index].file_rows if decision.converts and not others else None

    def _cut(self, index: int) -> Iterator[Piece]:
        decisions = self._decisions[index]
        tensor, scale = decisions[0].tensor, self._piece_scale(decisions[0])
        by_matrix = tensor.experts > 1 and any(decision.importance for decision in decisions)
        if any(decision.feedback for decision in decisions):
            return row_bands(tensor.shape, FEEDBACK_ROWS, by_matrix=by_matrix, scale=scale)
        return pieces(tensor.shape, by_matrix=by_matrix, scale=scale)

    def _piece_scale(self, decision: Decision) -> int:
        """Size the pieces. Rows in a file hold only their output, but Ctrl-C waits for each."""
        if not self._file_rows[decision.index]:
            return _STREAM_SCALE if self.streams else 1
        slow = decision.qtype in CODEBOOKS or decision.feedback or self._plans[0].effort == "best"
        by_memory = int(_OUTPUT_BITS_PER_PIECE_WEIGHT / decision.qtype.bits_per_weight)
        return min(by_memory, _SLOW_SCALE if slow else _QUICK_SCALE)

    def _prepare(self, index: int) -> list[Conversion]:
        tensor, decisions = self._model.tensors[index], self._decisions[index]
        origins = {decision.importance for decision in decisions if decision.importance}
        loaded = {origin: self.load(index, origin) for origin in origins}
        feedback = None
        if any(decision.feedback for decision in decisions):
            correlations = self.load(index, CORRELATIONS)
            feedback = self._feedback.get(loaded[ImportanceKind.IMATRIX], correlations)

        @cache  # so plans that round the tensor alike share one conversion, and its results
        def conversion(
            qtype: QType, origin: ImportanceKind | None, effort: int, feeds_back: bool
        ) -> Conversion:
            importance = loaded[origin] if origin else None
            own = feedback if feeds_back else None
            return Conversion(tensor.shape, tensor.qtype, qtype, importance, effort, feedback=own)

        return [
            conversion(d.qtype, d.importance, effort_number(plan.effort), d.feedback)
            for plan, d in zip(self._plans, decisions, strict=True)
        ]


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

"""Size targets: the mixture of types with the least weighted error that fits."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

from ..errors import BadValueError, option, printable
from ..inputs import size_text
from ..kernels.threads import run_jobs
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, TensorInfo
from ..qtype import QType, is_quantized, nbytes
from ..remarks import advance, note
from ..runtimes.memory import Memory
from .importance import Importances
from .plan import Decision
from .presets import PRESETS, Preset, SizeTarget, as_preset
from .sampled_errors import Candidate, candidate_types, lacks_types, measure_candidates
from .sensitivity import sensitivities
from .weighting import Weighting

_MOST_RESTARTS = 16

_HALVES = (QType.F16, QType.BF16)

# A job's size targets share their trials, for as long as its inputs are open.
_measured = WeakKeyDictionary[Importances, dict[object, list[list[Candidate]]]]()


def _spend(ladders: list[list[Candidate]], spare: int, tolerance: int) -> list[int]:
    """Pick a candidate for each tensor, spending the spare bytes where they remove most error.

    If small upgrades have crowded out a large one and left bytes over, it starts with that one.
    """

    def rank(picks: list[int]) -> tuple[int, float]:
        loss = sum(ladder[pick].loss for ladder, pick in zip(ladders, picks, strict=True))
        return max(spare - _cost(ladders, picks), tolerance), loss

    plain = _allocate(ladders, spare, [0] * len(ladders))
    if rank(plain)[0] == tolerance:
        return plain
    below_top = [t for t, ladder in enumerate(ladders) if plain[t] + 1 < len(ladder)]
    starts = [
        [plain[t] + 1 if t == tensor else 0 for t in range(len(ladders))]
        for tensor in below_top[:_MOST_RESTARTS]
    ]
    rivals = [
        _allocate(ladders, spare, start) for start in starts if _cost(ladders, start) <= spare
    ]
    return min([plain, *(picks for picks in rivals if rank(picks)[0] == tolerance)], key=rank)


def _cost(ladders: list[list[Candidate]], picks: list[int]) -> int:
    return sum(
        ladder[pick].size - ladder[0].size for ladder, pick in zip(ladders, picks, strict=True)
    )


def _allocate(ladders: list[list[Candidate]], spare: int, start: list[int]) -> list[int]:
    """Repeatedly take the upgrade that removes the most error per byte, among those that fit."""
    picks, spare = list(start), spare - _cost(ladders, start)
    queue: list[tuple[float, int, int]] = []

    def offer(tensor: int) -> None:
        ladder, now = ladders[tensor], ladders[tensor][picks[tensor]]
        offers = [
            ((choice.loss - now.loss) / (choice.size - now.size), tensor, pick)
            for pick, choice in enumerate(ladder)
            if 0 < choice.size - now.size <= spare
        ]
        if offers:
            heapq.heappush(queue, min(offers))

    for tensor in range(len(ladders)):
        offer(tensor)
    while queue:
        _, tensor, pick = heapq.heappop(queue)
        cost = ladders[tensor][pick].size - ladders[tensor][picks[tensor]].size
        if cost <= spare:
            picks[tensor], spare = pick, spare - cost
        offer(tensor)
    return picks


@dataclass(frozen=True)
class SizeFit:
    """Chooses the types of some decisions so that the files come just under a size."""

    target: SizeTarget
    model: LazyModel
    decisions: list[Decision]  # whose types are to be chosen
    weighting: Weighting
    total_size: Callable[[], int]  # with the decisions as they stand
    memory: Memory | None  # if that is what the sizes are of

    def check_from_headers(self) -> int:
        """Refuse a size that cannot be reached, and return about the size that will be."""
        allowed = [candidate_types(decision.tensor, self.weighting) for decision in self.decisions]
        smallest = self._size_with(
            min(types, key=partial(self._cost, decision.tensor))
            for decision, types in zip(self.decisions, allowed, strict=True)
        )
        largest = self._size_with(types[-1] for types in allowed)
        return min(self._checked_budget(smallest, largest), largest)

    def choose_types(self) -> None:
        """Try the types on samples of the weights, and set the best that fit."""
        widest = self._size_with(
            candidate_types(decision.tensor, self.weighting)[-1] for decision in self.decisions
        )
        stored = (d.tensor.qtype for d in self.decisions)
        as_stored = self._size_with(QType.F32 if qtype is QType.F64 else qtype for qtype in stored)
        if max(widest, as_stored) <= self.target.budget(self.model.size):  # so nothing is lost
            return
        ladders = list(map(self._priced, self.decisions, self._measure()))

        def size_with(picks: Sequence[int]) -> int:
            return self._size_with(x[pick].qtype for x, pick in zip(ladders, picks, strict=True))

        # Weights that are too large for a type narrow the range that the headers promised.
        smallest = size_with([0] * len(ladders))
        budget = self._checked_budget(smallest, widest)
        spare = budget - smallest
        while (excess := size_with(_spend(ladders, spare, budget // 100)) - budget) > 0:
            spare -= excess  # padding, or one more shard's header
        self._report_exact(ladders)

    def _cost(self, tensor: TensorInfo, qtype: QType) -> int:
        return self.memory.weights(tensor, qtype) if self.memory else nbytes(qtype, tensor.size)

    def _priced(self, decision: Decision, ladder: list[Candidate]) -> list[Candidate]:
        """Return a ladder by its cost in memory, where a smaller type may take more."""
        if self.memory is None:
            return ladder
        priced: list[Candidate] = []
        for step in sorted(x._replace(size=self._cost(decision.tensor, x.qtype)) for x in ladder):
            if not priced or step.loss < priced[-1].loss:
                priced.append(step)
        return priced

    def _report_exact(self, ladders: list[list[Candidate]]) -> None:
        exact = [
            decision
            for decision, (*_, top) in zip(self.decisions, ladders, strict=True)
            if top.exact and decision.qtype is top.qtype
        ]
        for decision in exact:
            decision.reason = "the smallest exact type"
        if exact:
            note(f"{len(exact)} tensors already lie on a grid, so larger types would gain nothing.")
        if any(decision.qtype is QType.TQ1_0 for decision in exact):
            note("CUDA and Metal cannot run TQ1_0. For those, Q2_K holds ternary weights too.")

    def _measure(self) -> list[list[Candidate]]:
        tensors = [self.model.tensors[decision.index] for decision in self.decisions]
        advance("planning", 0, len(tensors))
        matters = sensitivities(self.model, tensors, self.weighting.importances)
        known = _measured.setdefault(self.weighting.importances, {})
        key = tuple(tensors), repr(self.weighting.options), self.weighting.loadable_types
        if key in known:
            return known[key]
        ladders: list[list[Candidate]] = []

        def measure(tensor: LazyTensor) -> list[Candidate]:
            return measure_candidates(tensor, matters[tensor], self.weighting)

        def collect(ladder: list[Candidate]) -> None:
            ladders.append(ladder)
            advance("planning", len(ladders), len(tensors))

        run_jobs(measure, tensors, self.weighting.options.threads, collect)
        known[key] = ladders
        return ladders

    def _size_with(self, types: Iterable[QType]) -> int:
        for decision, qtype in zip(self.decisions, types, strict=True):
            decision.qtype, decision.reason = qtype, f"best within {self.target.text}"
        return self.total_size()

    def _checked_budget(self, smallest: int, largest: int) -> int:
        weights = self.model.size
        budget = self.target.budget(weights)
        is_slip = self.target.bits_per_weight > 32 and budget > 2 * largest
        if smallest <= budget and not is_slip:
            return budget
        low, high = (
            f"{8 * size / max(weights, 1):.3f}bpw ({size} bytes)" for size in (smallest, largest)
        )
        hint = " Is a decimal point missing?" if is_slip else ""
        if not is_slip and any(lacks_types(d.tensor, self.weighting) for d in self.decisions):
            hint = f" Smaller types need {option('imatrix')}."
        if self.memory:
            raise BadValueError(
                f"{printable(self.model.path)} cannot run in {self.target.text} at "
                f"{self.memory.context:,} tokens: it needs {size_text(smallest)} ({smallest}B), "
                f"of which {size_text(self.memory.beside_weights)} is not its own weights. Give a "
                f"larger size, or a smaller {option('context')}.{hint}"
            )
        raise BadValueError(
            f"{printable(self.model.path)} cannot be made {self.target.text}: the reachable range "
            f"is {low} to {high}.{hint}"
        )


def preset_like(decisions: list[Decision]) -> Preset:
    """Return the preset of the type that takes the most bytes, for general.file_type."""
    sizes: Counter[QType] = Counter()
    for decision in decisions:
        if decision.selected and (is_quantized(decision.qtype) or decision.qtype in _HALVES):
            sizes[decision.qtype] += decision.nbytes
    return as_preset(sizes.most_common(1)[0][0].name) if sizes else PRESETS["F32"]

"""Size targets: the mixture of types with the least weighted error that fits."""

import heapq
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from ...encoding.threads import run_jobs
from ...errors import BadValueError, printable
from ...model.model import LazyModel
from ...parsing.byte_sizes import parse_byte_size
from ...qtype import QType, is_quantized, nbytes
from ..importance import Importances
from ..options import Options
from ..plan import Decision
from ..presets.table import PRESETS, Preset, as_preset
from .sampled_errors import Choice, measure_choices
from .sensitivity import sensitivities

_BITS_PER_WEIGHT = re.compile(r"([0-9]{1,9}(?:\.[0-9]{0,18})?|\.[0-9]{1,18}) *bpw", re.I)
_MOST_RESTARTS = 16


@dataclass(frozen=True)
class SizeTarget:
    text: str
    bytes: int = 0
    bits_per_weight: Fraction = Fraction(0)


def parse_size(text: str) -> SizeTarget | None:
    if match := _BITS_PER_WEIGHT.fullmatch(text.strip()):
        return SizeTarget(text, bits_per_weight=Fraction(match[1]))
    size = parse_byte_size(text) if text.strip().lower().endswith("b") else None
    return None if size is None else SizeTarget(text, size)


def fit_to_size(
    target: SizeTarget,
    model: LazyModel,
    decisions: list[Decision],
    importances: Importances,
    options: Options,
    total_size: Callable[[], int],
) -> None:
    """Set the decisions' types so that `total_size()` comes just under the target."""
    weights = sum(tensor.size for tensor in model.tensors)
    budget = target.bytes or int(target.bits_per_weight * weights / 8)
    matters = sensitivities(
        model, [decision.tensor for decision in decisions], importances.estimator
    )
    ladders: list[list[Choice]] = []
    run_jobs(
        lambda d: measure_choices(d.tensor, matters[d.tensor], importances, options.effort),
        decisions,
        options.threads,
        ladders.append,
    )

    def size_with(picks: list[int]) -> int:
        for decision, ladder, pick in zip(decisions, ladders, picks, strict=True):
            decision.qtype, decision.reason = ladder[pick].qtype, f"best within {target.text}"
        return total_size()

    largest, smallest = size_with([len(x) - 1 for x in ladders]), size_with([0] * len(ladders))
    if not smallest <= budget <= largest / 0.99:
        low, high = (
            f"{8 * size / max(weights, 1):.3f}bpw ({size} bytes)" for size in (smallest, largest)
        )
        hint = (
            " Smaller types need --imatrix."
            if budget < smallest and not importances.imatrix
            else ""
        )
        raise BadValueError(
            f"{printable(model.path)} cannot be made {target.text}: the reachable range is "
            f"{low} to {high}.{hint}"
        )
    spare = budget - smallest
    while (excess := size_with(_fill(ladders, spare, budget // 100)) - budget) > 0:
        spare -= excess  # padding, or one more shard's header


def _fill(ladders: list[list[Choice]], spare: int, tolerance: int) -> list[int]:
    """If small upgrades have crowded out a large one and left bytes over, start with that one."""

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


def _cost(ladders: list[list[Choice]], picks: list[int]) -> int:
    return sum(
        ladder[pick].size - ladder[0].size for ladder, pick in zip(ladders, picks, strict=True)
    )


def _allocate(ladders: list[list[Choice]], spare: int, start: list[int]) -> list[int]:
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


def preset_like(decisions: list[Decision]) -> Preset:
    """For general.file_type: the preset of the type that takes the most bytes."""
    sizes: Counter[QType] = Counter()
    for decision in decisions:
        if decision.selected and (is_quantized(decision.qtype) or decision.qtype is QType.F16):
            sizes[decision.qtype] += nbytes(decision.qtype, decision.tensor.size)
    return as_preset(sizes.most_common(1)[0][0].name) if sizes else PRESETS["F32"]

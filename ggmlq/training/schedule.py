"""DeepSpeed's way to the target bits, as a function of the optimizer's steps so far."""

from typing import NamedTuple

from ..planning.recipes.compression import WeightGroup, WeightQuantization


class Stage(NamedTuple):
    bits: int
    float_share: float  # of the unquantized weights in the mixture


def stage_at(steps: int, settings: WeightQuantization, group: WeightGroup) -> Stage | None:
    """None before quantization begins."""
    if settings.in_forward:
        return Stage(group.target_bits, 0) if steps >= settings.offset else None
    # It quantizes after each step once it is on, and before the first if it is on from the start.
    rounds = steps - settings.offset if settings.offset else steps + 1
    if rounds < 1:
        return None
    bits = max(group.start_bits - len(_drops(group, rounds)), group.target_bits)
    if settings.mixing_step is None:
        return Stage(bits, 0)
    # All groups share the mixture, which starts again when any of them loses a bit.
    since = rounds - max((at for g in settings.groups for at in _drops(g, rounds)), default=0)
    return Stage(bits, max(1 - since * settings.mixing_step, 0))


def _drops(group: WeightGroup, rounds: int) -> list[int]:
    """The rounds so far in which a bit was lost: at most one in each."""
    drops, at = [], 0
    for lost in range(group.start_bits - group.target_bits):
        at = max(at + 1, group.period << lost)
        drops.append(at)
    return [at for at in drops if at <= rounds]

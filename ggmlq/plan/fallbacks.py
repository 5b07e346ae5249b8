"""The type that a tensor gets when its rows do not fit the one that was wanted."""

import math
from collections.abc import Callable

from ..model.tensor import TensorInfo, listed
from ..qtype import QType, is_quantized
from ..remarks import warn_unless_strict
from .plan import Decision

# For rows that a type's blocks do not divide. The types that are not listed fall back to Q4_0.
_FALLBACKS = {QType.Q4_K: QType.Q5_0, QType.Q5_K: QType.Q5_1, QType.Q6_K: QType.Q8_0}
_FALLBACKS |= {qtype: QType.IQ4_NL for qtype in QType if qtype.name.startswith("IQ")}
_SHARE_THAT_DEFEATS = 0.1  # of a model's weights


def fitting_type(tensor: TensorInfo, wanted: QType) -> QType:
    if tensor.columns % wanted.block_size == 0:
        return wanted
    if tensor.columns % 32 == 0:
        return _FALLBACKS.get(wanted, QType.Q4_0)
    return QType.BF16 if tensor.qtype is QType.BF16 else QType.F16  # F16 cannot hold all of BF16


def object_to_fallbacks(decisions: list[Decision], total_size: Callable[[], int] | None) -> None:
    """Once for all. With `total_size`, a preset that is much changed is told of size targets."""
    fallen = [decision for decision in decisions if decision.fallback_from is not None]
    if not fallen:
        return
    swaps = {(d.fallback_from.name, d.qtype.name) for d in fallen if d.fallback_from is not None}
    lengths = sorted({decision.tensor.columns for decision in fallen})
    problem = (
        f"Fallback from {', '.join(f'{wanted} to {given}' for wanted, given in sorted(swaps))}: "
        f"those types' blocks do not divide the rows of {' or '.join(map(str, lengths[:4]))} in "
        f"{listed([decision.tensor for decision in fallen], 1)}."
    )
    weights = sum(decision.tensor.size for decision in decisions)
    quantized = sum(decision.tensor.size for decision in fallen if is_quantized(decision.qtype))
    if total_size and quantized > _SHARE_THAT_DEFEATS * weights:
        bits = math.ceil(80 * total_size() / weights) / 10
        problem += f" For a better model of this size, give {bits:g}bpw as the target."
    warn_unless_strict(problem)

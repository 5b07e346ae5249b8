"""The type that a tensor gets when its rows do not fit the one that was wanted."""

from ..model.tensor import TensorInfo, listed
from ..qtype import QType
from ..remarks import object_to
from .plan import Decision

# For rows that a type's blocks do not divide. The types that are not listed fall back to Q4_0.
_FALLBACKS = {QType.Q4_K: QType.Q5_0, QType.Q5_K: QType.Q5_1, QType.Q6_K: QType.Q8_0}
_FALLBACKS |= {qtype: QType.IQ4_NL for qtype in QType if qtype.name.startswith("IQ")}


def fitting_type(tensor: TensorInfo, wanted: QType) -> QType:
    if tensor.columns % wanted.block_size == 0:
        return wanted
    if tensor.columns % 32 == 0:
        return _FALLBACKS.get(wanted, QType.Q4_0)
    return QType.BF16 if tensor.qtype is QType.BF16 else QType.F16  # F16 cannot hold all of BF16


def object_to_fallbacks(decisions: list[Decision]) -> None:
    groups: dict[tuple[QType, QType], list[TensorInfo]] = {}
    for decision in decisions:
        if decision.fallback_from is not None:
            groups.setdefault((decision.fallback_from, decision.qtype), []).append(decision.tensor)
    for (wanted, qtype), tensors in groups.items():
        object_to(
            f"Fallback from {wanted.name} to {qtype.name}, for rows that are not a multiple of "
            f"{wanted.block_size}: {listed(tensors, 2)}."
        )

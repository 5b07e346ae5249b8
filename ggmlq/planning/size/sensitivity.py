"""How much each tensor matters: the KL divergence that a unit of its relative squared error causes.

The output matrix's follows from its weights. The others' are by role, rounded from the Fisher
information of GPT-2 and SmolLM2, which agree on them to within a factor of about two.
"""

import math
from collections import Counter

import numpy as np

from ...model.model import LazyModel, LazyTensor, block_number
from ..estimate import Estimator
from ..presets.mixtures import is_tied
from ..roles import role_of
from .sampled_errors import sample_of

# Of all the tensors of a role together.
_BY_ROLE = {"Q": 1.0, "K": 1.1, "V": 2.3, "O": 0.8, "gate": 1.3, "up": 2.0, "down": 2.0}
_FUSED_QKV = 3.5
_INPUT_EMBEDDING = 0.3
_USUAL_OUTPUT = 12.0
# No later layer can make up for the last feed-forward blocks' errors. By distance from the end:
_LAST_LAYERS = {0: 4.0, 1: 1.5}
# Half the mean of 1 - sum(p²), by which noise in the logits becomes divergence.
_PER_LOGIT_VARIANCE = 0.375


def sensitivities(
    model: LazyModel, tensors: list[LazyTensor], estimator: Estimator
) -> dict[LazyTensor, float]:
    roles = {tensor: None if model.bare else role_of(tensor.name) for tensor in model.tensors}
    # Every token passes through a shared expert, but through only some of the stacked ones.
    shares = {
        tensor: math.prod(tensor.shape[-2:]) * math.sqrt(math.prod(tensor.shape[:-2]))
        for tensor in roles
    }
    totals: Counter[str | None] = Counter()
    for tensor, role in roles.items():
        totals[role] += math.ceil(shares[tensor])
    last = max((block_number(tensor.name) or 0 for tensor in model.tensors), default=0)
    weights, tied = sum(tensor.size for tensor in model.tensors), is_tied(model)

    def sensitivity(tensor: LazyTensor, role: str | None) -> float:
        if role is None or tensor.size == 0:
            return sum(_BY_ROLE.values()) * tensor.size / max(weights, 1)
        if role == "output":
            return _of_output(tensor, estimator)
        if role == "embedding":
            return _INPUT_EMBEDDING + (_of_output(tensor, estimator) if tied else 0)
        value = (
            (_FUSED_QKV if "attn_qkv" in tensor.name else _BY_ROLE[role])
            * shares[tensor]
            / totals[role]
        )
        from_end = last - (block_number(tensor.name) or 0)
        return value * (_LAST_LAYERS.get(from_end, 1) if role in ("gate", "up", "down") else 1)

    return {tensor: sensitivity(tensor, roles[tensor]) for tensor in tensors}


def _of_output(tensor: LazyTensor, estimator: Estimator) -> float:
    if not estimator.covers(tensor):
        return _USUAL_OUTPUT
    rows = np.concatenate([run for _, run in sample_of(tensor)]).reshape(-1, tensor.columns)
    with np.errstate(all="ignore"):
        squares = np.square(rows, dtype=np.float64) * estimator.inputs(tensor)
    if not np.isfinite(squares).all():
        return _USUAL_OUTPUT
    return _PER_LOGIT_VARIANCE * math.fsum(squares.ravel().tolist()) / len(rows)

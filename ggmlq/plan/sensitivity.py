"""How much each tensor matters: the KL divergence that a unit of its relative squared error causes.

The output matrix's follows from its weights. The others' are by role, rounded from the Fisher
information of GPT-2 and SmolLM2, which agree on them to within a factor of about two.
"""

import math
import statistics
from collections import Counter

import numpy as np

from ..model.model import LazyModel
from ..model.tensor import MAIN_STACK, LazyTensor, Role
from ..runtimes.architectures import architecture_of, predicts_tokens
from .estimate import Estimator
from .importance import Importances
from .sampled_errors import sample_of

# Of all the tensors of a role together.
_BY_ROLE = {
    Role.Q: 1.0, Role.K: 1.1, Role.V: 2.3, Role.O: 0.8, Role.GATE: 1.3, Role.UP: 2.0, Role.DOWN: 2.0
}  # fmt: skip
_FUSED_QKV = 3.5
_INPUT_EMBEDDING = 0.3
_USUAL_OUTPUT = 12.0
# No later layer can make up for the last feed-forward blocks' errors. By distance from the end:
_LAST_LAYERS = {0: 4.0, 1: 1.5}
# Half the mean of 1 - sum(p²), by which noise in the logits becomes divergence.
_PER_LOGIT_VARIANCE = 0.375
_LUCK = 2.0  # the factor by which a probe on a short text may be wrong


def sensitivities(
    model: LazyModel, tensors: list[LazyTensor], importances: Importances
) -> dict[LazyTensor, float]:
    """Return each tensor's: measured where the imatrix says, or else guessed on that scale."""
    guesses = _guesses(model, tensors, importances.estimator)
    measured = {t: value for t in tensors if (value := importances.sensitivity(t)) is not None}
    ratios = [value / guesses[tensor] for tensor, value in measured.items() if guesses[tensor]]
    scale = statistics.median(ratios) if ratios else 1
    guesses = {tensor: scale * guess for tensor, guess in guesses.items()}
    return guesses | {t: _tempered(value, guesses[t]) for t, value in measured.items()}


def _tempered(measured: float, guess: float) -> float:
    """Move a measurement halfway to the guess, as far as a measurement's luck explains."""
    ratio = min(max(guess / measured, 1 / _LUCK), _LUCK)
    return measured * math.sqrt(ratio)


def _guesses(
    model: LazyModel, tensors: list[LazyTensor], estimator: Estimator
) -> dict[LazyTensor, float]:
    totals, last_layers = Counter[Role](), Counter[str]()
    for tensor in model.tensors:
        stack, layer = tensor.tags.stack, tensor.tags.layer
        totals[_pool(tensor)] += math.ceil(_share(tensor))
        last_layers[stack] = max(last_layers[stack], layer or 0)
    last_layers[MAIN_STACK] -= model.count_setting("nextn_predict_layers")  # they only draft
    weights, roles_known = model.size, architecture_of(model).for_llama_cpp
    as_input = _INPUT_EMBEDDING * architecture_of(model).embedding_sensitivity
    embedding_is_output = model.tied and predicts_tokens(model)

    def sensitivity(tensor: LazyTensor) -> float:
        tags = tensor.tags._replace(role=tensor.tags.like or tensor.tags.role)
        if tags.role is Role.OTHER or tensor.size == 0 or not roles_known:
            return sum(_BY_ROLE.values()) * tensor.size / max(weights, 1)
        if tags.role is Role.OUTPUT:
            return _of_output(tensor, estimator)
        if tags.role is Role.EMBEDDING:
            return as_input + (_of_output(tensor, estimator) if embedding_is_output else 0)
        of_role = _FUSED_QKV if tags.role is Role.QKV else _BY_ROLE[tags.role]
        value = of_role * _share(tensor) / totals[_pool(tensor)]
        if tags.role in (Role.GATE, Role.UP, Role.DOWN) and tags.layer is not None:
            value *= _LAST_LAYERS.get(last_layers[tags.stack] - tags.layer, 1)
        return value

    return {tensor: sensitivity(tensor) for tensor in tensors}


def _pool(tensor: LazyTensor) -> Role:
    role = tensor.tags.like or tensor.tags.role
    return Role.V if role is Role.QKV else role


def _share(tensor: LazyTensor) -> float:
    """Weigh a tensor by its size, less so for stacked experts, of which a token meets only some."""
    return math.prod(tensor.shape[-2:]) * math.sqrt(math.prod(tensor.shape[:-2]))


def _of_output(tensor: LazyTensor, estimator: Estimator) -> float:
    if not estimator.covers(tensor):
        return _USUAL_OUTPUT
    rows = np.concatenate([run for _, run in sample_of(tensor)]).reshape(-1, tensor.columns)
    with np.errstate(all="ignore"):
        squares = np.square(rows, dtype=np.float64) * estimator.inputs(tensor)
    if not np.isfinite(squares).all():
        return _USUAL_OUTPUT
    return _PER_LOGIT_VARIANCE * math.fsum(squares.ravel().tolist()) / len(rows)

"""Trying each type on a sample of a tensor."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...encoding._kernels import FEEDBACK_ROWS
from ...encoding.array_checks import EFFORTS, Effort, Floats
from ...encoding.codec import Conversion, difference
from ...encoding.feedback import Feedback
from ...encoding.pieces import Piece
from ...encoding.threads import stop_if_abandoned
from ...errors import BadValueError
from ...model.tensor import LazyTensor, TensorInfo
from ...qtype import CODEBOOKS, SEARCHED_ON_REQUEST, QType, nbytes
from ..importance import Origin
from ..weighting import Weighting
from .exact_types import ONLY_IF_EXACT, repeats_itself, smallest_exact_type
from .samples import LONGEST_WHOLE_ROW, sample_of

Sample = list[tuple[Piece, Floats]]
Trial = Callable[[QType, int], float]  # the relative squared error of a type, at an effort


def _types(names: str) -> list[QType]:
    return [QType[name] for name in names.split()]


# By the block size that the rows fit. All run on llama.cpp's CPU, CUDA, Metal and Vulkan back ends.
_CANDIDATES = {
    256: _types(
        "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS Q4_K Q5_K Q6_K Q8_0"
    ),
    32: _types("Q4_0 IQ4_NL Q4_1 Q5_0 Q5_1 Q8_0"),
}


class Choice(NamedTuple):
    size: int
    loss: float
    qtype: QType
    exact: bool = False  # so nothing larger is worth having


def _sample_importance(
    tensor: LazyTensor, runs: list[Piece], weighting: Weighting
) -> Floats | None:
    """Weight by weight, since the runs may be of different experts."""
    origin = weighting.origin_for(tensor, QType.Q4_K)
    if origin is None:
        return None
    importance = weighting.importances.load(tensor, origin)
    whole = Conversion(tensor.shape, tensor.qtype, QType.Q4_K, importance)
    return np.concatenate(
        [np.resize(np.asarray(whole.importance_of(run)), run.size) for run in runs]
    )


def _trial_effort(qtype: QType, effort: Effort) -> int:
    """The quickest effort whose error is close to the real run's."""
    if qtype in SEARCHED_ON_REQUEST:
        return EFFORTS.index(effort)
    return EFFORTS.index("fast" if qtype in CODEBOOKS or effort == "fast" else "normal")


def _fitting_types(tensor: TensorInfo, weighting: Weighting) -> list[QType]:
    fitting = (types for block, types in _CANDIDATES.items() if tensor.columns % block == 0)
    return [qtype for qtype in next(fitting, []) if qtype in weighting.loadable_types]


def lacks_types(tensor: TensorInfo, weighting: Weighting) -> bool:
    """Whether an imatrix entry would let it be smaller."""
    return any(weighting.is_lacking(tensor, qtype) for qtype in _fitting_types(tensor, weighting))


def candidate_types(tensor: TensorInfo, weighting: Weighting) -> list[QType]:
    """The last is a float type."""
    if tensor.size == 0:
        return [tensor.qtype]
    types = [t for t in _fitting_types(tensor, weighting) if not weighting.is_lacking(tensor, t)]
    return [*types, QType.BF16 if tensor.qtype is QType.BF16 else QType.F16]


def _plain_trial(
    tensor: LazyTensor, sample: Sample, weighting: Weighting, *, weighted: bool = True
) -> Trial:
    """The importance always guides the search, and if `weighted` it weighs the error too."""
    values = _finite_weights(sample).view(np.uint8)
    whole = Piece(0, values.size // 4)
    importance = _sample_importance(tensor, [piece for piece, _ in sample], weighting)
    weights = importance if weighted else None

    def squared_error(qtype: QType, effort: int) -> float:
        trial = Conversion((whole.size,), QType.F32, qtype, effort=effort)
        if importance is not None and weighting.origin_for(tensor, qtype):
            trial = replace(trial, importance=importance[None])
        blocks = trial.convert(values, whole)
        error = difference(values, QType.F32, blocks, qtype, weights).relative_rmse
        return error * error

    return squared_error


def _feedback_trial(tensor: LazyTensor, sample: Sample, weighting: Weighting) -> Trial:
    """Preparing for each expert would take longer than the trials, so their mean stands for all."""
    importance = weighting.importances.load(tensor, Origin.IMATRIX)
    mean = functools.reduce(np.add, importance) / np.float32(len(importance))  # in a fixed order
    feedback = Feedback(mean[None], weighting.importances.correlations(tensor))
    rows = _finite_weights(sample).reshape(-1, tensor.columns)
    return functools.partial(feedback.remaining_error, rows)


def _finite_weights(sample: Sample) -> Floats:
    weights = np.concatenate([run for _, run in sample])
    weights[~np.isfinite(weights)] = 0  # the run refuses these, whether or not they are sampled
    return weights


def _exact_type(
    tensor: LazyTensor, sample: Sample, types: list[QType], weighting: Weighting
) -> QType | None:
    if not types or not repeats_itself(values := _finite_weights(sample)):
        return None
    extras = [
        qtype
        for qtype in ONLY_IF_EXACT
        if tensor.columns % qtype.block_size == 0 and qtype in weighting.loadable_types
    ]
    trial = _plain_trial(tensor, sample, weighting, weighted=False)

    def error_of(qtype: QType) -> float:
        stop_if_abandoned()
        return math.sqrt(trial(qtype, _trial_effort(qtype, weighting.options.effort)))

    return smallest_exact_type(values, dict.fromkeys(types + extras), error_of)


def _excess_harm(qtype: QType) -> float:
    """Sensitivities hold for small errors. At two bits, a unit of error does twice the harm."""
    coarseness = 2 / qtype.bits_per_weight
    return 1 + coarseness * coarseness * coarseness * coarseness  # pow varies by platform


def measure_choices(tensor: LazyTensor, sensitivity: float, weighting: Weighting) -> list[Choice]:
    """The types worth having, smallest first: each has less error than all before it."""
    if tensor.size == 0:
        return [Choice(0, 0.0, tensor.qtype)]
    types = candidate_types(tensor, weighting)
    feeds_back = weighting.feeds_back(tensor) and tensor.columns <= LONGEST_WHOLE_ROW
    sample = sample_of(tensor, FEEDBACK_ROWS if feeds_back else 0)
    choices = []
    if (exact := _exact_type(tensor, sample, types[:-1], weighting)) is not None:
        choices.append(Choice(nbytes(exact, tensor.size), 0.0, exact, exact=True))
        types = [qtype for qtype in types if qtype.bits_per_weight < exact.bits_per_weight]
        types.append(exact)
    trial = (_feedback_trial if feeds_back else _plain_trial)(tensor, sample, weighting)
    for qtype in types:
        stop_if_abandoned()
        if qtype is exact:
            continue
        try:
            error = trial(qtype, _trial_effort(qtype, weighting.options.effort))
        except BadValueError:  # too large for this type
            continue
        loss = sensitivity * error * _excess_harm(qtype)
        choices.append(Choice(nbytes(qtype, tensor.size), loss, qtype))

    worthwhile: list[Choice] = []
    for choice in sorted(choices) or [Choice(tensor.nbytes, 0.0, tensor.qtype)]:
        if not worthwhile or choice.loss < worthwhile[-1].loss or choice.qtype is types[-1]:
            worthwhile.append(choice)
    return worthwhile

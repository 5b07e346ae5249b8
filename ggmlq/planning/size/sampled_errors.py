"""Trying each type on a sample of a tensor."""

from typing import NamedTuple

import numpy as np

from ...encoding.array_checks import EFFORTS, Effort, Floats
from ...encoding.codec import Conversion, difference
from ...encoding.pieces import Piece
from ...errors import BadValueError
from ...model.model import LazyTensor
from ...qtype import CODEBOOKS, SEARCHED_ON_REQUEST, QType, nbytes
from ..importance import Importances


def _types(names: str) -> list[QType]:
    return [QType[name] for name in names.split()]


# By the block size that the rows fit. All run on llama.cpp's CPU, CUDA, Metal and Vulkan back ends.
_CANDIDATES = {
    256: _types(
        "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS Q4_K Q5_K Q6_K Q8_0"
    ),
    32: _types("Q4_0 IQ4_NL Q4_1 Q5_0 Q5_1 Q8_0"),
}
_SAMPLE_RUNS = 16
_SAMPLE_SHARE = 256  # one weight in so many, within these bounds:
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 1 << 12, 1 << 16


class Choice(NamedTuple):
    size: int
    loss: float
    qtype: QType


def sample_of(tensor: LazyTensor) -> list[tuple[Piece, Floats]]:
    """Evenly spaced runs of whole rows, or the starts of very long rows."""
    wanted = min(max(tensor.size // _SAMPLE_SHARE, _FEWEST_WEIGHTS), _MOST_WEIGHTS)
    width, rows = min(tensor.columns, 8 * _MOST_WEIGHTS), tensor.size // tensor.columns
    runs = min(_SAMPLE_RUNS, rows, max(wanted // width, 4))
    rows_per_run = max(min(wanted // width, rows) // runs, 1)
    starts = (k * rows // runs + (rows // runs - rows_per_run) // 2 for k in range(runs))
    found = [Piece(start * tensor.columns, rows_per_run * width) for start in starts]
    return [(piece, tensor.read_floats(piece)) for piece in found]


def _sample_importance(
    tensor: LazyTensor, runs: list[Piece], importances: Importances
) -> Floats | None:
    """Weight by weight, since the runs may be of different experts."""
    importance = importances.for_tensor(tensor, QType.Q4_K)
    if importance is None:
        return None
    whole = Conversion(tensor.shape, tensor.qtype, QType.Q4_K, importance.load())
    return np.concatenate(
        [np.resize(np.asarray(whole.importance_of(run)), run.size) for run in runs]
    )


def _trial_effort(qtype: QType, effort: Effort) -> int:
    """The quickest effort whose error is close to the real run's."""
    if qtype in SEARCHED_ON_REQUEST:
        return EFFORTS.index(effort)
    return EFFORTS.index("fast" if qtype in CODEBOOKS or effort == "fast" else "normal")


def measure_choices(
    tensor: LazyTensor, sensitivity: float, importances: Importances, effort: Effort
) -> list[Choice]:
    """The types worth having, smallest first: each has less error than all before it."""
    if tensor.size == 0:
        return [Choice(0, 0.0, tensor.qtype)]
    as_float = QType.BF16 if tensor.qtype is QType.BF16 else QType.F16
    types = next((found for block, found in _CANDIDATES.items() if tensor.columns % block == 0), [])
    sample = sample_of(tensor)
    weights = np.concatenate([run for _, run in sample])
    weights[~np.isfinite(weights)] = 0  # the run refuses these, whether or not they are sampled
    values = weights.view(np.uint8)
    whole = Piece(0, values.size // 4)
    importance = _sample_importance(tensor, [piece for piece, _ in sample], importances)

    choices = []
    for qtype in (*types, as_float):
        if importances.is_lacking(tensor, qtype):
            continue
        weighted = importance is not None and importances.for_tensor(tensor, qtype) is not None
        weighting = importance[None] if importance is not None and weighted else None
        trial = Conversion((whole.size,), QType.F32, qtype, weighting, _trial_effort(qtype, effort))
        try:
            blocks = trial.convert(values, whole)
        except BadValueError:  # too large for this type
            continue
        error = difference(values, QType.F32, blocks, qtype, importance).relative_rmse
        choices.append(Choice(nbytes(qtype, tensor.size), sensitivity * error * error, qtype))

    worthwhile: list[Choice] = []
    for choice in sorted(choices) or [Choice(tensor.nbytes, 0.0, tensor.qtype)]:
        if not worthwhile or choice.loss < worthwhile[-1].loss or choice.qtype is as_float:
            worthwhile.append(choice)
    return worthwhile

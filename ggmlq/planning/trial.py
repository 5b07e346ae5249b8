"""Trying each type on a sample of a tensor."""

from typing import NamedTuple

import numpy as np

from ..checks import Effort, Floats
from ..codec import Conversion, difference
from ..errors import BadValueError
from ..jobs import Piece
from ..model import LazyTensor
from ..qtype import CODEBOOKS, FLOATS, QType, nbytes
from .importance import Importances

# These run on llama.cpp's CPU, CUDA, Metal and Vulkan back ends alike.
_FOR_ROWS_OF_256 = (
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS Q4_K Q5_K Q6_K Q8_0"
)
_FOR_ROWS_OF_32 = "Q4_0 IQ4_NL Q4_1 Q5_0 Q5_1 Q8_0"
_SAMPLE_RUNS = 16
_SAMPLE_SHARE = 128  # one weight in so many, within these bounds:
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 1 << 13, 1 << 16


class Choice(NamedTuple):
    size: int
    loss: float
    qtype: QType


def sample_of(tensor: LazyTensor) -> list[tuple[Piece, Floats]]:
    """Evenly spaced runs of whole rows, or the starts of very long rows."""
    wanted = min(max(tensor.size // _SAMPLE_SHARE, _FEWEST_WEIGHTS), _MOST_WEIGHTS)
    width, rows = min(tensor.columns, _MOST_WEIGHTS), tensor.size // tensor.columns
    runs = min(_SAMPLE_RUNS, rows, max(wanted // width, 4))
    rows_per_run = max(
        min(
            wanted // runs // width, tensor.shape[-2] if len(tensor.shape) > 1 else 1, rows // runs
        ),
        1,
    )
    starts = (min((2 * k + 1) * rows // (2 * runs), rows - rows_per_run) for k in range(runs))
    found = [Piece(start * tensor.columns, rows_per_run * width) for start in starts]
    return [(piece, tensor.read_floats(piece)) for piece in found]


def measure_choices(
    tensor: LazyTensor, sensitivity: float, importances: Importances, effort: Effort
) -> list[Choice]:
    """The types worth having, smallest first: each has less error than all before it."""
    as_float = tensor.qtype if tensor.qtype in FLOATS - {QType.F32} else QType.F16
    if tensor.size == 0:
        return [Choice(0, 0.0, tensor.qtype)]
    names = _FOR_ROWS_OF_256 if tensor.columns % 256 == 0 else _FOR_ROWS_OF_32
    types = [QType[name] for name in names.split() if tensor.columns % 32 == 0]
    sample = sample_of(tensor)
    values = np.concatenate([run for _, run in sample]).view(np.uint8)
    whole = Piece(0, values.size // 4)

    def spread(qtype: QType) -> Floats | None:
        """The sample's importance, weight by weight, since its runs may be of different experts."""
        if (importance := importances.for_tensor(tensor, qtype)) is None:
            return None
        if not loaded:
            source = Conversion(tensor.shape, QType.F32, qtype, importance.load())
            loaded.append(
                np.concatenate([np.resize(source.importance_of(p), p.size) for p, _ in sample])
            )
        return loaded[0]

    loaded: list[Floats] = []
    judge, choices = spread(QType.Q4_K), []
    for qtype in (*types, as_float):
        if importances.is_lacking(tensor, qtype):
            continue
        importance = spread(qtype)
        trial_effort = (
            0 if qtype in CODEBOOKS else 1 + (effort == "best" and qtype.block_size == 32)
        )
        weighting = None if importance is None else importance[None]
        try:
            blocks = Conversion((whole.size,), QType.F32, qtype, weighting, trial_effort).convert(
                values, whole
            )
        except (
            BadValueError
        ):  # too large for this type; a NaN is reported when the tensor is written
            continue
        error = difference(values, QType.F32, blocks, qtype, judge).relative_rmse
        choices.append(Choice(nbytes(qtype, tensor.size), sensitivity * error * error, qtype))
    worthwhile: list[Choice] = []
    for choice in sorted(choices) or [Choice(tensor.nbytes, 0.0, tensor.qtype)]:
        if not worthwhile or choice.loss < worthwhile[-1].loss or choice.qtype is as_float:
            worthwhile.append(choice)
    return worthwhile

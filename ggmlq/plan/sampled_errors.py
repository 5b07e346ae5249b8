"""What each type would cost a tensor, in bytes and in error, tried on a sample of its rows."""

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import BadValueError
from ..kernels._kernels import FEEDBACK_ROWS
from ..kernels.array_checks import EFFORTS, Effort, Floats
from ..kernels.codec import Conversion, difference
from ..kernels.feedback import Feedback
from ..kernels.pieces import Piece
from ..kernels.threads import stop_if_abandoned
from ..model.tensor import LazyTensor, TensorInfo
from ..qtype import CODEBOOKS, SEARCHED_ON_REQUEST, QType, nbytes
from .importance import ImportanceKind
from .weighting import Weighting

_SAMPLE_RUNS = 16
_SAMPLE_SHARE = 256  # one weight in so many, within these bounds:
_FEWEST_WEIGHTS, _MOST_WEIGHTS = 1 << 12, 1 << 16
_LONGEST_WHOLE_ROW = 8 * _MOST_WEIGHTS

# Too poor for other weights, or beaten there by a K-quant of their size.
_ONLY_IF_EXACT = (QType.TQ1_0, QType.Q4_0, QType.IQ4_NL, QType.Q4_1, QType.Q5_0, QType.Q5_1)

_RUN, _MOST_RUNS = 32, 256
_MOST_DISTINCT = 0.95  # of a run's weights; ordinary ones in bfloat16 have 0.98
# Relative errors: from rounding scales to fp16, and weights to bfloat16.
_FP16_ERROR, _BFLOAT16_ERROR = 6e-4, 2.5e-3

# By the block size that the rows fit. All run on llama.cpp's CPU, CUDA, Metal and Vulkan back ends.
_CANDIDATES = {
    256: "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS Q4_K Q5_K Q6_K Q8_0",
    32: "Q4_0 IQ4_NL Q4_1 Q5_0 Q5_1 Q8_0",
}

Sample = list[tuple[Piece, Floats]]
Trial = Callable[[QType, int], float]  # the relative squared error of a type, at an effort


def sample_of(tensor: LazyTensor, fewest_rows: int = 0) -> Sample:
    """Read evenly spaced runs of whole rows, or the starts of very long rows."""
    wanted = min(max(tensor.size // _SAMPLE_SHARE, _FEWEST_WEIGHTS), _MOST_WEIGHTS)
    wanted = max(wanted, min(fewest_rows * tensor.columns, 16 * _MOST_WEIGHTS))
    width, rows = min(tensor.columns, _LONGEST_WHOLE_ROW), tensor.size // tensor.columns
    runs = min(_SAMPLE_RUNS, rows, max(wanted // width, 4))
    rows_per_run = max(min(wanted // width, rows) // runs, 1)

    def run_from(row: int) -> tuple[Piece, Floats]:
        piece = Piece(min(row, rows - rows_per_run) * tensor.columns, rows_per_run * width)
        return piece, tensor.read_floats(piece)

    sample = []
    for run in range(runs):
        stretch = range(run * rows // runs, (run + 1) * rows // runs)
        piece, values = run_from(stretch.start + (rows // runs - rows_per_run) // 2)
        # Every type holds constant rows well, so they say nothing about their neighbours.
        if not _varied_rows(values, width).any():
            row = _first_varied_row(tensor, stretch, width)
            if row is not None:
                piece, values = run_from(row)
        sample.append((piece, values))
    return sample


def _varied_rows(values: Floats, width: int) -> NDArray[np.bool_]:
    rows = values.reshape(-1, width)
    return np.asarray((rows != rows[:, :1]).any(axis=1))


def _first_varied_row(tensor: LazyTensor, stretch: range, width: int) -> int | None:
    step = max(_MOST_WEIGHTS // tensor.columns, 1)
    for first in stretch[::step]:
        stop_if_abandoned()
        count = min(step, stretch.stop - first)
        values = tensor.read_floats(Piece(first * tensor.columns, count * width))
        varied = np.flatnonzero(_varied_rows(values, width))
        if varied.size:
            return first + int(varied[0])
    return None


def _repeats_itself(sample: Floats) -> bool:
    """Return whether values recur as on a grid, which spares ordinary weights the trials."""
    runs = sample[: sample.size // _RUN * _RUN].reshape(-1, _RUN)
    if len(runs) == 0:
        return False
    ordered = np.sort(runs[:: max(len(runs) // _MOST_RUNS, 1)])
    return bool((ordered[:, 1:] != ordered[:, :-1]).mean() < _MOST_DISTINCT)


class Candidate(NamedTuple):
    """One type for a tensor: its size in bytes, and the divergence that it would cause."""

    size: int
    loss: float
    qtype: QType
    exact: bool = False  # so nothing larger is worth having


def _sample_importance(
    tensor: LazyTensor, runs: list[Piece], weighting: Weighting
) -> Floats | None:
    """Return each sampled weight's importance, since the runs may be of different experts."""
    origin = weighting.origin_for(tensor, QType.Q4_K)
    if origin is None:
        return None
    importance = weighting.importances.load(tensor, origin)
    whole = Conversion(tensor.shape, tensor.qtype, QType.Q4_K, importance)
    return np.concatenate(
        [np.resize(np.asarray(whole.importance_of(run)), run.size) for run in runs]
    )


def _trial_effort(qtype: QType, effort: Effort) -> int:
    """Return the quickest effort whose error is close to the real run's."""
    if qtype in SEARCHED_ON_REQUEST:
        return EFFORTS.index(effort)
    return EFFORTS.index("fast" if qtype in CODEBOOKS or effort == "fast" else "normal")


def _fitting_types(tensor: TensorInfo, weighting: Weighting) -> list[QType]:
    names = next((x for block, x in _CANDIDATES.items() if tensor.columns % block == 0), "")
    return [QType[name] for name in names.split() if QType[name] in weighting.loadable_types]


def lacks_types(tensor: TensorInfo, weighting: Weighting) -> bool:
    """Return whether an imatrix entry would let the tensor be smaller."""
    return any(weighting.is_lacking(tensor, qtype) for qtype in _fitting_types(tensor, weighting))


def candidate_types(tensor: TensorInfo, weighting: Weighting) -> list[QType]:
    """List the types that a size target may give the tensor. The last is a float type."""
    if tensor.size == 0:
        return [tensor.qtype]
    types = [t for t in _fitting_types(tensor, weighting) if not weighting.is_lacking(tensor, t)]
    return [*types, QType.BF16 if tensor.qtype is QType.BF16 else QType.F16]


def _plain_trial(
    tensor: LazyTensor, sample: Sample, weighting: Weighting, *, weighted: bool = True
) -> Trial:
    """Make a trial. Importance guides its search and, if `weighted`, weighs its error too."""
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
    """Make a trial with error feedback. For speed, the experts' mean importance serves all."""
    importance = weighting.importances.load(tensor, ImportanceKind.IMATRIX)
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
    """Find the smallest type that holds weights which already lie on a grid."""
    if not types or not _repeats_itself(values := _finite_weights(sample)):
        return None
    extras = [
        qtype
        for qtype in _ONLY_IF_EXACT
        if tensor.columns % qtype.block_size == 0 and qtype in weighting.loadable_types
    ]
    trial = _plain_trial(tensor, sample, weighting, weighted=False)
    is_bfloat16 = not (values.view(np.uint32) & 0xFFFF).any()
    for qtype in sorted(dict.fromkeys(types + extras), key=lambda qtype: qtype.bits_per_weight):
        stop_if_abandoned()
        with suppress(BadValueError):  # too large for this type
            error = math.sqrt(trial(qtype, _trial_effort(qtype, weighting.options.effort)))
            if error <= (_BFLOAT16_ERROR if is_bfloat16 else _FP16_ERROR):
                return qtype
    return None


def _excess_harm(qtype: QType) -> float:
    """Return how much worse a coarse type's error is than a small one's: twice, at two bits."""
    coarseness = 2 / qtype.bits_per_weight
    return 1 + coarseness * coarseness * coarseness * coarseness  # pow varies by platform


def measure_candidates(
    tensor: LazyTensor, sensitivity: float, weighting: Weighting
) -> list[Candidate]:
    """List the types worth having, smallest first. Each has less error than all before it."""
    if tensor.size == 0:
        return [Candidate(0, 0.0, tensor.qtype)]
    types = candidate_types(tensor, weighting)
    feeds_back = weighting.feeds_back(tensor) and tensor.columns <= _LONGEST_WHOLE_ROW
    sample = sample_of(tensor, FEEDBACK_ROWS if feeds_back else 0)
    choices = []
    if (exact := _exact_type(tensor, sample, types[:-1], weighting)) is not None:
        choices.append(Candidate(nbytes(exact, tensor.size), 0.0, exact, exact=True))
        types = [qtype for qtype in types if qtype.bits_per_weight < exact.bits_per_weight]
        types.append(exact)
    trial = (_feedback_trial if feeds_back else _plain_trial)(tensor, sample, weighting)
    for qtype in types:
        stop_if_abandoned()
        if qtype is exact:
            continue
        with suppress(BadValueError):  # too large for this type
            error = trial(qtype, _trial_effort(qtype, weighting.options.effort))
            loss = sensitivity * error * _excess_harm(qtype)
            choices.append(Candidate(nbytes(qtype, tensor.size), loss, qtype))

    worthwhile: list[Candidate] = []
    for choice in sorted(choices) or [Candidate(tensor.nbytes, 0.0, tensor.qtype)]:
        if not worthwhile or choice.loss < worthwhile[-1].loss or choice.qtype is types[-1]:
            worthwhile.append(choice)
    return worthwhile

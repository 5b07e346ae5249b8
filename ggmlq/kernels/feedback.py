"""Error feedback: what is prepared once for a matrix's inputs, and used for all of its rows."""

import math
import threading
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from ..errors import BadValueError
from ..qtype import CODEBOOKS, SEARCHED, QType, nbytes
from . import _kernels
from .array_checks import EFFORTS, Floats
from .cpu import backend
from .threads import Recent

# Calibration sees few tokens, so each column's own share of the inputs is raised: by a part of its
# importance, and by a part of the median's, which keeps huge shifts off nearly silent columns.
DAMPING = 0.1
_MEDIAN_DAMPING = 0.05
# Shifts grow with the importance of the errors that they make up for, over that damping. Ordinary
# inputs stay below this mean, and massive activations exceed it a thousandfold.
_MOST_MEAN_IMPORTANCE = 40  # times the median
# Most of a model's divergence comes from a few unusual tokens, whose inputs lie where the
# correlations do not reach, and feedback moves error there. So it trusts them less, the more of a
# column they leave unexplained.
_DISTRUST = 1.5
# Each direction of the correlations takes time, and weak ones are mostly the calibration's luck.
_WEAK_SHARE = 0.0012  # of the energy that the columns do not share
_MOST_FORGONE_GAIN = 0.05  # of all those that are left out
_RANK_STEP = 16  # the kernels take as long for fewer
# Feedback within a tile disturbs the roundings that its scales were chosen for, and takes time.
# Below this predicted gain, it gains nothing on held-out inputs.
LEAST_GAIN_WITHIN_TILE = 1.03
THOROUGH = len(EFFORTS)  # the kernels' effort between "normal" and "best"
THOROUGH_TYPES = frozenset({QType.Q2_K, QType.Q3_K, QType.Q4_K, QType.Q5_K, QType.Q6_K})


def effort_with_feedback(qtype: QType, effort: int) -> int:
    """Return the kernels' effort. Beside feedback, a K-quant's extra trials cost little."""
    return THOROUGH if effort == EFFORTS.index("normal") and qtype in THOROUGH_TYPES else effort


def damping_floor(importance: Floats) -> float:
    return _MEDIAN_DAMPING * _median(importance)


def _median(values: Floats) -> float:
    middle = len(values) // 2
    return float(np.partition(values, middle)[middle])


def _bounded(importance: Floats) -> Floats:
    """Return the importance under the highest ceiling that keeps its mean within the limit.

    The other columns make up for a massive one's error only as far as if its importance were at
    that ceiling, or it would wreck them. Its own rounding still counts fully.
    """
    rising = np.sort(importance).astype(np.float64)
    allowed = _MOST_MEAN_IMPORTANCE * len(rising) * rising[len(rising) // 2]
    below = np.cumsum(rising) - rising
    ceiling = ((allowed - below) / np.arange(len(rising), 0, -1)).max()
    return np.minimum(importance, np.float32(ceiling))


def trusted_correlations(importance: Floats, correlations: NDArray[Any]) -> Floats:
    """Return the correlations that feedback acts on: bounded, weakened, and of a useful rank."""
    factors, bounded = np.ascontiguousarray(correlations, np.float32), _bounded(importance)
    explained = _row_energies(factors, np.ones(factors.shape[1], np.float32))
    trust = np.float32(1 / (1 + _DISTRUST * max(1 - _median(explained), 0)))
    # The searches see to the few heavy columns, so it is the typical one's error that matters.
    own = len(factors) * _median(bounded * (np.float32(1 + DAMPING) - trust * explained))
    shares = trust * _row_energies(factors.T, bounded) / np.float32(own)
    kept = factors.take(_useful_directions(shares, len(factors)), axis=1)
    kept *= np.sqrt(trust * bounded / importance)[:, None]
    return kept


def _useful_directions(shares: Floats, columns: int) -> NDArray[np.intp]:
    weakest_first = np.argsort(shares, kind="stable")
    rising = shares[weakest_first].astype(np.float64)
    # Feedback removes nearly all the error along a direction that far outweighs one column.
    gains = rising * rising / (rising + 2 / columns)
    dropped = np.count_nonzero((rising < _WEAK_SHARE) & (np.cumsum(gains) < _MOST_FORGONE_GAIN))
    steps = max(math.ceil((len(shares) - dropped) / _RANK_STEP), 1)
    return np.sort(weakest_first[-steps * _RANK_STEP :])


class Feedback:
    """The error feedback for one input of a matrix.

    `importance` is normalised, with one row per expert, and `correlations` is (columns, rank).
    It prepares itself on first use. Of many experts, only those in use stay prepared.
    """

    def __init__(self, importance: Floats, correlations: NDArray[Any]) -> None:
        self.importance, self.correlations = importance, correlations
        self._plans = Recent(2)

    def plan_for(self, qtype: QType, expert: int = 0) -> _kernels.FeedbackPlan:
        importance, grouped = self.importance[expert], qtype in CODEBOOKS

        def prepare() -> _kernels.FeedbackPlan:
            factors = trusted_correlations(importance, self.correlations)
            floor = damping_floor(importance)
            return _kernels.FeedbackPlan(
                backend(), importance, factors, DAMPING, floor, LEAST_GAIN_WITHIN_TILE, grouped
            )

        return self._plans.get((expert, grouped), prepare)

    def remaining_error(self, rows: Floats, qtype: QType, effort: int, expert: int = 0) -> float:
        """Return the relative squared error of these whole rows' products with the inputs.

        Without correlations, it would be the importance-weighted error. Types with no search are
        encoded without feedback.
        """
        rows = np.ascontiguousarray(rows, np.float32)
        source, decoded = rows.reshape(-1).view(np.uint8), np.empty_like(rows)
        blocks = np.empty(nbytes(qtype, rows.size), np.uint8)
        try:
            if qtype in SEARCHED:
                effort = effort_with_feedback(qtype, effort)
                self.plan_for(qtype, expert).convert(source, QType.F32, blocks, qtype, effort)
            else:
                backend().convert(source, QType.F32, blocks, qtype)
        except _kernels.RefusedValue as refusal:
            value = rows.flat[refusal.args[0]]
            raise BadValueError(f"{value} cannot be stored in {qtype.name}.") from None
        backend().convert(blocks, qtype, decoded.reshape(-1).view(np.uint8), QType.F32)
        return self._relative_error(rows, rows - decoded, self.importance[expert])

    def _relative_error(self, rows: Floats, errors: Floats, importance: Floats) -> float:
        """Sum the error with the kernels, so that a plan made from it is the same everywhere."""
        factors = np.multiply(self.correlations, np.sqrt(_bounded(importance))[:, None], dtype="f4")
        ones = np.ones(factors.shape[1], np.float32)
        diagonal = importance * np.float32(1 + DAMPING) + np.float32(damping_floor(importance))
        projected = np.zeros((len(rows), factors.shape[1]), np.float32)
        backend().add_product(projected, errors, np.ascontiguousarray(factors))
        own = diagonal - _row_energies(factors, ones)
        noise = math.fsum(_row_energies(errors, own)) + math.fsum(_row_energies(projected, ones))
        signal = math.fsum(_row_energies(rows, diagonal))
        return noise / signal if signal else float(noise > 0)


class SharedFeedback:
    """A pool that gives matrices with one input, such as Q, K and V, the same `Feedback`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_use = WeakSet[Feedback]()

    def get(self, importance: Floats, correlations: Floats) -> Feedback:
        with self._lock:
            for feedback in self._in_use:
                same_importance = np.array_equal(feedback.importance, importance)
                if same_importance and np.array_equal(feedback.correlations, correlations):
                    return feedback
            feedback = Feedback(importance, correlations)
            self._in_use.add(feedback)
            return feedback


def _row_energies(matrix: Floats, weights: Floats) -> Floats:
    energies = np.empty(len(matrix), np.float32)
    backend().row_energies(np.ascontiguousarray(matrix), weights, energies)
    return energies

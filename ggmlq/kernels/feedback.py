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
# Feedback within a tile disturbs the roundings that its scales were chosen for, and takes time.
# Below this predicted gain, it gains nothing on held-out inputs.
LEAST_GAIN_WITHIN_TILE = 1.03
THOROUGH = len(EFFORTS)  # the kernels' effort between "normal" and "best"
THOROUGH_TYPES = frozenset({QType.Q2_K, QType.Q3_K, QType.Q4_K, QType.Q5_K, QType.Q6_K})


def effort_with_feedback(qtype: QType, effort: int) -> int:
    """Return the kernels' effort. Beside feedback, a K-quant's extra trials cost little."""
    return THOROUGH if effort == EFFORTS.index("normal") and qtype in THOROUGH_TYPES else effort


def damping_floor(importance: Floats) -> float:
    middle = len(importance) // 2
    return _MEDIAN_DAMPING * float(np.partition(importance, middle)[middle])


def bounded_correlations(importance: Floats, correlations: NDArray[Any]) -> Floats:
    """Return the correlations, weakened for columns so important that they would wreck the rest.

    The other columns make up for such a column's error only as far as if its importance were at a
    ceiling: the highest that keeps the mean within its limit. Its own rounding still counts fully.
    """
    rising = np.sort(importance).astype(np.float64)
    allowed = _MOST_MEAN_IMPORTANCE * len(rising) * rising[len(rising) // 2]
    below = np.cumsum(rising) - rising
    ceiling = ((allowed - below) / np.arange(len(rising), 0, -1)).max()
    shares = np.minimum(ceiling / importance.astype(np.float64), 1)
    scales = np.sqrt(shares).astype(np.float32)[:, None]
    bounded: Floats = np.multiply(correlations, scales, dtype=np.float32, order="C")
    return bounded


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
            factors = bounded_correlations(importance, self.correlations)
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
        factors = np.sqrt(importance)[:, None] * bounded_correlations(importance, self.correlations)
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

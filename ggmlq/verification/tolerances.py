"""How far a type's rounding can move weights, whichever tool quantized them."""

from functools import cache

import numpy as np

from ..arrays import fake_quantize_array
from ..qtype import ACTIVATIONS, SEARCHED, QType, is_quantized

# Importance and error feedback buy a smaller error in the outputs with a larger one in the weights.
# On trained models that was up to 1.7 times the usual error, and 6 times in a single row.
_SLACK = 3.0
_MOST_ERROR = 0.9  # Zeros have an error of 1.
_CLIPPED_ROW = 0.5  # A search may clip an outlier in a column of little importance.


@cache
def usual_error(qtype: QType) -> float:
    """Return a type's relative RMS error on normally distributed weights, or 0 for a float."""
    if not is_quantized(qtype):
        return 0.0
    weights = np.random.default_rng(0).standard_normal((16, 256), np.float32)
    rounded = fake_quantize_array(weights, QType.Q8_0 if qtype in ACTIVATIONS else qtype, threads=1)
    return float(np.linalg.norm(rounded - weights) / np.linalg.norm(weights))


def error_limit(qtype: QType) -> float:
    """Return the largest relative RMS error that a quantized type explains in a whole tensor."""
    return min(_SLACK * usual_error(qtype), _MOST_ERROR)


def row_error_limit(qtype: QType) -> float:
    """Return the same for one row, relative to that row or to a typical one if that is larger."""
    least = max(_CLIPPED_ROW if qtype in SEARCHED else 0, 2.2 * usual_error(qtype))
    return max(min(2 * error_limit(qtype), _MOST_ERROR), least)

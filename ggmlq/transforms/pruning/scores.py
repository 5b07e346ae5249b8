"""How much each unit of a matrix matters, and which units stay. Plain arrays, as in training.

Sums are NumPy's own, in float64 and without BLAS, so that every CPU ranks the units alike.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]
Mask = NDArray[np.bool_]


def kept_count(dense_ratio: float, units: int) -> int:
    """DeepSpeed's rule, with its floating-point product."""
    return math.ceil(dense_ratio * units)


def kept_mask(scores: NDArray[Any], dense_ratio: float) -> Mask:
    return best_mask(scores, kept_count(dense_ratio, scores.size))


def best_mask(scores: NDArray[Any], count: int) -> Mask:
    """True for the best of `scores`, of any shape. Of equal scores, the first ones stay."""
    best_first = np.argsort(-scores.reshape(-1), kind="stable")
    mask = np.zeros(scores.size, np.bool_)
    mask[best_first[:count]] = True
    return mask.reshape(scores.shape)


def l1_scores(weights: NDArray[Any]) -> Scores:
    """One for each row, or for each filter of a convolution. A single weight's is its magnitude."""
    magnitudes = np.abs(weights.reshape(len(weights), -1)).astype(np.float64, order="C")
    return np.asarray(magnitudes.sum(axis=1))


def weight_ranks(values: NDArray[np.float32], start: int, gains: bytes) -> NDArray[np.uint32]:
    """Integers in the order of the weights' magnitudes, times their columns' gains if any.

    `values` are flat, and begin at `start` in their tensor.
    """
    magnitudes = np.abs(values)
    if gains:
        by_column = np.frombuffer(gains, np.float32)
        with np.errstate(all="ignore"):
            magnitudes *= np.resize(np.roll(by_column, -(start % len(by_column))), len(values))
    return magnitudes.view(np.uint32)

"""Calibration files of version 1, written from the documented format without ggmlq."""

import numpy as np

from .builders import F32, STRING, U32, Typed, importances


def factor(columns, rank=8, seed=0):
    """Correlations in which `rank` directions hold most of each column."""
    rows = np.random.default_rng(seed).standard_normal((columns, rank))
    return (0.95 * rows / np.linalg.norm(rows, axis=1, keepdims=True)).astype(np.float16)


def calibration(tensors, *, rank=8, sensitivities=None):
    """Tensors and metadata. All matrices with rows of one length share their correlations."""
    stored, numbers = {}, {}
    for name, means in importances(tensors).items():
        columns = numbers[name] = means.shape[-1]
        stored[f"{name}.in_sum2"] = 4 * means
        stored[f"{name}.counts"] = np.full((*means.shape[:-1], 1), 4, np.float32)
        stored[f"correlations.{columns}"] = factor(columns, rank)
    sensitivities = sensitivities or {}
    return stored, {
        "general.type": "imatrix",
        "imatrix.datasets": ["text.txt"],
        "imatrix.chunk_count": 1,
        "imatrix.chunk_size": 4,
        "ggmlq.calibration.version": 1,
        "ggmlq.correlations.matrices": Typed(STRING, list(numbers)),
        "ggmlq.correlations.values": Typed(U32, list(numbers.values())),
        "ggmlq.sensitivities.matrices": Typed(STRING, list(sensitivities)),
        "ggmlq.sensitivities.values": Typed(F32, list(sensitivities.values())),
    }

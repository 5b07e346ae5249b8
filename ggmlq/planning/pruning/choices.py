"""Scoring a subject's units, and choosing those that stay."""

from typing import NamedTuple

import numpy as np

from ...model import views
from ...model.tensor import LazyTensor
from ...transforms.pruning import reading
from ...transforms.pruning.blocks import Unit
from ...transforms.pruning.scores import Mask, Scores, best_mask
from ..importance import Importances, Origin
from ..recipes.prune import Score
from .subjects import Subject

# Relative to the largest. Calibration may miss a column, whose weights must still outrank zeros.
_LEAST_IMPORTANCE = 1e-20


class Choice(NamedTuple):
    drops_only_zeros: bool  # as after training with the same pruning
    mask: Mask | None = None  # of the units that stay; for single weights, the rest instead
    gains: bytes = b""
    rank: int = 0
    ties_end: int = 0


def weighed_tensor(subject: Subject) -> LazyTensor:
    """The one whose inputs' importance counts."""
    return subject.block.consumer if subject.block else subject.scored[0]


class Chooser:
    """Safe to use from any thread."""

    def __init__(self, importances: Importances, *, may_estimate: bool) -> None:
        self._importances, self._may_estimate = importances, may_estimate

    def origin_for(self, subject: Subject) -> Origin | None:
        tensor = weighed_tensor(subject)
        if subject.prune.score is Score.L1 or subject.prune.unit is Unit.CHANNELS:
            return None
        if self._importances.is_measured(tensor):
            return Origin.IMATRIX
        estimated = self._may_estimate and self._importances.estimator.covers(tensor)
        return Origin.ESTIMATED if estimated else None

    def choose(self, subject: Subject, kept: int) -> Choice:
        importance = self._importance(subject)
        if subject.prune.unit is Unit.WEIGHTS:
            gains = b"" if importance is None else np.sqrt(importance).astype(np.float32).tobytes()
            rank, ties_end, nonzero = reading.last_to_stay(_part(subject), gains, kept)
            return Choice(nonzero <= kept, None, gains, rank, ties_end)
        scores = _scores(subject, importance)
        mask = best_mask(scores, kept)
        return Choice(not scores[~mask].any(), mask)

    def _importance(self, subject: Subject) -> Scores | None:
        origin, tensor = self.origin_for(subject), weighed_tensor(subject)
        if origin is None:
            return None
        if origin is Origin.IMATRIX:
            rows = self._importances.measured(tensor)
        else:
            rows = self._importances.estimator.inputs(tensor).reshape(-1, tensor.columns)
        expert = subject.rows[0] if subject.rows else 0
        values = rows[expert % len(rows)].astype(np.float64)
        return np.asarray(np.maximum(values / (values.max() or 1), _LEAST_IMPORTANCE))


def _part(subject: Subject) -> LazyTensor:
    assert subject.rows is not None
    return views.sliced(subject.scored[0], *subject.rows)


def _scores(subject: Subject, importance: Scores | None) -> Scores:
    by_l1 = subject.prune.score is Score.L1
    if subject.rows is not None:
        part = _part(subject)
        if by_l1:
            return reading.row_l1(part)
        return reading.row_energies(part, importance if len(part.shape) == 2 else None)
    if subject.prune.unit is Unit.HEADS:
        columns = _column_scores(subject, importance)
        return np.asarray(columns.reshape(subject.units, -1).sum(axis=1))
    rows = np.concatenate([reading.row_l1(tensor) for tensor in subject.scored])
    l1: Scores = rows.reshape(-1, subject.units).sum(axis=0)
    # A neuron whose rows were zeroed is dead, whatever an older imatrix says.
    return l1 if by_l1 else _column_scores(subject, importance) * (l1 > 0)


def _column_scores(subject: Subject, importance: Scores | None) -> Scores:
    squared = subject.prune.score is Score.IMPORTANCE
    sums = reading.column_sums(weighed_tensor(subject), squared=squared)
    return sums if importance is None else sums * importance

"""Importance estimated from a model's own weights.

An imatrix holds the mean square of each matrix's inputs. Taking a norm's input to be white noise,
its output has gain² + bias², and a matrix's output has its squared rows weighted by that.
"""

import math
import threading
from functools import partial, reduce

import numpy as np

from ..kernels.array_checks import Floats
from ..kernels.cpu import backend
from ..kernels.pieces import PIECE_WEIGHTS, Piece, pieces
from ..kernels.threads import Recent, SharedJobs
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, TensorInfo, position_of
from ..model.views import sliced
from ..qtype import INTEGERS
from ..runtimes.architecture import EMBEDDINGS, OUTPUT
from ..runtimes.architectures import architecture_of, predicts_tokens

_SHORTCUT_SCALE = 32  # of the pieces that the extension reads by itself
_NORMS_KEPT = 32  # several matrices follow each
_VALUES_KEPT = 1 << 22  # of finished estimates; those of a large model's experts would exceed it


class Estimator:
    """Estimates importance for one model. Threads that want the same estimate share the work."""

    def __init__(self, model: LazyModel) -> None:
        self._architecture = architecture_of(model)
        usable = (t for t in model.tensors if t.qtype not in INTEGERS and t.size)
        self._tensors = {(t.tags.stack, t.tags.layer, t.tags.part): t for t in usable}
        self._embedding_is_output = model.tied and predicts_tokens(model)
        self._started: dict[str, tuple[Floats, SharedJobs]] = {}
        self._finished: dict[str, Floats] = {}
        self._values_kept = 0
        self._norms_outputs = Recent(_NORMS_KEPT)
        self._lock = threading.Lock()

    def covers(self, tensor: TensorInfo) -> bool:
        return bool(self._norm_before(tensor) or self._matrices_before(tensor))

    def inputs(self, tensor: TensorInfo) -> Floats:
        """Return the mean square of each column's input, for a tensor that is covered.

        Where it follows from stacked matrices, each expert has a row.
        """
        squares = self._from_white_noise(tensor)
        if self._architecture.damps_estimates and tensor.tags.layer is not None:
            return np.sqrt(np.sqrt(squares))
        return squares

    def _from_white_noise(self, tensor: TensorInfo) -> Floats:
        norm = self._norm_before(tensor)
        if norm is None:
            return self.finish_reading(tensor)
        return self._norms_outputs.get(norm, partial(self._output_of, norm))

    def _output_of(self, norm: LazyTensor) -> Floats:
        with np.errstate(all="ignore"):
            squares = np.square(norm.read_floats())
            bias = self._beside(norm, norm.tags.part.removesuffix("weight") + "bias")
            if bias and bias.shape == norm.shape:
                squares += np.square(bias.read_floats())
        return _usable(squares)

    def reads_matrices(self, tensor: TensorInfo) -> bool:
        """Return whether the estimate is slow, so that waiting threads should `finish_reading`."""
        return bool(self._matrices_before(tensor))

    def finish_reading(self, tensor: TensorInfo) -> Floats:
        """Return the product of the mean squares that the matrices before this one put out."""
        with self._lock:
            if tensor.name in self._finished:
                return self._finished[tensor.name]
            if tensor.name not in self._started:
                self._started[tensor.name] = self._start_reading(tensor)
            energies, jobs = self._started[tensor.name]
        jobs.finish()
        with self._lock, np.errstate(all="ignore"):
            self._started.pop(tensor.name, None)
            if tensor.name not in self._finished:
                while self._values_kept > _VALUES_KEPT:
                    self._values_kept -= self._finished.pop(next(iter(self._finished))).size
                self._finished[tensor.name] = _usable(reduce(np.multiply, energies))
                self._values_kept += energies[0].size
            return self._finished[tensor.name]

    def _start_reading(self, tensor: TensorInfo) -> tuple[Floats, SharedJobs]:
        matrices = self._matrices_before(tensor)
        energies = np.empty((len(matrices), *matrices[0].shape[:-1]), np.float32)
        jobs = []
        for matrix, out in zip(matrices, energies.reshape(len(matrices), -1), strict=True):
            inputs = self._from_white_noise(matrix)
            parts = pieces(matrix.shape, scale=_SHORTCUT_SCALE if matrix.file_rows else 1)
            jobs += [partial(_row_energies, matrix, inputs, out, piece) for piece in parts]
        return energies, SharedJobs(jobs)

    def _beside(self, tensor: TensorInfo, part: str) -> LazyTensor | None:
        return self._tensors.get((tensor.tags.stack, tensor.tags.layer, part))

    def _norm_before(self, tensor: TensorInfo) -> LazyTensor | None:
        is_output = self._embedding_is_output and tensor.tags.part == EMBEDDINGS[0]
        part = self._architecture.norm_before.get(OUTPUT if is_output else tensor.tags.part)
        norm = self._beside(tensor, part) if part else None
        if name := self._architecture.norm_elsewhere(tensor.tags):
            position = position_of(name)
            norm = self._tensors.get((position.stack, position.layer, position.part))
        fits = norm and norm.shape == (tensor.columns,) and tensor.columns <= PIECE_WEIGHTS
        return norm if fits else None

    def _matrices_before(self, tensor: TensorInfo) -> list[LazyTensor]:
        parts = self._architecture.matrices_before.get(tensor.tags.part, ())
        found = [matrix for part in parts if (matrix := self._beside(tensor, part))]
        if len(found) == 1 and found[0].shape[:-1] == (2 * tensor.columns,):  # gate and up in one
            found = [
                sliced(found[0], first, first + tensor.columns) for first in (0, tensor.columns)
            ]
        outputs = (*tensor.shape[-3:-2], tensor.columns)
        fit = all(m.shape[:-1] == outputs and self._norm_before(m) for m in found)
        return found if fit else []


def _usable(squares: Floats) -> Floats:
    return squares if math.isfinite(squares.max()) else np.ones_like(squares)


def _row_energies(matrix: LazyTensor, inputs: Floats, out: Floats, piece: Piece) -> None:
    columns, shortcut = matrix.columns, matrix.file_rows
    out = out[piece.start // columns : (piece.start + piece.size) // columns]
    if not (shortcut and shortcut.row_energies(piece, inputs, out)):
        backend().row_energies(matrix.read_floats(piece).reshape(-1, columns), inputs, out)

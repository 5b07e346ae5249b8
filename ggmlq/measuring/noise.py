"""Disturbing a running model as if some of its matrices had been quantized.

Only a few rows of each are. Their errors show how the rounding meets this matrix's inputs, and a
random mixture of them, scaled to each row's weights, stands for the errors of all the rows.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..containers.calibration import MeasuredInput
from ..encoding.array_checks import EFFORTS, Floats, normalised_importance
from ..encoding.codec import Conversion, decode, difference
from ..encoding.feedback import Feedback
from ..encoding.pieces import Piece
from ..model.tensor import LazyTensor
from ..qtype import QType
from .graph import Node, Watcher

_SAMPLED_ROWS = 64
_WEIGHTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Noise:
    """What quantizing a matrix to about four bits would do."""

    errors: Floats  # of the sampled rows, each scaled to a root mean square of 1
    row_scales: Floats  # the root mean square of every row
    relative_error: float  # squared, as a size target measures it


def can_disturb(tensor: LazyTensor) -> bool:
    return tensor.size > 0 and tensor.columns % QType.IQ4_NL.block_size == 0


def noise_of(tensor: LazyTensor, measured: MeasuredInput | None) -> Noise:
    all_rows = tensor.size // tensor.columns
    picked = (2 * np.arange(_SAMPLED_ROWS) + 1) * all_rows // (2 * _SAMPLED_ROWS)
    rows = np.stack(
        [tensor.read_floats(Piece(row * tensor.columns, tensor.columns)) for row in picked.tolist()]
    )
    scales = _root_mean_squares(rows)[:, None]
    rows /= np.where(scales > 0, scales, np.float32(1))

    sums = np.ones(tensor.columns, np.float32)
    if measured is not None:
        sums = measured.sums.sum(axis=0) if measured.importance is None else measured.importance
    importance = normalised_importance(sums[None])
    qtype = QType.Q4_K if tensor.columns % QType.Q4_K.block_size == 0 else QType.IQ4_NL
    effort, feedback = EFFORTS.index("normal"), None
    if measured is not None and measured.correlations is not None:
        feedback = Feedback(importance, measured.correlations)
    conversion = Conversion(rows.shape, QType.F32, qtype, importance, effort, feedback=feedback)
    weights = rows.ravel().view(np.uint8)
    blocks = conversion.convert(weights, Piece(0, rows.size))
    errors = decode(blocks, qtype).reshape(rows.shape) - rows
    if feedback:
        relative = feedback.remaining_error(rows, qtype, effort)
    else:
        by_weight = np.tile(importance[0], len(rows))
        relative = difference(weights, QType.F32, blocks, qtype, by_weight).relative_rmse ** 2
    return Noise(errors, _row_scales(tensor), relative)


def _root_mean_squares(rows: Floats) -> Floats:
    roots: Floats = np.sqrt(np.einsum("ij,ij->i", rows, rows) / np.float32(rows.shape[1]))
    return roots


def _row_scales(tensor: LazyTensor) -> Floats:
    """Of a stack of matrices, the first stands for all."""
    rows, step = tensor.shape[-2], max(_WEIGHTS_AT_ONCE // tensor.columns, 1)
    parts = []
    for first in range(0, rows, step):
        piece = Piece(first * tensor.columns, min(step, rows - first) * tensor.columns)
        parts.append(_root_mean_squares(tensor.read_floats(piece).reshape(-1, tensor.columns)))
    return np.concatenate(parts)


class Disturbance(Watcher):
    """Adds these matrices' noise, amplified, to whatever is made from them."""

    def __init__(self, noises: Mapping[str, Noise], gain: float) -> None:
        self._noises, self._gain = noises, np.float32(gain)

    def wants(self, node: Node) -> bool:
        uses_matrix = node.is_product or node.operation == "GET_ROWS"
        return uses_matrix and node.source(0).name in self._noises

    def sees(self, node: Node) -> None:
        name = node.source(0).name
        noise, inputs, outputs = self._noises[name], node.source(1).read(), node.read()
        if node.is_product:
            random = np.random.default_rng(zlib.crc32(name.encode()))
            mixture = random.standard_normal((_SAMPLED_ROWS, outputs.shape[-1]), np.float32)
            mixture *= noise.row_scales / np.float32(_SAMPLED_ROWS**0.5)
            sampled = inputs.reshape(-1, inputs.shape[-1]) @ noise.errors.T
            change = (sampled @ mixture).reshape(*inputs.shape[:-1], -1)
        else:  # an embedding, whose inputs are the numbers of its rows
            rows = inputs.ravel()
            change = noise.errors[rows % _SAMPLED_ROWS] * noise.row_scales[rows, None]
            change = change.reshape(outputs.shape)
        change *= self._gain
        outputs += change
        node.overwrite(outputs)

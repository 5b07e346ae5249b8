"""How much each matrix matters: the divergence that a unit of its relative squared error causes.

A probe runs a text with noise on some matrices, as if they had been quantized. One probe of each
kind of matrix, on a long text, gives the kind's total, and short probes of layers share that out.

Only a few rows of each matrix are really quantized. Their errors show how the rounding meets its
inputs, and a random mixture of them, scaled to each row's weights, stands for those of all rows.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..files.imatrix import MeasuredInput
from ..kernels.array_checks import EFFORTS, Floats, normalised_importance
from ..kernels.codec import Conversion, decode, difference
from ..kernels.feedback import Feedback
from ..kernels.pieces import Piece
from ..measuring.child import TokenCounter
from ..measuring.divergence import cosine, kl_divergence
from ..measuring.graph import Node, NodeWatcher
from ..measuring.loaded_model import LoadedModel, Tokens
from ..model.tensor import LazyTensor
from ..qtype import QType

Doubles = NDArray[np.float64]

_SAMPLED_ROWS = 64
_WEIGHTS_AT_ONCE = 1 << 20
# Probing may run this share of the calibration's tokens, or twice that to reach enough.
_SHARE_OF_TOKENS = 0.15
_ENOUGH_TOKENS = 5000
_SHORT = 64  # tokens in a probe of a layer
_SHORTEST_LONG, _LONGEST = 64, 384  # and in a probe of a kind
# Noise is amplified to stand out from that of llama.cpp's own rounding. This gives it the power
# of less than two bits rather than four, beyond which a matrix no longer responds in proportion.
_MOST_POWER = 48.0
_MOST_DIVERGENCE = 0.25  # beyond this the model does not either
_AIMED_DIVERGENCE = 0.03
_USUAL_SENSITIVITY = 2.0  # of all the matrices of one kind
_LEAST_SHARE = 0.1  # of its kind's median: a short text can miss what a layer does


@dataclass(frozen=True)
class _Noise:
    """What quantizing a matrix to about four bits would do."""

    errors: Floats  # of the sampled rows, each scaled to a root mean square of 1
    row_scales: Floats  # the root mean square of every row
    relative_error: float  # squared, as a size target measures it


def can_disturb(tensor: LazyTensor) -> bool:
    return tensor.size > 0 and tensor.columns % QType.IQ4_NL.block_size == 0


def _noise_of(tensor: LazyTensor, measured: MeasuredInput | None) -> _Noise:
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
    return _Noise(errors, _row_scales(tensor), relative)


def _root_mean_squares(rows: Floats) -> Floats:
    roots: Floats = np.sqrt(np.einsum("ij,ij->i", rows, rows) / np.float32(rows.shape[1]))
    return roots


def _row_scales(tensor: LazyTensor) -> Floats:
    """Return each row's root mean square. In a stack of matrices, the first stands for all."""
    rows, step = tensor.shape[-2], max(_WEIGHTS_AT_ONCE // tensor.columns, 1)
    parts = []
    for first in range(0, rows, step):
        piece = Piece(first * tensor.columns, min(step, rows - first) * tensor.columns)
        parts.append(_root_mean_squares(tensor.read_floats(piece).reshape(-1, tensor.columns)))
    return np.concatenate(parts)


class _Disturbance(NodeWatcher):
    """A watcher that adds these matrices' noise, amplified, to whatever is made from them."""

    def __init__(self, noises: Mapping[str, _Noise], gain: float) -> None:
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


@dataclass(frozen=True)
class Probes:
    """The plan of which matrices are disturbed together, and on how many tokens."""

    kinds: list[list[list[LazyTensor]]]  # by kind, then by the group that one probe disturbs
    long: int  # tokens in a probe of a kind

    @property
    def tokens(self) -> int:
        short = sum(len(kind) for kind in self.kinds if len(kind) > 1)
        return self.long * len(self.kinds) + _SHORT * short


def plan_probes(matrices: Sequence[LazyTensor], calibrated_tokens: int) -> Probes:
    by_kind: dict[tuple[str, str], list[LazyTensor]] = {}
    for tensor in sorted(matrices, key=lambda tensor: tensor.tags.layer or 0):
        by_kind.setdefault((tensor.tags.stack, tensor.tags.part), []).append(tensor)
    share = _SHARE_OF_TOKENS * calibrated_tokens
    budget = int(max(share, min(2 * share, _ENOUGH_TOKENS))) // max(len(by_kind), 1)
    long = min(max(budget // 3, _SHORTEST_LONG), _LONGEST)
    groups = (budget - long) // _SHORT
    return Probes([_grouped(kind, groups) for kind in by_kind.values()], long)


def _grouped(layers: list[LazyTensor], most: int) -> list[list[LazyTensor]]:
    """Group neighbouring layers, which are alike, but leave the first and the last alone."""
    if most >= len(layers):
        return [[tensor] for tensor in layers]
    if most < 3:
        return [layers]
    middle, runs = layers[1:-1], most - 2
    inner = [middle[k * len(middle) // runs : (k + 1) * len(middle) // runs] for k in range(runs)]
    return [layers[:1], *inner, layers[-1:]]


class _ProbeText:
    """A text to probe with, and what the undisturbed model makes of it."""

    def __init__(
        self, loaded: LoadedModel, tokens: Tokens, average: Callable[[Doubles], float]
    ) -> None:
        self._loaded, self._tokens, self._average = loaded, tokens, average
        # With little before them, the first tokens respond unlike the rest, and far more.
        self._first_scored = 0 if loaded.embeds else len(tokens) // 4
        loaded.watcher = None
        self._original = loaded.finite(loaded.run(tokens, self._first_scored)).copy()
        self._floor = 0.0

    def find_floor(self, noises: Mapping[str, _Noise]) -> None:
        """Measure what the slightest early change causes, as llama.cpp then rounds differently."""
        self._floor = self._divergence(noises, power=1e-3)

    def response(self, noises: Mapping[str, _Noise], power: float) -> float:
        """Return the divergence that the noise would cause at a power of 1."""
        divergence = self._divergence(noises, power)
        for _ in range(3):
            if divergence <= _MOST_DIVERGENCE:
                break
            power *= _AIMED_DIVERGENCE / (divergence if np.isfinite(divergence) else 10)
            divergence = self._divergence(noises, power)
        return max(divergence - self._floor, divergence / 4) / power

    def _divergence(self, noises: Mapping[str, _Noise], power: float) -> float:
        self._loaded.watcher = _Disturbance(noises, power**0.5)
        disturbed = self._loaded.run(self._tokens, self._first_scored)
        pairs = zip(self._original, disturbed, strict=True)
        if self._loaded.embeds:
            return self._average(np.array([1 - cosine(*pair) for pair in pairs]))
        return self._average(np.array([kl_divergence(*pair) for pair in pairs]))


def _mean(divergences: Doubles) -> float:
    return float(divergences.mean())


def _steady_mean(divergences: Doubles) -> float:
    """Average the square roots, since a plain mean of so few would hang on the largest."""
    return float(np.sqrt(np.maximum(divergences, 0)).mean() ** 2)


def measure_sensitivities(
    loaded: LoadedModel,
    probes: Probes,
    inputs: Sequence[MeasuredInput],
    chunks: Sequence[Tokens],
    counter: TokenCounter,
) -> dict[str, float]:
    """Return each matrix's sensitivity, but for those that the model did not respond to."""
    measured = {name: known for known in inputs for name in known.matrices}
    loaded.prepare(watched=True)
    long = _ProbeText(loaded, _varied(chunks, probes.long), _mean)
    short = _ProbeText(loaded, _varied(chunks, _SHORT), _steady_mean)
    matrices = [tensor for kind in probes.kinds for group in kind for tensor in group]
    noises = {tensor.name: _noise_of(tensor, measured.get(tensor.name)) for tensor in matrices}
    if early := [tensor for tensor in matrices if tensor.tags.layer == 0]:
        for text in (long, short):
            text.find_floor(_noises_for(early[:1], noises))

    divergences: dict[str, float] = {}
    for kind in probes.kinds:
        members = _noises_for([tensor for group in kind for tensor in group], noises)
        error = float(np.mean([noise.relative_error for noise in members.values()]))
        total = long.response(members, _power_for(_USUAL_SENSITIVITY * error))
        counter.add(probes.long)
        shares = _shares(short, [_noises_for(group, noises) for group in kind], total, counter)
        divergences.update(zip(members, (total * shares).tolist(), strict=True))
    ratios = {name: d / (noises[name].relative_error or np.inf) for name, d in divergences.items()}
    return {name: ratio for name, ratio in ratios.items() if 1e-30 < ratio < 1e30}


def _noises_for(tensors: Sequence[LazyTensor], noises: Mapping[str, _Noise]) -> dict[str, _Noise]:
    return {tensor.name: noises[tensor.name] for tensor in tensors}


def _power_for(expected_divergence: float) -> float:
    return min(_AIMED_DIVERGENCE / (expected_divergence or 1), _MOST_POWER)


def _shares(
    text: _ProbeText, groups: list[dict[str, _Noise]], total: float, counter: TokenCounter
) -> Doubles:
    """Return each matrix's part of its kind's total."""
    sizes = [len(group) for group in groups]
    responses = np.ones(len(groups))
    if len(groups) > 1:
        for index, group in enumerate(groups):
            power = _power_for(total * len(group) / sum(sizes))
            responses[index] = text.response(group, power) / len(group)
            counter.add(_SHORT)
    shares = np.repeat(responses, sizes)
    shares = np.maximum(shares, _LEAST_SHARE * np.median(shares))
    return shares / (float(shares.sum()) or 1)


def _varied(chunks: Sequence[Tokens], size: int) -> Tokens:
    """Pick a chunk's start that is neither repetitive, which nothing disturbs, nor gibberish."""
    starts = sorted((chunk[:size] for chunk in chunks), key=lambda start: len(np.unique(start)))
    return starts[len(starts) * 2 // 3]

"""How much each matrix matters: the divergence that a unit of its relative squared error causes.

A probe runs a text with noise on some matrices, as if they had been quantized. One probe of each
kind of matrix, on a long text, gives the kind's total, and short probes of layers share that out.

Only a few rows of each matrix are really quantized. Their errors show how the rounding meets its
inputs, and a random mixture of them, scaled to each row's weights, stands for those of all rows.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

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
from ..measuring.stages import Run, run_each
from ..model.tensor import LazyTensor
from ..qtype import QType
from .workspace import Workspace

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
_RETRIES = 3  # with less noise, of a probe that went beyond that
_USUAL_SENSITIVITY = 2.0  # of all the matrices of one kind
_LEAST_SHARE = 0.1  # of its kind's median: a short text can miss what a layer does


class _Noise(NamedTuple):
    """What quantizing a matrix to about four bits would do."""

    # In this file, `errors` are those of the sampled rows, each scaled to a root mean square of 1,
    # and `row_scales` is the root mean square of every row.
    file: str
    relative_error: float  # squared, as a size target measures it


Noises = Mapping[str, _Noise]  # by the matrix's name


def can_disturb(tensor: LazyTensor) -> bool:
    return tensor.size > 0 and tensor.columns % QType.IQ4_NL.block_size == 0


def _noise_of(tensor: LazyTensor, measured: MeasuredInput | None, work: Workspace) -> _Noise:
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
    return _Noise(work.save({"errors": errors, "row_scales": _row_scales(tensor)}), relative)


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

    def __init__(self, noises: Noises, power: float, work: Workspace) -> None:
        self._noises, self._gain, self._work = noises, np.float32(power**0.5), work

    def wants(self, node: Node) -> bool:
        uses_matrix = node.is_product or node.operation == "GET_ROWS"
        return uses_matrix and node.source(0).name in self._noises

    def sees(self, node: Node) -> None:
        name = node.source(0).name
        noise = self._work.load(self._noises[name].file)
        errors, row_scales = noise["errors"], noise["row_scales"]
        inputs, outputs = node.source(1).read(), node.read()
        if node.is_product:
            random = np.random.default_rng(zlib.crc32(name.encode()))
            mixture = random.standard_normal((_SAMPLED_ROWS, outputs.shape[-1]), np.float32)
            mixture *= row_scales / np.float32(_SAMPLED_ROWS**0.5)
            sampled = inputs.reshape(-1, inputs.shape[-1]) @ errors.T
            change = (sampled @ mixture).reshape(*inputs.shape[:-1], -1)
        else:  # an embedding, whose inputs are the numbers of its rows
            rows = inputs.ravel()
            change = errors[rows % _SAMPLED_ROWS] * row_scales[rows, None]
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


@dataclass
class _ProbeText:
    """A text to probe with, and what the undisturbed model makes of it."""

    tokens: Tokens
    average: Callable[[Doubles], float]
    original: Floats | None = None
    floor: float = 0.0  # what the slightest early change causes, as llama.cpp then rounds otherwise


class _Probe(NamedTuple):
    text: _ProbeText
    noises: Noises
    power: float


class _Prober:
    """Runs many probes at a time, since a model larger than memory is fetched once for them all."""

    def __init__(self, loaded: LoadedModel, work: Workspace, counter: TokenCounter) -> None:
        self._loaded, self._work, self._counter = loaded, work, counter

    def find_floors(self, texts: Sequence[_ProbeText], early: Noises) -> None:
        """Run the texts undisturbed, and then with very little of an early matrix's noise."""
        plain = [_Probe(text, {}, 0) for text in texts]
        slight = [_Probe(text, early, 1e-3) for text in texts if early]
        outputs = self._outputs([*plain, *slight])
        for text in texts:
            text.original = self._loaded.finite(next(outputs)).copy()
        for probe, disturbed in zip(slight, outputs, strict=True):
            probe.text.floor = self._divergence(probe.text, disturbed)

    def responses(self, probes: Sequence[_Probe], retries: int = _RETRIES) -> list[float]:
        """Return the divergence that each probe's noise would cause at a power of 1."""
        responses, weaker = [], {}
        outputs = self._outputs(probes, self._counter.add if retries == _RETRIES else None)
        for index, (probe, disturbed) in enumerate(zip(probes, outputs, strict=True)):
            divergence = self._divergence(probe.text, disturbed)
            responses.append(max(divergence - probe.text.floor, divergence / 4) / probe.power)
            if retries and not divergence <= _MOST_DIVERGENCE:
                factor = _AIMED_DIVERGENCE / (divergence if np.isfinite(divergence) else 10)
                weaker[index] = probe._replace(power=probe.power * factor)
        if weaker:
            again = self.responses(list(weaker.values()), retries - 1)
            for index, response in zip(weaker, again, strict=True):
                responses[index] = response
        return responses

    def _outputs(
        self, probes: Sequence[_Probe], advance: Callable[[int], None] | None = None
    ) -> Iterator[Floats]:
        runs = []
        for text, noises, power in probes:
            # With little before them, the first tokens respond unlike the rest, and far more.
            first_scored = 0 if self._loaded.embeds else len(text.tokens) // 4
            runs.append(Run(text.tokens, first_scored, _Disturbance(noises, power, self._work)))
        return run_each(self._loaded, runs, advance)

    def _divergence(self, text: _ProbeText, disturbed: Floats) -> float:
        assert text.original is not None
        pairs = zip(text.original, disturbed, strict=True)
        if self._loaded.embeds:
            return text.average(np.array([1 - cosine(*pair) for pair in pairs]))
        return text.average(np.array([kl_divergence(*pair) for pair in pairs]))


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
    work: Workspace,
    counter: TokenCounter,
) -> dict[str, float]:
    """Return each matrix's sensitivity, but for those that the model did not respond to."""
    loaded.prepare(watched=True)
    matrices = [tensor for kind in probes.kinds for group in kind for tensor in group]
    unmeasured, noises = {tensor.name: tensor for tensor in matrices}, {}
    for measured in inputs:
        for name in unmeasured.keys() & measured.matrices:
            noises[name] = _noise_of(unmeasured.pop(name), measured, work)
    noises |= {name: _noise_of(tensor, None, work) for name, tensor in unmeasured.items()}

    def noises_for(tensors: Iterable[LazyTensor]) -> Noises:
        return {tensor.name: noises[tensor.name] for tensor in tensors}

    prober = _Prober(loaded, work, counter)
    long = _ProbeText(_varied(chunks, probes.long), _mean)
    short = _ProbeText(_varied(chunks, _SHORT), _steady_mean)
    prober.find_floors([long, short], noises_for([t for t in matrices if t.tags.layer == 0][:1]))
    kinds = [noises_for(chain(*kind)) for kind in probes.kinds]
    errors = [float(np.mean([noise.relative_error for noise in kind.values()])) for kind in kinds]
    powers = [_power_for(_USUAL_SENSITIVITY * error) for error in errors]
    totals = prober.responses([_Probe(long, *probe) for probe in zip(kinds, powers, strict=True)])
    by_layer = [
        _Probe(short, noises_for(group), _power_for(total * len(group) / sum(map(len, kind))))
        for kind, total in zip(probes.kinds, totals, strict=True)
        if len(kind) > 1
        for group in kind
    ]
    responses, divergences = iter(prober.responses(by_layer)), dict[str, float]()
    for kind, members, total in zip(probes.kinds, kinds, totals, strict=True):
        shares = _shares(kind, [next(responses) if len(kind) > 1 else 1.0 for _ in kind])
        divergences.update(zip(members, (total * shares).tolist(), strict=True))
    ratios = {name: d / (noises[name].relative_error or np.inf) for name, d in divergences.items()}
    return {name: ratio for name, ratio in ratios.items() if 1e-30 < ratio < 1e30}


def _power_for(expected_divergence: float) -> float:
    return min(_AIMED_DIVERGENCE / (expected_divergence or 1), _MOST_POWER)


def _shares(groups: Sequence[Sequence[LazyTensor]], responses: Sequence[float]) -> Doubles:
    """Return each matrix's part of its kind's total, given each group's response."""
    sizes = [len(group) for group in groups]
    shares: Doubles = np.repeat(np.divide(responses, sizes), sizes)
    shares = np.maximum(shares, _LEAST_SHARE * np.median(shares))
    return shares / (float(shares.sum()) or 1)


def _varied(chunks: Sequence[Tokens], size: int) -> Tokens:
    """Pick a chunk's start that is neither repetitive, which nothing disturbs, nor gibberish."""
    starts = sorted((chunk[:size] for chunk in chunks), key=lambda start: len(np.unique(start)))
    return starts[len(starts) * 2 // 3]

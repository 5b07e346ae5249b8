"""How much each matrix matters: the divergence that a unit of its relative squared error causes.

A probe runs a text with noise on some matrices. One probe of each kind of matrix, on a long text,
gives the kind's total, and short probes of single layers share that out. A short text overrates the
early layers, so more long probes then correct the total of each band of layers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..containers.calibration import MeasuredInput
from ..model.tags import Role
from ..model.tensor import LazyTensor
from .child import Tally
from .divergence import cosine, kl_divergence
from .noise import Disturbance, Noise, noise_of
from .runner import Runner, Tokens

_SHARE_OF_TOKENS = 0.3  # of the calibration's, that probing may run
_SHORT = 32  # tokens in a probe of a layer
_SHORTEST_LONG, _LONGEST = 64, 384  # and in a probe of a kind
# Noise is amplified to stand out from that of llama.cpp's own rounding. This gives it the power
# of two bits rather than four, beyond which a matrix no longer responds in proportion.
_MOST_POWER = 16.0
_MOST_DIVERGENCE = 0.25  # beyond this the model does not either
_AIMED_DIVERGENCE = 0.03
_LEAST_SHARE = 0.1  # of its kind's median: a short text can miss what a layer does
_TRUST = 0.7  # the power to which shares are raised, since so few tokens exaggerate them
_BANDS = 4
_ATTENTION = (Role.Q, Role.K, Role.V, Role.QKV, Role.O)


@dataclass(frozen=True)
class Probes:
    kinds: list[list[list[LazyTensor]]]  # by kind, then by the group that one probe disturbs
    bands: list[list[LazyTensor]]
    long: int

    @property
    def tokens(self) -> int:
        short = sum(len(kind) for kind in self.kinds if len(kind) > 1)
        return self.long * (len(self.kinds) + len(self.bands)) + _SHORT * short


def plan_probes(matrices: Sequence[LazyTensor], calibrated_tokens: int) -> Probes:
    by_kind: dict[tuple[str, str], list[LazyTensor]] = {}
    for tensor in sorted(matrices, key=lambda tensor: tensor.tags.layer or 0):
        by_kind.setdefault((tensor.tags.stack, tensor.tags.part), []).append(tensor)
    budget = int(_SHARE_OF_TOKENS * calibrated_tokens) // max(len(by_kind), 1)
    long = min(max(budget // 3, _SHORTEST_LONG), _LONGEST)
    groups = (budget - long) // _SHORT
    kinds = [_grouped(kind, groups) for kind in by_kind.values()]
    layered = [tensor for kind in kinds if len(kind) > 1 for group in kind for tensor in group]
    return Probes(kinds, _bands(layered), long)


def _bands(matrices: list[LazyTensor]) -> list[list[LazyTensor]]:
    """Runs of layers, with their attention apart from the rest."""
    layers = 1 + max((tensor.tags.layer or 0 for tensor in matrices), default=0)
    bands: dict[tuple[str, int, bool], list[LazyTensor]] = {}
    for tensor in matrices:
        tags = tensor.tags
        key = (tags.stack, _BANDS * (tags.layer or 0) // layers, tags.role in _ATTENTION)
        bands.setdefault(key, []).append(tensor)
    return list(bands.values())


def _grouped(layers: list[LazyTensor], most: int) -> list[list[LazyTensor]]:
    """Neighbours are alike, except at the ends."""
    if most >= len(layers):
        return [[tensor] for tensor in layers]
    if most < 3:
        return [layers]
    middle, runs = layers[1:-1], most - 2
    inner = [middle[k * len(middle) // runs : (k + 1) * len(middle) // runs] for k in range(runs)]
    return [layers[:1], *inner, layers[-1:]]


class _Text:
    """A text to probe with, and what the undisturbed model makes of it."""

    def __init__(self, runner: Runner, tokens: Tokens) -> None:
        self._runner, self._tokens = runner, tokens
        runner.watcher = None
        self._original = runner.run(tokens).copy()
        self._floor = 0.0

    def find_floor(self, noises: Mapping[str, Noise]) -> None:
        """The slightest change to an early layer makes llama.cpp round differently from there."""
        self._floor = self._divergence(noises, power=1e-3)

    def response(self, noises: Mapping[str, Noise], power: float) -> float:
        """The divergence that the noise would cause at a power of 1."""
        divergence = self._divergence(noises, power)
        for _ in range(3):
            if divergence <= _MOST_DIVERGENCE:
                break
            power *= _AIMED_DIVERGENCE / (divergence if np.isfinite(divergence) else 10)
            divergence = self._divergence(noises, power)
        return max(divergence - self._floor, divergence / 4) / power

    def _divergence(self, noises: Mapping[str, Noise], power: float) -> float:
        self._runner.watcher = Disturbance(noises, power**0.5)
        pairs = zip(self._original, self._runner.run(self._tokens), strict=True)
        if self._runner.embeds:
            return float(np.mean([1 - cosine(*pair) for pair in pairs]))
        return float(np.mean([kl_divergence(*pair) for pair in pairs]))


def measure_sensitivities(
    runner: Runner,
    probes: Probes,
    inputs: Sequence[MeasuredInput],
    chunks: Sequence[Tokens],
    tally: Tally,
) -> dict[str, float]:
    """A matrix that the model did not respond to is left out."""
    measured = {name: known for known in inputs for name in known.matrices}
    runner.prepare(watched=True)
    long, short = (_Text(runner, _varied(chunks, size)) for size in (probes.long, _SHORT))
    matrices = [tensor for kind in probes.kinds for group in kind for tensor in group]
    noises = {tensor.name: noise_of(tensor, measured.get(tensor.name)) for tensor in matrices}
    if early := [tensor for tensor in matrices if tensor.tags.layer == 0]:
        for text in (long, short):
            text.find_floor(_of(early[:1], noises))

    divergences: dict[str, float] = {}
    for kind in probes.kinds:
        members = _of([tensor for group in kind for tensor in group], noises)
        total = long.response(members, _MOST_POWER / len(members) ** 0.5)
        tally.add(probes.long)
        shares = _shares(short, [_of(group, noises) for group in kind], total, tally)
        divergences.update(zip(members, (total * shares).tolist(), strict=True))
    for band in probes.bands:
        _correct(divergences, long, _of(band, noises))
        tally.add(probes.long)
    ratios = {name: d / (noises[name].relative_error or np.inf) for name, d in divergences.items()}
    return {name: ratio for name, ratio in ratios.items() if 1e-30 < ratio < 1e30}


def _of(tensors: Sequence[LazyTensor], noises: Mapping[str, Noise]) -> dict[str, Noise]:
    return {tensor.name: noises[tensor.name] for tensor in tensors}


def _shares(
    text: _Text, groups: list[dict[str, Noise]], total: float, tally: Tally
) -> NDArray[np.float64]:
    """Each matrix's part of its kind's total."""
    sizes = [len(group) for group in groups]
    responses = np.ones(len(groups))
    if len(groups) > 1:
        for index, group in enumerate(groups):
            expected = total * len(group) / sum(sizes)
            power = min(_AIMED_DIVERGENCE / (expected or 1), _MOST_POWER)
            responses[index] = text.response(group, power) / len(group)
            tally.add(_SHORT)
    shares = np.repeat(responses, sizes)
    shares = np.maximum(shares, _LEAST_SHARE * np.median(shares)) ** _TRUST
    return shares / (float(shares.sum()) or 1)


def _correct(divergences: dict[str, float], text: _Text, band: Mapping[str, Noise]) -> None:
    found = text.response(band, _MOST_POWER / len(band) ** 0.5)
    if assumed := sum(divergences[name] for name in band):
        for name in band:
            divergences[name] *= found / assumed


def _varied(chunks: Sequence[Tokens], size: int) -> Tokens:
    """A chunk's start that is neither repetitive, which nothing disturbs, nor gibberish."""
    starts = sorted((chunk[:size] for chunk in chunks), key=lambda start: len(np.unique(start)))
    return starts[len(starts) * 2 // 3]

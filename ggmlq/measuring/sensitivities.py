"""How much each matrix matters: the divergence that a unit of its relative squared error causes.

A probe runs a text with noise on some matrices. One probe of each kind of matrix, on a long text,
gives the kind's total. Short probes of single layers then share that total out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..containers.calibration import MeasuredInput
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


@dataclass(frozen=True)
class Probes:
    kinds: list[list[list[LazyTensor]]]  # by kind, then by the group that one probe disturbs
    long: int

    @property
    def tokens(self) -> int:
        return sum(self.long + (_SHORT * len(kind) if len(kind) > 1 else 0) for kind in self.kinds)


def plan_probes(matrices: Sequence[LazyTensor], calibrated_tokens: int) -> Probes:
    by_kind: dict[tuple[str, str], list[LazyTensor]] = {}
    for tensor in sorted(matrices, key=lambda tensor: tensor.tags.layer or 0):
        by_kind.setdefault((tensor.tags.stack, tensor.tags.part), []).append(tensor)
    budget = int(_SHARE_OF_TOKENS * calibrated_tokens) // max(len(by_kind), 1)
    long = min(max(budget // 3, _SHORTEST_LONG), _LONGEST)
    groups = (budget - long) // _SHORT
    return Probes([_grouped(kind, groups) for kind in by_kind.values()], long)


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
    if early := [t for kind in probes.kinds for t in kind[0] if t.tags.layer == 0]:
        for text in (long, short):
            text.find_floor({early[0].name: noise_of(early[0], measured.get(early[0].name))})

    sensitivities = {}
    for kind in probes.kinds:
        noises = {t.name: noise_of(t, measured.get(t.name)) for group in kind for t in group}
        total = long.response(noises, _MOST_POWER / len(noises) ** 0.5)
        tally.add(probes.long)
        shares = np.ones(len(kind))
        for index, group in enumerate(kind if len(kind) > 1 else []):
            expected = total * len(group) / len(noises)
            power = min(_AIMED_DIVERGENCE / (expected or 1), _MOST_POWER)
            shares[index] = short.response({t.name: noises[t.name] for t in group}, power)
            shares[index] /= len(group)
            tally.add(_SHORT)
        shares = np.repeat(shares, [len(group) for group in kind])
        shares = np.maximum(shares, _LEAST_SHARE * np.median(shares))
        for (name, noise), share in zip(noises.items(), shares.tolist(), strict=True):
            if total * share > 0 and noise.relative_error > 0:
                sensitivities[name] = total * share / float(shares.sum()) / noise.relative_error
    return {name: value for name, value in sensitivities.items() if 1e-30 < value < 1e30}


def _varied(chunks: Sequence[Tokens], size: int) -> Tokens:
    """A chunk's start that is neither repetitive, which nothing disturbs, nor gibberish."""
    starts = sorted((chunk[:size] for chunk in chunks), key=lambda start: len(np.unique(start)))
    return starts[len(starts) * 2 // 3]

"""How far one model's outputs are from another's, token by token."""

import math
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..kernels.array_checks import Floats

# Stored logits are 16-bit steps below the highest. What is lower than the last step is too unlikely
# to count, and the rounding adds about 1e-8 to a divergence.
_STEP = np.float32(32 / 65535)
# Logits count as at most this far below the highest, since some models rule tokens out with minus
# infinity, and a smaller exponential would be subnormal, and slow.
_LOWEST = np.float32(-80)


class Prediction:
    """The distribution of the next token. A vocabulary is long, so it is passed over few times."""

    def __init__(self, shifted: Floats, top: int) -> None:
        """Take logits whose highest, at `top`, is 0."""
        self.top, self._shifted = top, shifted
        self._odds = np.exp(shifted)
        self._total = float(self._odds.sum())

    @classmethod
    def from_logits(cls, logits: Floats) -> Self:
        top = int(logits.argmax())
        shifted: Floats = logits - logits[top]
        return cls(shifted.clip(_LOWEST, 0, out=shifted), top)

    @classmethod
    def from_steps(cls, steps: NDArray[np.uint16]) -> Self:
        shifted = steps.astype(np.float32)
        shifted *= -_STEP
        return cls(shifted, int(steps.argmin()))

    def steps(self) -> NDArray[np.uint16]:
        """Store the logits in half the room. Only the first of the highest becomes 0."""
        steps: NDArray[np.uint16] = np.rint(self._shifted / -_STEP).clip(1, 65535).astype(np.uint16)
        steps[self.top] = 0
        return steps

    def surprise(self, token: int) -> float:
        """Return the negative logarithm of a token's probability."""
        return math.log(self._total) - float(self._shifted[token])

    def divergence(self, changed: "Prediction") -> float:
        """Return the KL divergence of another prediction from this one."""
        gaps: Floats = self._shifted - changed._shifted
        gaps *= self._odds
        return max(float(gaps.sum()) / self._total + math.log(changed._total / self._total), 0.0)


def kl_divergence(original: Floats, changed: Floats) -> float:
    """Return the KL divergence between two models' logits for one token."""
    return Prediction.from_logits(original).divergence(Prediction.from_logits(changed))


def cosine(original: Floats, changed: Floats) -> float:
    a, b = original.astype(np.float64), changed.astype(np.float64)
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1))

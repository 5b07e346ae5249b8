"""How far one model's outputs are from another's, token by token."""

import numpy as np
from numpy.typing import NDArray

from ..kernels.array_checks import Floats

# Stored logits are 16-bit steps below the highest. What is lower than the last step is too unlikely
# to count, and the rounding adds about 1e-8 to a divergence.
_STEP = np.float32(32 / 65535)


def log_probabilities(logits: Floats) -> Floats:
    """Return the log-softmax of one token's logits."""
    shifted: Floats = logits - logits.max()
    shifted -= np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    return shifted


def compress(logits: Floats) -> NDArray[np.uint16]:
    """Store one token's logits in half the room. Only the first of the highest becomes 0."""
    below: Floats = np.rint((logits.max() - logits) / _STEP)
    steps = below.clip(1, 65535).astype(np.uint16)
    steps[logits.argmax()] = 0
    return steps


def expand(steps: NDArray[np.uint16]) -> Floats:
    """Undo `compress`, but for a shift of all the logits."""
    return steps.astype(np.float32) * -_STEP


def kl_divergence(original: Floats, changed: Floats) -> float:
    """Return the KL divergence between two models' logits for one token."""
    p, q = log_probabilities(original), log_probabilities(changed)
    # Some models rule tokens out with a logit of minus infinity.
    counted = p > -30
    p, q = p[counted], q[counted]
    return max(float(np.sum(np.exp(p) * (p - q), dtype=np.float64)), 0.0)


def cosine(original: Floats, changed: Floats) -> float:
    a, b = original.astype(np.float64), changed.astype(np.float64)
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) or 1))

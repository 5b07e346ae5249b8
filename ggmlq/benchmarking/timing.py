"""Timing calls against each other, in million weights a second.

ggmlq and ggml reuse an output buffer, and the other peers allocate theirs.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..arrays import dequantize_array, quantize_array
from ..kernels.array_checks import Floats
from ..qtype import QType, nbytes
from .peers import installed_ggml, numpy_decoders, peer_encoders

OURS = "ggmlq"
Timed = tuple[Callable[[], Any], int]  # a call, and the weights that it handles


def rates(calls: Mapping[str, Timed], rounds: int = 5) -> dict[str, float]:
    """The calls take turns, so that a slow spell of the machine hits them all. The best counts."""
    best = dict.fromkeys(calls, 0.0)
    for _ in range(rounds):
        for name, (call, count) in calls.items():
            started = time.perf_counter()
            call()
            best[name] = max(best[name], count / (time.perf_counter() - started) / 1e6)
    return best


def times(measured: Mapping[str, float], name: str, ours: str = OURS) -> str:
    """Return how many times faster `ours` is, or nothing if the other was not measured."""
    if name not in measured:
        return ""
    ratio = measured[ours] / measured[name]
    return f"{ratio:.{2 if ratio < 3 else 1 if ratio < 100 else 0}f}x"


def _room_for(x: Any, qtype: QType) -> Any:
    return np.zeros((len(x), nbytes(qtype, x.shape[1])), np.uint8)


def encoding(x: Any, qtype: QType, threads: int = 1, **options: Any) -> Timed:
    out = _room_for(x, qtype)
    return partial(quantize_array, x, qtype, out=out, threads=threads, **options), x.size


def peers_encoding(
    qtype: QType, importance: Floats | None, weights_for: Callable[[str], Floats]
) -> dict[str, Timed]:
    """Return each peer's call, on the weights for its name, since the slow ones need fewer."""
    calls: dict[str, Timed] = {}
    for name, encode in peer_encoders(qtype, importance is not None).items():
        x = weights_for(name)
        calls[name] = partial(encode, x, importance, _room_for(x, qtype)), x.size
    return calls


def decoding(few: Any, qtype: QType, out: Floats) -> dict[str, Timed]:
    """Return each decoder's call. The compiled ones fill `out`, from copies of the `few` rows."""
    blocks = np.tile(few, (len(out) // len(few), 1))
    calls: dict[str, Timed] = {
        OURS: (partial(dequantize_array, blocks, qtype, out=out, threads=1), out.size)
    }
    if (library := installed_ggml()) and library.decodes(qtype):
        calls["ggml"] = partial(library.dequantize, blocks, qtype, out), out.size
    for name, decode in numpy_decoders(qtype).items():
        calls[name] = partial(decode, few), len(few) * out.shape[1]
    return calls

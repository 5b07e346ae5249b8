"""The benchmark that takes a minute, and needs nothing but an installation."""

import platform
import re
from dataclasses import dataclass

import numpy as np

from .. import __version__
from ..arrays import dequantize_array, quantize_array
from ..kernels.array_checks import Floats
from ..kernels.cpu import backend, read_system_file, usable_cpus
from ..qtype import ALWAYS_SEARCHED, CODEBOOKS, QType
from ..remarks import advance
from .timing import OURS, decoding, encoding, peers_encoding, rates

TYPES = "Q8_0 Q5_0 Q4_0 MXFP4 Q6_K Q5_K Q4_K Q3_K Q2_K IQ4_XS IQ3_S IQ2_XS".split()
ROWS, COLUMNS = 8192, 2048  # of 64 MiB, which is beyond most caches
ROUNDS = 5


@dataclass(frozen=True)
class TypeSpeed:
    """One type's figures, by implementation. Speeds are in million weights a second."""

    qtype: QType
    importance: bool
    encoding: dict[str, float]
    decoding: dict[str, float]
    relative_rmse: dict[str, float]
    encoding_on_all_threads: float


@dataclass(frozen=True)
class Speeds:
    cpu: str
    backend: str
    threads: int
    system: str
    versions: dict[str, str]
    types: list[TypeSpeed]


def measure_speeds() -> Speeds:
    kernels, random = backend().name, np.random.default_rng(0)
    weights = np.float32(0.02) * random.standard_normal((ROWS, COLUMNS), np.float32)
    importance = random.lognormal(0, 1, COLUMNS).astype(np.float32)
    types = []
    for done, qtype in enumerate(QType[name] for name in TYPES):
        advance("timing", done, len(TYPES))
        types.append(_measure(qtype, weights, importance if qtype in CODEBOOKS else None))
    advance("timing", len(TYPES), len(TYPES))
    versions = {OURS: __version__, "Python": platform.python_version(), "NumPy": np.__version__}
    system = f"{platform.system()} {platform.machine()}"
    return Speeds(cpu_name(), kernels, usable_cpus(), system, versions, types)


def cpu_name() -> str:
    found = re.search(r"^model name\s*: *(.+)", read_system_file("/", "proc/cpuinfo"), re.M)
    return found[1].strip() if found else platform.processor() or platform.machine()


def _measure(qtype: QType, weights: Floats, importance: Floats | None) -> TypeSpeed:
    """The slower a type's encoders are, the fewer rows they get."""
    share = 64 if qtype in CODEBOOKS else 16 if qtype in ALWAYS_SEARCHED else 1
    x = weights[: len(weights) // share]
    few = x[: len(x) // 16]
    calls = {OURS: encoding(x, qtype, importance=importance)}
    calls |= peers_encoding(qtype, importance, lambda name: x if name == "ggml" else few)
    errors = {
        name: _error(x, dequantize_array(call(), qtype), importance)
        for name, (call, count) in calls.items()
        if count == x.size
    }
    many = weights[: len(x) * usable_cpus()]
    together = rates({OURS: encoding(many, qtype, usable_cpus(), importance=importance)}, ROUNDS)
    blocks = quantize_array(weights[: len(weights) // 32], qtype, effort="fast")
    decoded = rates(decoding(blocks, qtype, np.empty_like(weights)), ROUNDS)
    return TypeSpeed(
        qtype, importance is not None, rates(calls, ROUNDS), decoded, errors, together[OURS]
    )


def _error(x: Floats, decoded: Floats, importance: Floats | None) -> float:
    signal, noise = (np.square(y).sum(axis=0, dtype=np.float64) for y in (x, x - decoded))
    return float(
        np.sqrt(np.average(noise, weights=importance) / np.average(signal, weights=importance))
    )

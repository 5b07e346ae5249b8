"""The weights that speed and error are measured on."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import ggmlq

from .real import real_file, real_imatrix

Floats = NDArray[np.float32]
SYNTHETIC = ("normal", "heavy-tailed", "shifted", "sparse")
GRIDS = ("ternary", "symmetric", "zero point", "minimum")
REAL = {"GPT-2": "gpt2-f16.gguf", "SmolLM2": "smollm2-bf16.gguf"}


def synthetic(kind: str, rows: int, columns: int = 1024) -> Floats:
    random, shape = np.random.default_rng(SYNTHETIC.index(kind)), (rows, columns)
    x = random.standard_t(3, shape) if kind == "heavy-tailed" else random.standard_normal(shape)
    if kind == "shifted":
        x += random.uniform(-4, 4, (rows, 1))
    if kind == "sparse":
        x *= random.random(shape) < 0.2
    return (0.02 * x).astype(np.float32)


def on_grid(x: Floats, grid: str, group: int) -> Floats:
    """As quantization-aware training leaves them: ternary, or on one of three grids of 4 bits."""
    groups = x.reshape(-1, group)
    if grid == "ternary":
        scale = np.abs(groups).mean(axis=1, keepdims=True)
        y = np.clip(np.rint(groups / scale), -1, 1) * scale
    elif grid == "symmetric":
        scale = np.abs(groups).max(axis=1, keepdims=True) / 7
        y = np.rint(groups / scale) * scale
    else:
        lo = groups.min(axis=1, keepdims=True)
        scale = (groups.max(axis=1, keepdims=True) - lo) / 15
        lo = {"zero point": np.rint(lo / scale) * scale, "minimum": lo}[grid]
        y = np.clip(np.rint((groups - lo) / scale), 0, 15) * scale + lo
    return np.asarray(y, np.float32).reshape(x.shape)


def synthetic_importance(columns: int = 1024) -> Floats:
    return np.random.default_rng(9).lognormal(0, 1.5, columns).astype(np.float32)


def synthetic_correlations(columns: int, rank: int) -> Floats:
    """A factor that explains nine tenths of each input, with a few strong directions."""
    factor = (
        np.random.default_rng(10).standard_normal((columns, rank)) / np.arange(1, rank + 1) ** 0.5
    )
    return (0.95 * factor / np.linalg.norm(factor, axis=1, keepdims=True)).astype(np.float32)


def real_matrices(model: str, role: str) -> dict[str, Floats]:
    with ggmlq.open_model(real_file(REAL[model])) as opened:
        return {t.name: t.read() for t in opened.tensors if t.name.endswith(f"{role}.weight")}


def real_importance(model: str, tensor: str) -> Floats:
    with ggmlq.open_model(real_imatrix(REAL[model])) as opened:
        return next(t.read() for t in opened.tensors if t.name == f"{tensor}.in_sum2").ravel()


def relative_rmse(x: Floats, y: NDArray[Any], importance: Floats | None = None) -> float:
    weights = 1.0 if importance is None else importance.astype(np.float64)
    original = x.astype(np.float64)
    return float(np.sqrt((weights * (original - y) ** 2).sum() / (weights * original**2).sum()))


def output_error(x: Floats, y: Floats, importance: Floats, correlations: Floats) -> float:
    """The RMS error of a row's product with inputs of that importance and those correlations."""
    errors = (x.astype(np.float64) - y) * np.sqrt(importance)
    own = 1 - (correlations.astype(np.float64) ** 2).sum(axis=1)
    return float(np.sqrt(((errors**2 @ own).sum() + ((errors @ correlations) ** 2).sum()) / len(x)))

"""Comparing two models, tensor by tensor."""

from dataclasses import dataclass

from ..kernels.codec import Difference, difference
from ..kernels.pieces import Piece, pieces
from ..kernels.threads import run_jobs
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType
from ..run.report import full_name


@dataclass(frozen=True)
class TensorDifference:
    name: str
    section: str | None
    shape: tuple[int, ...]
    original_qtype: QType
    qtype: QType
    relative_rmse: float
    max_error: float
    not_finite: int


@dataclass(frozen=True)
class ShapeMismatch:
    name: str
    original_shape: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Comparison:
    original: str
    quantized: str
    relative_rmse: float  # of the tensors whose type or values differ
    tensors: list[TensorDifference]  # worst first
    only_in_original: list[str]
    only_in_quantized: list[str]
    shape_mismatches: list[ShapeMismatch]


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drop the leading dimensions of size 1, as ggml's writer does."""
    return _without_leading_ones(shape[1:]) if shape[:1] == (1,) else shape


def compare_models(original: LazyModel, quantized: LazyModel, threads: int | None) -> Comparison:
    first, second = (
        {full_name(t.name, t.section): t for t in m.tensors} for m in (original, quantized)
    )
    pairs: dict[LazyTensor, LazyTensor] = {}
    mismatches = []
    for name, a in first.items():
        if (b := second.get(name)) is None:
            continue
        if _without_leading_ones(a.shape) == _without_leading_ones(b.shape):
            pairs[a] = b
        else:
            mismatches.append(ShapeMismatch(name, a.shape, b.shape))

    def work(job: tuple[LazyTensor, Piece]) -> tuple[LazyTensor, Difference]:
        a, piece = job
        return a, difference(a.read(piece), a.qtype, pairs[a].read(piece), pairs[a].qtype)

    sums, overall = {a: Difference() for a in pairs}, Difference()
    jobs = ((a, piece) for a in pairs for piece in pieces(a.shape))
    run_jobs(work, jobs, threads, lambda result: sums[result[0]].add(result[1]))
    rows = []
    for a, total in sums.items():
        if total.noise or a.qtype is not pairs[a].qtype:
            overall.add(total)
        errors = total.relative_rmse, total.max_error, total.not_finite
        rows.append(TensorDifference(a.name, a.section, a.shape, a.qtype, pairs[a].qtype, *errors))
    return Comparison(
        original.path,
        quantized.path,
        overall.relative_rmse,
        sorted(rows, key=lambda row: (not row.not_finite, -row.relative_rmse)),
        [name for name in first if name not in second],
        [name for name in second if name not in first],
        mismatches,
    )

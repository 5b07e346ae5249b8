"""Comparing every weight of a file with the source's, within what its type can explain."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import printable
from ..kernels.array_checks import Floats
from ..kernels.codec import difference
from ..kernels.pieces import Piece, pieces
from ..kernels.threads import run_jobs
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType, is_quantized
from ..remarks import advance
from .pairing import Pairing, rotary_orders, sampled_error, shaped_like
from .report import Finding, some_of
from .tolerances import error_limit, row_error_limit, usual_error

_STAGE = "comparing weights"
_ROUNDING = {QType.F16: 2.0**-11, QType.BF16: 2.0**-8}
_ARITHMETIC = 1e-5  # Converters compute some tensors, and not all in the same order.
_SMALLEST_F16 = 2.0**-24
_LOST_IN_SCALES = 5e-5  # A block's float16 scale underflows for weights of about this size.


@dataclass
class _Sums:
    """Sums over some of a tensor. An error is the file's weight less the source's."""

    signal: float = 0.0  # of the source's squared weights
    noise: float = 0.0  # of the squared errors
    along: float = 0.0  # of the errors times the source's weights
    offset: float = 0.0  # of the errors
    bad_row: int | None = None  # the first that the type cannot explain

    def add(self, other: "_Sums") -> None:
        self.signal += other.signal
        self.noise += other.noise
        self.along += other.along
        self.offset += other.offset
        self.bad_row = other.bad_row if self.bad_row is None else self.bad_row


class _Pair(NamedTuple):
    expected: LazyTensor
    actual: LazyTensor


def compare_weights(
    pairing: Pairing, file: LazyModel, threads: int | None
) -> tuple[list[Finding], set[str]]:
    """Return the findings, and the names of the file's tensors that hold the source's weights."""
    pairs: dict[str, _Pair] = {}
    faults: dict[str, dict[str, str]] = defaultdict(dict)  # by cause and name, what was measured
    for name, tensor in pairing.actual.items():
        if (expected := pairing.expected.get(name)) is None:
            continue
        if shaped := shaped_like(expected, tensor):
            pairs[name] = _Pair(shaped, tensor)
        else:
            cause = "The sizes differ, as in another or a pruned model"
            faults[cause][name] = f"has shape {tensor.shape}, not {expected.shape}"

    right, worst = set(), 0.0
    for name, sums in _measure_all(pairs, threads).items():
        if fault := _fault(pairs[name], sums, file):
            faults[fault[0]][name] = fault[1]
        else:
            right.add(name)
            worst = max(worst, _error(sums))

    findings = []
    for cause, measured in faults.items():
        first, *others = measured
        also = f" So do {some_of(others)}." if others else ""
        detail = f"{printable(first)} differs: it {measured[first]}.{also} {cause}."
        findings.append(Finding("weights", "different", detail))
    findings += _unpaired(pairing)
    if right and not any(finding.outcome == "different" for finding in findings):
        detail = f"{len(right)} tensors are equal to the source's."
        if worst:
            detail = (
                f"{len(right)} tensors are the source's, with errors of up to {100 * worst:.2g}% "
                "that their types explain. A change of about that size would not show."
            )
        findings.insert(0, Finding("weights", "same", detail))
    return findings, right


def _unpaired(pairing: Pairing) -> list[Finding]:
    findings = []
    if pairing.missing:
        findings.append(
            Finding("weights", "different", f"The file lacks {some_of(pairing.missing)}.")
        )
    if pairing.extra:
        detail = f"The file has {some_of(pairing.extra)}, which the source does not."
        findings.append(Finding("weights", "different", detail))
    if not pairing.expected:
        findings.append(Finding("weights", "different", "No tensor resembles the source's."))
    elif pairing.unknown:
        detail = f"ggmlq cannot tell what {some_of(pairing.unknown)} should hold."
        findings.append(Finding("weights", "unchecked", detail))
    if pairing.lacks_drafting_layers:
        detail = "The file leaves out the layers that draft tokens, which changes no result."
        findings.append(Finding("weights", "same", detail))
    return findings


def _measure_all(pairs: dict[str, _Pair], threads: int | None) -> dict[str, _Sums]:
    sums = {name: _Sums() for name in pairs}
    done, total = 0, sum(pair.actual.size for pair in pairs.values())

    def work(job: tuple[str, Piece]) -> tuple[str, Piece, _Sums]:
        return *job, _measure(pairs[job[0]], job[1])

    def collect(result: tuple[str, Piece, _Sums]) -> None:
        nonlocal done
        name, piece, measured = result
        sums[name].add(measured)
        done += piece.size
        advance(_STAGE, done, total)

    jobs = ((name, piece) for name, pair in pairs.items() for piece in pieces(pair.actual.shape))
    run_jobs(work, jobs, threads, collect)
    return sums


def _measure(pair: _Pair, piece: Piece) -> _Sums:
    expected, actual = pair
    if not is_quantized(actual.qtype):
        found = difference(expected.read(piece), expected.qtype, actual.read(piece), actual.qtype)
        if not found.noise and not found.not_finite:
            return _Sums(found.signal)
    columns = min(actual.columns, piece.size)
    source, values = (tensor.read_floats(piece).reshape(-1, columns) for tensor in pair)
    with np.errstate(all="ignore"):
        if not np.isfinite(source).all():  # such as a mask
            alike = np.isinf(source) & (source == values)
            source[alike] = values[alike] = 0
        errors = values - source
        signal, noise = (np.einsum("ij,ij->i", x, x) for x in (source, errors))
        if is_quantized(qtype := _stored_type(actual)):
            # Error feedback and importance may give up a row that is much smaller than the others.
            allowed, typical = row_error_limit(qtype) ** 2, signal.mean()
            good = noise <= allowed * np.maximum(signal, typical) + _lost(columns)
            # The coarsest types may err by as much as zeros do, but never leave only zeros.
            good &= values.any(axis=1) | (signal <= typical / 2 + _lost(columns))
        else:
            good = _is_rounded(source, values, actual.qtype)
        bad_row = None if good.all() else piece.start // actual.columns + int(np.argmin(good))
        along = np.einsum("ij,ij->i", errors, source)
        totals = (float(x.sum(dtype=np.float64)) for x in (signal, noise, along, errors.sum(1)))
        return _Sums(next(totals), next(totals), next(totals), next(totals), bad_row)


def _stored_type(tensor: LazyTensor) -> QType:
    """Return the type in the file, from before any scale beside the tensor was applied."""
    return tensor.qtype if tensor.decoded_from is None else tensor.decoded_from


def _lost(weights: int) -> float:
    return weights * _LOST_IN_SCALES**2


def _is_rounded(source: Floats, values: Floats, qtype: QType) -> NDArray[np.bool_]:
    """Say of each row whether it is the source's, rounded to its type or first to another."""
    share = _ROUNDING.get(qtype, 0) + _ARITHMETIC
    least = max(_SMALLEST_F16, _ARITHMETIC * float(np.abs(source).mean()))

    def near(target: Floats) -> NDArray[np.bool_]:
        return np.asarray((np.abs(values - target) <= share * np.abs(target) + least).all(axis=1))

    good = near(source)
    for between in () if good.all() else _ROUNDING:
        good |= near(_rounded(source, between))
    return good


def _rounded(values: Floats, qtype: QType) -> Floats:
    if qtype is QType.F16:
        return values.astype(np.float16).astype(np.float32)
    bits = values.view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def _error(sums: _Sums) -> float:
    return math.sqrt(sums.noise / sums.signal) if sums.signal else float(sums.noise > 0)


def _fault(pair: _Pair, sums: _Sums, file: LazyModel) -> tuple[str, str] | None:
    """Return the likely cause and what was measured, unless the type explains the tensor."""
    (expected, actual), error = pair, _error(sums)
    qtype, size = _stored_type(actual), actual.size
    if not math.isfinite(sums.noise):
        return "The file is damaged", f"holds NaN or huge values in row {sums.bad_row}"
    limit, stretch = error_limit(qtype), sums.along / sums.signal if sums.signal else 0.0
    if is_quantized(qtype):
        is_far = sums.noise > limit**2 * sums.signal + _lost(size)
        # Rounding shrinks a tensor by about its error's square, and otherwise keeps its scale.
        is_scaled = abs(stretch) > 2 * error**2 + usual_error(qtype) and sums.noise > _lost(size)
        if not (is_far or is_scaled or sums.bad_row is not None):
            return None
    elif sums.bad_row is None:
        return None
    else:
        limit = _ROUNDING.get(qtype, _ARITHMETIC)

    measured = f"is off by {100 * error:.3g}%, where {qtype.name} explains {100 * limit:.2g}%"
    if sums.offset**2 > 0.9 * size * sums.noise and size > 1:
        cause = "A converter that omits a norm's offset of 1, or adds it twice, does that"
        return cause, f"is shifted by {sums.offset / size:+.3g}"
    if abs(stretch + 1) < 1e-3:
        return "The file is damaged", "holds only zeros"
    if stretch**2 * sums.signal > 0.5 * sums.noise and stretch > -0.7:
        return "The converter scaled it otherwise", f"is {1 + stretch:.3g} times the source's"
    if any(sampled_error(x, actual) < min(limit, error / 2) for x in rotary_orders(expected, file)):
        return "The rows of Q and K are not in the order in which llama.cpp rotates them", measured
    if sums.bad_row or error > 1.5:
        return "The file is damaged", f"{measured}, from row {sums.bad_row or 0} on"
    if error < 0.7:
        return "That suggests a fine-tune, or a file that was made from a coarser one", measured
    return "That suggests another model, or a damaged file", measured

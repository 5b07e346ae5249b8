"""Every back end, compiler and CPU gives the same bytes, without warnings or sanitizer reports."""

import platform
import shutil
import struct
import subprocess
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from ggmlq import QType, dequantize_array, quantize_array
from ggmlq.kernels import _kernels
from ggmlq.kernels.feedback import THOROUGH, THOROUGH_TYPES
from ggmlq.measuring.own_kernels import unknown_steps
from ggmlq.qtype import CODEBOOKS, SEARCHED, nbytes
from testkit.peers import UnavailableError
from testkit.weights import GRIDS, on_grid, synthetic_correlations

from .samples import BLOCK_TYPES, ENCODABLE, bell, corner_cases, random_blocks, skewed_importance

CSRC = Path(__file__).parents[2] / "csrc"
FLAGS = "-std=c11 -fno-fast-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing"
WARNINGS = "-Wall -Wextra -Wpedantic -Wconversion -Wdouble-promotion -Wvla -Werror"
SANITIZERS = (
    "-O1 -DGGMLQ_SMALL_CODE -fsanitize=address,undefined,float-cast-overflow "
    "-fno-sanitize-recover=all"
)
CONVERT, COMPARE, HISTOGRAM, ADD_PRODUCT, ROW_ENERGIES, TRANSPOSE = range(6)
FEEDBACK, MEASURE, LINEAR, ATTEND = range(6, 10)
ALIGNED = (ADD_PRODUCT, ROW_ENERGIES, TRANSPOSE, LINEAR, ATTEND)
OUTCOME = struct.Struct("<3d17Q")  # the difference, and the histogram
FEEDBACK_SETTINGS = struct.Struct("<2I3f")  # rank, grouped, damping, floor, least gain


def raw(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


@dataclass
class Call:
    operation: int
    a: np.ndarray
    a_type: QType = QType.F32
    b_type: QType = QType.F32
    b: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    floats: np.ndarray | None = None
    effort: int = 1

    @property
    def out_bytes(self):
        if self.operation in (CONVERT, FEEDBACK, MEASURE):
            count = self.a.nbytes // self.a_type.block_bytes * self.a_type.block_size
            return nbytes(self.b_type, count) + OUTCOME.size * (self.operation == MEASURE)
        if self.operation in (ADD_PRODUCT, ATTEND):
            return self.floats.nbytes
        if self.operation == LINEAR:
            return 4 * len(self.floats) * len(self.a)
        sizes = {COMPARE: 32, HISTOGRAM: 128, ROW_ENERGIES: 4 * len(self.a)}
        return sizes.get(self.operation, self.a.nbytes)

    def request(self, number):
        floats = b"" if self.floats is None else self.floats.tobytes()
        misalignment = 0 if self.operation in ALIGNED else number % 4
        sizes = (self.a.nbytes, self.b.nbytes, len(floats) // 4, self.out_bytes, len(self.a))
        head = struct.pack(
            "<10I", self.operation, self.a_type, self.b_type, self.effort, misalignment, *sizes
        )
        return head + self.a.tobytes() + self.b.tobytes() + floats

    def convert(self, backend, a, out):
        if self.operation == CONVERT:
            backend.convert(a, self.a_type, out, self.b_type, self.floats, self.effort)
            return
        if self.operation == MEASURE:
            sums, counts = backend.convert_and_measure(
                a, self.a_type, out[: -OUTCOME.size], self.b_type, self.floats
            )
            OUTCOME.pack_into(out, out.size - OUTCOME.size, *sums, *counts)
            return
        rank, grouped, *damping = FEEDBACK_SETTINGS.unpack(self.b)
        importance, correlations = np.split(self.floats, [len(self.floats) // (rank + 1)])
        plan = _kernels.FeedbackPlan(
            backend, importance, correlations.reshape(-1, rank), *damping, grouped
        )
        plan.convert(a, self.a_type, out, self.b_type, self.effort)

    def reply(self, backend):
        a, out = raw(self.a), np.empty(self.out_bytes, np.uint8)
        if self.operation in (CONVERT, FEEDBACK, MEASURE):
            try:
                self.convert(backend, a, out)
            except _kernels.RefusedValue as refusal:
                return struct.pack("<Q", refusal.args[0] + 1)
        elif self.operation == COMPARE:
            out = struct.pack(
                "<3dQ", *backend.compare(a, self.a_type, raw(self.b), self.b_type, self.floats)
            )
        elif self.operation == HISTOGRAM:
            out = struct.pack("<16Q", *backend.histogram(a, self.a_type))
        elif self.operation == ADD_PRODUCT:
            backend.add_product(out := self.floats.copy(), self.a, self.b)
        elif self.operation == LINEAR:
            outputs = out.view(np.float32).reshape(-1, len(self.a))
            weights, steps = self.a.view(np.uint8), unknown_steps(len(self.a), self.floats.shape[1])
            _kernels.apply_linear(backend, weights, self.a_type, steps, self.floats, outputs)
        elif self.operation == ATTEND:
            queries, halves = self.floats[None, None], self.a.view(np.uint16)[None]
            mask, out = self.b.view(np.uint16)[None, None], np.empty_like(queries)
            _kernels.attend(backend, queries, halves, halves, mask, 0.5, out)
        elif self.operation == TRANSPOSE:
            backend.transpose(
                self.a.view(np.uint8), out.reshape(self.a.shape[1], -1), self.a.itemsize
            )
            assert out.tobytes() == self.a.T.tobytes()
        else:
            backend.row_energies(self.a, self.floats, out.view(np.float32))
        return bytes(8) + bytes(out)


def finite_blocks(qtype):
    """Random ones whose weights hold no NaN, since a computed NaN's bits are not portable."""
    blocks = random_blocks(qtype, 43, qtype.block_size)
    decoded = np.empty((len(blocks), qtype.block_size), np.float32)
    _kernels.backends()[0].convert(raw(blocks), qtype, raw(decoded), QType.F32)
    return blocks[np.isfinite(decoded).all(axis=1)]


def rows_on_grids(qtype):
    rows = [on_grid(bell(1), grid, group) for grid in GRIDS for group in (32, 512)]
    rows.append(dequantize_array(quantize_array(bell(2), qtype), qtype))
    x = np.concatenate(rows)
    return np.concatenate([x, dequantize_array(quantize_array(x, QType.BF16), QType.BF16)])


def feedback_calls(qtype):
    """With and without feedback within tiles, on rows that fill neither the lanes nor the tiles."""
    columns = 512 if qtype.block_size == 256 else 416
    x = corner_cases()[:, :columns]
    with_nan = x[:3].copy()
    with_nan[1, 300] = np.nan
    cases = [(x, 1, 1.0), (x[:5].astype(np.float16), 19, 1.0), (x[:9], 3, 1e9), (with_nan, 2, 1.0)]
    for rows, rank, least_gain in cases:
        settings = FEEDBACK_SETTINGS.pack(rank, qtype in CODEBOOKS, 0.2, 1e-7, least_gain)
        importance = skewed_importance(columns) / np.float32(2**26)
        floats = np.concatenate([importance, synthetic_correlations(columns, rank).ravel()])
        source = QType.F16 if rows.dtype == np.float16 else QType.F32
        yield Call(FEEDBACK, rows, source, qtype, np.frombuffer(settings, np.uint8), floats)


def attention_calls():
    """With cells hidden nowhere, at both ends, and everywhere."""
    normal = np.random.default_rng(0).standard_normal
    for heads, width, seen in ((2, 8, slice(40)), (6, 72, slice(11, 29)), (14, 24, slice(0))):
        cells, mask = normal((40, 2, width)).astype(np.float16), np.full(40, -np.inf, np.float16)
        mask[seen] = 0
        yield Call(ATTEND, cells, b=mask, floats=4 * normal((heads, width), np.float32))


@cache
def calls():
    x, patterns = corner_cases(), np.arange(65536, dtype=np.uint16)
    found = [Call(CONVERT, patterns, source) for source in (QType.F16, QType.BF16)]
    found.append(Call(CONVERT, patterns, QType.F16, QType.F16))
    for qtype in ENCODABLE:
        odd = x.ravel()[: x.size - 3 * qtype.block_size]
        importance = skewed_importance(3 * max(qtype.block_size, 32)) / np.float32(2**26)
        for effort in range(3) if qtype in SEARCHED else [1]:
            for floats in (None, importance):
                found.append(Call(CONVERT, odd, b_type=qtype, floats=floats, effort=effort))
        found.append(
            Call(MEASURE, odd[-4864 - qtype.block_size :], b_type=qtype, floats=importance)
        )
        for source in (QType.F16, QType.BF16):
            found.append(Call(CONVERT, quantize_array(odd[:12288], source), source, qtype))
        found += [Call(CONVERT, odd[:count], b_type=qtype) for count in (0, qtype.block_size)]
        for extreme in (np.nan, -np.inf, 6.5e4, 5e5, -8e6, 2e8, 3.4e38):
            for sign in (1, -1):
                row = np.abs(bell(1, 768)[0]) * sign
                row[300] = extreme
                found.append(
                    Call(CONVERT, row, b_type=qtype, floats=importance if sign < 0 else None)
                )
        found.append(
            Call(COMPARE, odd, b_type=qtype, b=quantize_array(odd, qtype), floats=importance)
        )
    for qtype in sorted(SEARCHED):
        found += feedback_calls(qtype)
        found.append(Call(CONVERT, rows_on_grids(qtype), b_type=qtype, effort=2))
    for qtype in sorted(THOROUGH_TYPES):
        found.append(Call(CONVERT, x, b_type=qtype, effort=THOROUGH))
    for qtype in sorted(CODEBOOKS):  # weights that are on the type's grid already
        found.append(Call(CONVERT, quantize_array(x, qtype), qtype, qtype))
    for qtype in BLOCK_TYPES:
        found += [
            Call(operation, finite_blocks(qtype), qtype) for operation in (CONVERT, HISTOGRAM)
        ]
    found.append(Call(COMPARE, patterns, QType.BF16, QType.F16, patterns))
    found.append(Call(ADD_PRODUCT, bell(5, 3), b=bell(3, 77), floats=bell(5, 77)))
    found.append(Call(ROW_ENERGIES, bell(5, 77), floats=np.abs(bell(1, 77)[0])))
    for qtype in (QType.F32, QType.F16, QType.BF16):
        found.append(
            Call(LINEAR, quantize_array(bell(35, 2144), qtype), qtype, floats=bell(5, 2144))
        )
    found += attention_calls()
    found.append(Call(TRANSPOSE, bell(147, 35)))
    found.append(Call(TRANSPOSE, bell(147, 35).astype(np.float16), QType.F16))
    return found


@cache
def expected_replies():
    return [call.reply(_kernels.backends()[0]) for call in calls()]


def describe(call):
    return call.operation, call.a_type.name, call.b_type.name, call.effort


def test_the_slower_back_ends_agree():
    assert _kernels.backends()[-1].name == "portable"
    for backend in _kernels.backends()[1:]:
        for call, expected in zip(calls(), expected_replies(), strict=True):
            assert call.reply(backend) == expected, (backend.name, describe(call))


def test_algebra():
    matrix, left, right = bell(5, 77), bell(5, 3, 1), bell(3, 77, 2)
    expected, energies = matrix + left @ right, np.empty(5, np.float32)
    _kernels.backends()[0].add_product(matrix, left, right)
    _kernels.backends()[0].row_energies(matrix, right[0], energies)
    assert matrix == pytest.approx(expected, abs=1e-7)
    assert energies == pytest.approx(matrix**2 @ right[0], abs=1e-8)


def installed(program):
    if platform.machine() != "x86_64" or not shutil.which(program):
        raise UnavailableError(f"needs {program} on x86-64")
    return program


def build(folder, compiler, flags):
    sources = [*CSRC.glob("*.c"), Path(__file__).with_name("harness.c")]
    options = f"{FLAGS} {WARNINGS} {flags}".split()
    command = [
        installed(compiler),
        *options,
        f"-I{CSRC}",
        *sources,
        "-lm",
        "-o",
        folder / "harness",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return folder / "harness"


def check_replies(command, backends):
    requests = b"".join(call.request(number) for number, call in enumerate(calls()))
    done = subprocess.run(command, input=requests, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    names, _, replies = done.stdout.partition(b"\n")
    assert names.decode().split() == backends
    at = 0
    for call, expected in zip(calls(), expected_replies(), strict=True):
        for backend in backends:
            assert replies[at : at + len(expected)] == expected, f"{backend}: {describe(call)}"
            at += len(expected)
    assert at == len(replies)


@pytest.mark.peer
def test_neon_under_emulation(tmp_path):
    emulator = installed("qemu-aarch64")
    check_replies(
        [emulator, build(tmp_path, "aarch64-linux-gnu-gcc", "-O3 -static")], ["neon", "portable"]
    )


@pytest.mark.peer
def test_older_cpus(tmp_path):
    emulator, program = installed("qemu-x86_64"), build(tmp_path, "gcc", "-O3")
    check_replies([emulator, "-cpu", "core2duo", program], ["portable"])
    haswell = subprocess.run([emulator, "-cpu", "Haswell", program], input=b"", capture_output=True)
    assert haswell.stdout.split() == [b"avx2", b"portable"]


@pytest.mark.peer
@pytest.mark.parametrize("flags", ["-O3 -march=native", SANITIZERS], ids=["native", "sanitized"])
def test_clang(tmp_path, flags):
    check_replies(
        [build(tmp_path, "clang", flags)], [backend.name for backend in _kernels.backends()]
    )

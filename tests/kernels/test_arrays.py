"""The contract of the array functions, for every type."""

import ctypes
import ctypes.util
import multiprocessing
import os
import platform
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import ml_dtypes
import numpy as np
import pytest

import ggmlq
from ggmlq import GgmlqError, QType, arrays, dequantize_array, quantize_array, reference
from ggmlq.kernels import pieces
from ggmlq.qtype import CODEBOOKS
from ggmlq.reference import _layouts

from .samples import (
    BLOCK_TYPES,
    ENCODABLE,
    bell,
    corner_cases,
    name_of,
    random_blocks,
    skewed_importance,
)

EACH_TYPE = pytest.mark.parametrize("qtype", ENCODABLE, ids=name_of)
EACH_BLOCK_TYPE = pytest.mark.parametrize("qtype", BLOCK_TYPES, ids=name_of)
BOTH = pytest.mark.parametrize("module", [ggmlq, reference], ids=["kernels", "reference"])


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_WEIGHTS", 256)
    monkeypatch.setattr(arrays, "_piece_scale", lambda *arguments: 1)


def same(a, b):
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


@EACH_TYPE
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_floats_equal_their_float32(qtype, dtype):
    x = corner_cases().astype(dtype)
    assert same(quantize_array(x, qtype), quantize_array(x.astype(np.float32), qtype))


@pytest.mark.parametrize("qtype", ["f16", "q4_0", "q4_k"])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_any_layout(qtype, dtype, small_pieces, tmp_path):
    x = bell(12).reshape(3, 4, 512).astype(dtype)
    x.tofile(tmp_path / "x")
    unaligned = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1).reshape(x.shape)
    layouts = [
        np.asfortranarray(x),
        x.astype(f">{dtype}"),
        np.repeat(x, 2, axis=2)[:, :, ::2],
        x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
        np.memmap(tmp_path / "x", dtype, "r", shape=x.shape),
        unaligned,
    ]
    expected = quantize_array(x, qtype)
    for layout in layouts:
        assert same(quantize_array(layout, qtype), expected)
    assert same(
        dequantize_array(np.asfortranarray(expected), qtype), dequantize_array(expected, qtype)
    )


@pytest.mark.peer
def test_torch_tensors():
    import torch

    x = torch.from_numpy(bell(4))
    for tensor in (
        x.clone().requires_grad_(),
        x.half(),
        x.bfloat16(),
        x.bfloat16().T.contiguous().T,
    ):
        expected = quantize_array(tensor.detach().float().numpy(), "q4_k", importance=np.ones(512))
        assert same(quantize_array(tensor, "q4_k", importance=torch.ones(512).bfloat16()), expected)
    for tensor in (
        torch.zeros(32, dtype=torch.int16),
        torch.zeros(32, device="meta"),
        x.to_sparse(),
    ):
        with pytest.raises(TypeError):
            quantize_array(tensor, "q8_0")


def test_input_is_never_copied_whole():
    x = np.broadcast_to(bell(1, 4096).astype(">f8"), (8192, 4096))
    out = np.empty((8192, 2304), np.uint8)
    tracemalloc.start()
    quantize_array(x, "q4_0", out=out, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10
    assert (out == quantize_array(x[0], "q4_0")).all()


@EACH_TYPE
def test_threads_and_pieces_do_not_change_the_bytes(qtype, monkeypatch):
    columns = 11 * qtype.block_size if qtype.block_size < 256 else 1280
    x, importance = bell(9, columns), skewed_importance(columns)
    expected = quantize_array(x, qtype, importance=importance, threads=1)
    decoded = dequantize_array(expected, qtype, threads=1)
    monkeypatch.setattr(arrays, "_piece_scale", lambda *arguments: 1)
    for weights, threads in ((256, 1), (256, 3), (1024, 7)):
        monkeypatch.setattr(pieces, "PIECE_WEIGHTS", weights)
        assert same(quantize_array(x, qtype, importance=importance, threads=threads), expected)
        assert same(dequantize_array(expected, qtype, threads=threads), decoded)


def test_large_outputs_at_any_alignment():
    blocks = np.tile(quantize_array(bell(3, 1056), "q4_1"), (2700, 1))
    expected = dequantize_array(blocks, "q4_1")
    for offset in (0, 1):
        out = np.empty(expected.size + 1, np.float32)[offset:][: expected.size].reshape(
            expected.shape
        )
        assert dequantize_array(blocks, "q4_1", out=out) is out
        assert same(out, expected)


@pytest.mark.parametrize("qtype", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"])
@pytest.mark.parametrize("offset", [0, 1, 16])
def test_formulas_written_past_the_cache(qtype, offset, monkeypatch):
    monkeypatch.setattr(arrays, "STREAMING_BYTES", 0)
    for rows in (1, 3, 23):
        x = bell(rows, 288)
        expected = quantize_array(x, qtype)
        memory = np.full(expected.size + 64, 7, np.uint8)
        out = memory[offset:][: expected.size].reshape(expected.shape)
        assert same(quantize_array(x, qtype, out=out), expected)
        assert (memory[:offset] == 7).all() and (memory[offset + out.size :] == 7).all()
    x[20, 5] = np.inf
    with pytest.raises(ValueError, match=r"\(20, 5\)"):
        quantize_array(x, qtype, out=out)


@BOTH
def test_each_expert_uses_its_own_importance(module):
    x, importance = bell(8, 256).reshape(4, 2, 256), skewed_importance(1024).reshape(4, 256)
    importance[2] = 0
    blocks = module.quantize_array(x, "q4_k", importance=importance)
    importance[2] = 1
    for expert in range(4):
        assert same(
            blocks[expert], module.quantize_array(x[expert], "q4_k", importance=importance[expert])
        )


@BOTH
@EACH_TYPE
@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (0,), (2, 0, 256)])
def test_empty_arrays(module, qtype, shape):
    blocks = module.quantize_array(
        np.empty(shape, np.float32), qtype, importance=np.ones(shape[-1])
    )
    assert blocks.size == 0
    assert module.dequantize_array(blocks, qtype).shape == shape


@BOTH
def test_rank_0(module):
    assert module.dequantize_array(module.quantize_array(np.float32(1.5), "f16"), "f16").shape == ()
    assert module.dequantize_array(module.quantize_array(1.5, "bf16"), "bf16").item() == 1.5


@BOTH
def test_decoding_to_float16(module):
    blocks = quantize_array(bell(4), "q6_k")
    assert same(
        module.dequantize_array(blocks, "q6_k", dtype=np.float16),
        dequantize_array(blocks, "q6_k").astype(np.float16),
    )
    with pytest.raises(GgmlqError, match="too large for F16"):
        module.dequantize_array(quantize_array(np.full(32, 1e6), "q8_0"), "q8_0", dtype="float16")


@BOTH
@EACH_BLOCK_TYPE
@pytest.mark.parametrize(
    ("value", "word"),
    [(np.nan, "NaN"), (-np.nan, "NaN"), (np.inf, "infinity"), (-np.inf, "infinity")],
)
def test_non_finite_weights_are_refused_with_their_index(module, qtype, value, word):
    for dtype, base, column in (
        ("f4", bell(3), 300),
        ("f2", np.abs(bell(3)), 31),
        (ml_dtypes.bfloat16, -np.abs(bell(3)), 480),
    ):
        x = base.astype(dtype)
        x[1, column] = x[2, 7] = value
        with pytest.raises(ValueError, match=rf"{word} at index \(1, {column}\)"):
            module.quantize_array(x, qtype)


def test_the_first_bad_value_is_named_whichever_thread_finds_one(small_pieces):
    x = bell(64)
    x[20:, 3] = np.nan
    for _ in range(10):
        with pytest.raises(GgmlqError, match=r"\(20, 3\)"):
            quantize_array(x, "q4_k", threads=4)
    assert not [thread for thread in threading.enumerate() if thread.name == "ggmlq"]


@BOTH
@pytest.mark.parametrize(
    ("qtype", "value", "holder"),
    [
        ("q4_0", 1e6, "Q8_0"),
        ("q8_0", 1e7, "BF16"),
        ("f16", 1e5, "BF16"),
        ("q4_1", -7e4, "Q8_0"),
        ("nvfp4", 4000, "Q8_0"),
        ("q4_k", 1e5, "Q8_0"),
        ("q6_k", 1e9, "BF16"),
        ("iq2_xs", 1e30, "BF16"),
        ("bf16", 3.4e38, "F32"),
        ("f32", 1e39, "rescale"),
        ("q8_0", 1e300, "rescale"),
    ],
)
def test_too_large_values_are_refused_naming_a_type_that_holds_them(module, qtype, value, holder):
    x = bell(2).astype(np.float64)
    x[1, 40] = value
    with pytest.raises(ValueError, match=rf"\(1, 40\) is too large for {qtype.upper()}.*{holder}"):
        module.quantize_array(x, qtype)
    if holder != "rescale":
        assert dequantize_array(quantize_array(x, holder), holder)[1, 40] == pytest.approx(
            value, rel=0.01
        )


def test_bfloat16_is_not_narrowed_through_float16():
    x = np.full(32, 3e6, ml_dtypes.bfloat16)
    assert dequantize_array(quantize_array(x, "q8_0"), "q8_0") == pytest.approx(3e6, rel=0.01)


@EACH_TYPE
@pytest.mark.parametrize("effort", ["normal", "best"])
def test_zeros_constants_and_tiny_rows(qtype, effort):
    constants = np.array([[0.0], [-0.0], [1e-38], [1e-45], [0.75], [-0.75]]) * np.ones(512)
    tiny = bell(38).astype(np.float64) * np.logspace(-6, -43, 38)[:, None]
    x = np.concatenate([constants, tiny]).astype(np.float32)
    y = dequantize_array(quantize_array(x, qtype, effort=effort), qtype)
    assert (y[:2] == 0).all()
    assert y[4:6] == pytest.approx(x[4:6], rel=0.02)
    assert (np.abs(y - x).max(axis=1) <= 2 * np.abs(x).max(axis=1) + 1e-38).all()


@BOTH
@pytest.mark.parametrize(
    ("kind", "message", "x", "qtype", "keywords"),
    [
        (ValueError, r"rows of 288.*Q4_0.*Q8_0", np.zeros((256, 288), "f4"), "q4_k", {}),
        (TypeError, "not weights", np.zeros(32, np.uint8), "q4_0", {}),
        (TypeError, "not weights", np.zeros(32, np.uint16), "bf16", {}),
        (TypeError, "not weights", np.zeros(32, complex), "q4_0", {}),
        (TypeError, "not weights", None, "q4_0", {}),
        (TypeError, "masked", np.ma.zeros(32), "q4_0", {}),
        (ValueError, "Closest: Q4_", np.zeros(32), "q4_9", {}),
        (ValueError, "Closest: Q4_K", np.zeros(256), "q4_k_m", {}),
        (ValueError, "number", np.zeros(32), 4, {}),
        (ValueError, "not a tensor type", np.zeros(32), gguf.LlamaFileType.MOSTLY_Q8_0, {}),
        (ValueError, "no format for weights", np.zeros(32), "i8", {}),
        (TypeError, "name or a QType", np.zeros(32), 2.0, {}),
        (ValueError, "effort", np.zeros(32), "q4_0", {"effort": "max"}),
        (ValueError, r"\(31,\).*\(2, 32\)", np.zeros((2, 32)), "q4_0", {"importance": np.ones(31)}),
        (ValueError, "nan at index 0", np.zeros(32), "q8_0", {"importance": np.full(32, np.nan)}),
        (ValueError, "-1.0 at index 0", np.zeros(32), "q4_0", {"importance": -np.ones(32)}),
    ],
)
def test_bad_arguments(module, kind, message, x, qtype, keywords):
    with pytest.raises(kind, match=message) as caught:
        module.quantize_array(x, qtype, **keywords)
    assert isinstance(caught.value, GgmlqError)


def test_bad_blocks_out_and_threads():
    x, read_only = bell(2, 32), np.empty((2, 18), np.uint8)
    read_only.flags.writeable = False
    for message, call in [
        ("whole Q4_0 blocks", lambda: dequantize_array(np.zeros(19, np.uint8), "q4_0")),
        ("uint8", lambda: dequantize_array(x, "q4_0")),
        ("float32 or float16", lambda: dequantize_array(read_only, "q4_0", dtype=np.float64)),
        ("shape", lambda: quantize_array(x, "q4_0", out=np.empty(36, np.uint8))),
        ("uint8", lambda: quantize_array(x, "q4_0", out=np.empty((2, 18), np.int8))),
        ("writable", lambda: quantize_array(x, "q4_0", out=read_only)),
        ("contiguous", lambda: quantize_array(x, "q4_0", out=np.empty((18, 2), np.uint8).T)),
        ("overlap", lambda: quantize_array(x, "f32", out=x)),
        ("at least 1", lambda: quantize_array(x, "q4_0", threads=0)),
        ("integer", lambda: quantize_array(x, "q4_0", threads="2")),
        ("no histogram", lambda: ggmlq.histogram(x, "f32")),
    ]:
        with pytest.raises(GgmlqError, match=message):
            call()


def test_spellings_of_a_type():
    for spelling in (
        "q4_k",
        "Q4_K",
        "Q4K",
        "q4-k",
        12,
        np.int64(12),
        gguf.GGMLQuantizationType.Q4_K,
    ):
        assert QType(spelling) is QType.Q4_K
    assert (QType.Q4_K.block_size, QType.Q4_K.block_bytes, QType.Q4_K.bits_per_weight) == (
        256,
        144,
        4.5,
    )


@EACH_BLOCK_TYPE
def test_histogram_counts_one_code_per_weight(qtype):
    blocks = random_blocks(qtype, 67, 5 * qtype.block_size)
    counts = ggmlq.histogram(blocks, qtype)
    assert counts.shape == (16,) and counts.sum() == 67 * 5 * qtype.block_size
    if qtype not in CODEBOOKS and qtype is not QType.TQ1_0:
        codes = _layouts.unpack(blocks.reshape(-1, qtype.block_bytes), qtype)["q"].ravel()
        bits = int(codes.max()).bit_length()
        bins = 8 + np.trunc(codes.astype(np.int8) / 16) if bits == 8 else codes >> max(bits - 4, 0)
        assert (counts == np.bincount(bins.astype(int), minlength=16)).all()


def test_calls_from_many_threads(small_pieces):
    x = bell(16)
    expected = [quantize_array(x, qtype) for qtype in ENCODABLE] * 2
    with ThreadPoolExecutor(8) as pool:
        assert all(
            map(same, pool.map(lambda t: quantize_array(x, t, threads=2), ENCODABLE * 2), expected)
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_calls_after_fork():
    x = bell(2500)
    expected = quantize_array(x, "q4_k", threads=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert same(
            pool.apply_async(quantize_array, (x, "q4_k"), {"threads": 2}).get(120), expected
        )


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="sets MXCSR")
def test_the_callers_floating_point_mode_is_ignored_and_restored():
    libm, x = ctypes.CDLL(ctypes.util.find_library("m")), corner_cases()
    expected = [quantize_array(x, qtype) for qtype in ENCODABLE]
    saved, changed, after = ((ctypes.c_uint32 * 8)() for _ in range(3))
    libm.fegetenv(saved)
    changed[:] = [*saved[:7], saved[7] | 0xE040]  # toward zero, flush to zero, subnormals are zero
    libm.fesetenv(changed)
    try:
        results = [quantize_array(x, qtype) for qtype in ENCODABLE]
        libm.fegetenv(after)
    finally:
        libm.fesetenv(saved)
    assert all(map(same, results, expected))
    assert after[7] & 0xE040 == 0xE040


@pytest.mark.parametrize(
    ("isa", "expected"), [("portable", "Kernels: portable"), ("mmx", "runs only")]
)
def test_forcing_a_back_end(isa, expected):
    done = subprocess.run(
        [sys.executable, "-m", "ggmlq", "types"],
        env=os.environ | {"GGMLQ_ISA": isa},
        capture_output=True,
        text=True,
    )
    assert expected in done.stdout + done.stderr

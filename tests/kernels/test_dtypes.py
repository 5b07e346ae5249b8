"""The array functions take FP8, give bfloat16, and fill torch's tensors."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from gguf import LazyNumpyTensor

import ggmlq
from ggmlq import GgmlqError, QType, reference

from .samples import bell
from .test_array_likes import BLOCKS, X, lazy, unread
from .test_arrays import BOTH, same

FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


@BOTH
@pytest.mark.parametrize("qtype", ["f32", "f16", "bf16", "q8_0", "q4_k"])
def test_bfloat16_is_float32_rounded_to_even(module, qtype):
    blocks = ggmlq.quantize_array(X, qtype)
    expected = ggmlq.dequantize_array(blocks, qtype).astype(ml_dtypes.bfloat16)
    assert same(module.dequantize_array(blocks, qtype, dtype=ml_dtypes.bfloat16), expected)
    pending = module.dequantize_array(lazy(blocks), qtype, dtype="bfloat16")
    assert (pending.shape, pending.dtype) == (expected.shape, expected.dtype)
    assert same(LazyNumpyTensor.to_eager(pending), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_out_gives_the_dtype(dtype, monkeypatch):
    monkeypatch.setattr("ggmlq.arrays.STREAMING_BYTES", 0)
    out = np.zeros(X.shape, dtype)
    assert ggmlq.dequantize_array(BLOCKS, "q4_k", out=out) is out
    assert same(out, ggmlq.dequantize_array(BLOCKS, "q4_k").astype(dtype))
    with pytest.raises(GgmlqError, match=r"out must .* float32"):
        ggmlq.dequantize_array(BLOCKS, "q4_k", dtype=np.float32, out=out)


@BOTH
@pytest.mark.parametrize("name", FP8)
def test_fp8_equals_its_float32(module, name):
    codes = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    assert np.array_equal(module.quantize_array(codes, "f32"), codes.astype("f4"), equal_nan=True)
    x = np.abs(bell(256, 3) * 50).astype(codes.dtype).T
    expected = module.quantize_array(x.astype("f4"), "q4_k")
    assert same(module.quantize_array(x, "q4_k"), expected)
    with pytest.raises(GgmlqError, match=r"NaN|infinity"):
        module.quantize_array(codes[~np.isfinite(codes.astype("f4"))][:1].repeat(32), "q8_0")
    with pytest.raises(GgmlqError, match=r"FP8.*float32"):
        module.fake_quantize_array(x, "q8_0")


def test_lazy_fp8_stays_lazy():
    x = X.astype(ml_dtypes.float8_e4m3fn)
    assert ggmlq.quantize_array(unread(x), "q4_k").shape == BLOCKS.shape
    pending = ggmlq.quantize_array(lazy(x), "q4_k")
    assert same(LazyNumpyTensor.to_eager(pending), ggmlq.quantize_array(x, "q4_k"))


def test_fp8_is_not_widened_whole():
    x = np.zeros((4096, 2048), np.uint8).view(ml_dtypes.float8_e4m3fn)
    out = np.empty((4096, 64 * 34), np.uint8)
    tracemalloc.start()
    try:
        ggmlq.quantize_array(x, "q8_0", threads=1, out=out)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("wanted", "length", "given"),
    [("q4_k", 512, "q4_k"), ("q4_k", 576, "q5_0"), ("q6_k", 96, "q8_0"), ("iq2_s", 32, "iq4_nl"),
     ("q2_k", np.int64(64), "q4_0"), ("q8_0", 48, "f16"), ("bf16", 7, "bf16")],
)  # fmt: skip
def test_the_type_for_a_length_of_rows(wanted, length, given):
    assert QType(wanted).for_rows_of(length) is QType(given)


@pytest.mark.parametrize("length", [-32, 32.0, (4, 32), True, None])
def test_a_length_is_a_whole_number(length):
    with pytest.raises(GgmlqError, match="length"):
        QType.Q4_K.for_rows_of(length)


@pytest.mark.peer
@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16"])
def test_torch_tensors_are_given_and_filled(name):
    import torch

    dtype = getattr(torch, name)
    expected = torch.from_numpy(ggmlq.dequantize_array(BLOCKS, "q4_k")).to(dtype)
    for blocks in (BLOCKS, torch.from_numpy(BLOCKS), lazy(BLOCKS)):
        result = ggmlq.dequantize_array(blocks, "q4_k", dtype=dtype)
        assert result.dtype is dtype and torch.equal(result, expected)
    weight = torch.nn.Linear(256, 4, dtype=dtype).weight
    assert ggmlq.dequantize_array(BLOCKS, "q4_k", out=weight) is weight
    assert torch.equal(weight, expected)
    with torch.device("meta"):  # A loader builds its model under this.
        assert torch.equal(ggmlq.dequantize_array(BLOCKS, "q4_k", dtype=dtype), expected)


@pytest.mark.peer
def test_a_tensor_that_cannot_be_filled_is_refused():
    import torch

    x = torch.zeros(4, 256)
    for words, out, dtype in [
        ("contiguous", torch.zeros(256, 4).T, None),
        ("shape", x[:2], None),
        ("float32 or float16", x.double(), None),
        ("tensor of bfloat16", x.to(torch.int16), torch.bfloat16),
        ("tensor of float16", x.bfloat16(), np.float16),
        ("on the CPU", x.to("meta"), None),
        ("negated", torch.complex(x, x).conj().imag, None),
    ]:
        with pytest.raises(GgmlqError, match=words):
            ggmlq.dequantize_array(BLOCKS, "q4_k", dtype=dtype, out=out)


@pytest.mark.peer
@pytest.mark.parametrize("name", FP8)
def test_torchs_fp8_equals_its_float32(name):
    import torch

    x = torch.from_numpy(np.abs(bell(256, 3) * 50)).to(getattr(torch, name)).T
    for module in (ggmlq, reference):
        assert same(module.quantize_array(x, "q4_k"), module.quantize_array(x.float(), "q4_k"))
    with pytest.raises(GgmlqError, match="no values"):
        ggmlq.quantize_array(x.to("meta"), "q4_k")
    with pytest.raises(GgmlqError, match="FP8"):
        ggmlq.dequantize_array(x[:, :144], "q4_k")

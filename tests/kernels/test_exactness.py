"""Decoders and formulas give ggml's bits: by digest, by the reference, and by ggml itself."""

import hashlib
import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from hypothesis import given

import ggmlq
from ggmlq import QType, reference
from ggmlq.kernels import _kernels
from testkit.peers import ggml

from .samples import (
    BLOCK_TYPES,
    ENCODABLE,
    FORMULAS,
    corner_cases,
    hashed,
    name_of,
    random_blocks,
    same_bits,
    weight_rows,
)

# Of the output of ggml (llama.cpp build 9222, x86-64), which lacks Q2_0 and a Q8_1 decoder.
DIGESTS = json.loads(Path(__file__).with_name("ggml-digests.json").read_text())
IMPLEMENTATIONS = pytest.mark.parametrize(
    "module", [ggmlq, reference], ids=["kernels", "reference"]
)


def digest(array):
    if array.dtype == np.float32:
        array = np.where(np.isnan(array), np.float32("nan"), array)
    return hashlib.sha256(array.tobytes()).hexdigest()[:32]


def encoder_input(qtype):
    """ggml's MXFP4 exponent wraps around for the tiniest blocks; ggmlq writes 0 there."""
    return corner_cases(-115 if qtype is QType.MXFP4 else -149)


def outcome(function, *arguments):
    try:
        return function(*arguments).tobytes()
    except ggmlq.GgmlqError as error:
        return str(error)


def test_types_are_the_kernels():
    table = {(t.name.lower(), t.value, t.block_size, t.block_bytes) for t in ENCODABLE}
    assert table == set(_kernels.formats())


def test_types_are_the_gguf_packages():
    for theirs in gguf.GGMLQuantizationType:
        ours = QType(theirs)
        assert (ours.name, ours.value) == (theirs.name, theirs.value)
        if ours is not QType.Q8_1:  # which the package gets wrong
            assert (ours.block_size, ours.block_bytes) == gguf.GGML_QUANT_SIZES[theirs]


@IMPLEMENTATIONS
@pytest.mark.parametrize("name", DIGESTS["encode"])
def test_encoder_digest(module, name):
    blocks = module.quantize_array(encoder_input(QType[name]), name)
    assert digest(blocks.view(np.uint8)) == DIGESTS["encode"][name]


@IMPLEMENTATIONS
@pytest.mark.parametrize("name", DIGESTS["decode"])
def test_decoder_digest(module, name):
    assert (
        digest(module.dequantize_array(random_blocks(QType[name], 400), name))
        == DIGESTS["decode"][name]
    )


@pytest.mark.peer
def test_digests_are_ggmls():
    for name, expected in DIGESTS["encode"].items():
        assert digest(ggml().quantize(encoder_input(QType[name]), QType[name])) == expected, name
    for name, expected in DIGESTS["decode"].items():
        assert (
            digest(ggml().dequantize(random_blocks(QType[name], 400), QType[name])) == expected
        ), name


@pytest.mark.parametrize("qtype", FORMULAS, ids=name_of)
@given(x=weight_rows())
def test_formula_equals_reference_or_both_refuse(qtype, x):
    assert outcome(ggmlq.quantize_array, x, qtype) == outcome(reference.quantize_array, x, qtype)


@pytest.mark.parametrize("qtype", BLOCK_TYPES, ids=name_of)
def test_decoder_equals_reference(qtype):
    blocks = random_blocks(qtype, 37, 5 * qtype.block_size)
    assert same_bits(
        ggmlq.dequantize_array(blocks, qtype), reference.dequantize_array(blocks, qtype)
    )


def test_q2_0_by_hand():
    x = np.tile(np.float32([2, -2, 0.99, 1]), 16)
    assert ggmlq.quantize_array(x, "q2_0").tobytes() == b"\x00\x40" + bytes([0b10_01_00_10]) * 16
    assert ggmlq.dequantize_array(b"\x00\x40" + b"\xe4" * 16, "q2_0")[:4].tolist() == [-2, 0, 2, 4]


def test_q1_0_sums_one_weight_at_a_time():
    x = (hashed(40_000 * 128).view("i4")[::2] / 2**31).astype(np.float32).reshape(-1, 128)
    expected = (np.cumsum(np.abs(x), axis=1, dtype=np.float32)[:, -1] / 128).astype(np.float16)
    assert (expected != np.abs(x).mean(axis=1, dtype=np.float64).astype(np.float16)).any()
    assert (ggmlq.quantize_array(x, "q1_0").view(np.float16)[:, 0] == expected).all()


@pytest.mark.parametrize("qtype", ["f16", "bf16"])
def test_every_16_bit_pattern_widens_exactly(qtype):
    patterns = np.arange(65536, dtype=np.uint16).view(np.uint8)
    ours, theirs = (m.dequantize_array(patterns, qtype) for m in (ggmlq, reference))
    assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize(("qtype", "limit"), [("f16", 65520), ("bf16", 3.39e38)])
def test_narrowing_rounds_to_even_and_keeps_nan(qtype, limit):
    upper = np.arange(1 << 20, dtype=np.uint32) << 12
    x = np.concatenate([upper, upper + 1, upper - 1]).view(np.float32)
    with np.errstate(invalid="ignore"):
        x = x[~(np.isfinite(x) & (np.abs(x) >= limit))]
    assert ggmlq.quantize_array(x, qtype).tobytes() == reference.quantize_array(x, qtype).tobytes()


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", "Q4_0", "Q5_1", "Q8_0", "TQ1_0", "MXFP4"])
def test_result_is_what_the_gguf_package_gives(name):
    x = corner_cases()[:8].reshape(2, 4, 512)
    ours, theirs = (
        ggmlq.quantize_array(x, name),
        gguf.quants.quantize(x, gguf.GGMLQuantizationType[name]),
    )
    assert (ours.shape, ours.dtype, ours.tobytes()) == (
        theirs.shape,
        theirs.dtype,
        theirs.tobytes(),
    )


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
@pytest.mark.parametrize("later", [(21, 0), (23, 100), (44, 479)])
def test_the_first_refused_value_is_named_though_both_halves_are_read_at_once(name, later):
    x = corner_cases()[:45, :480].copy()
    x[20, 7] = x[later] = np.nan
    with pytest.raises(ggmlq.GgmlqError, match=r"NaN at index \(20, 7\)"):
        ggmlq.quantize_array(x, name)

"""Bare safetensors files: their header, their types and FP8's scales."""

import json
import struct
from contextlib import suppress

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import ggmlq
from ggmlq.files import safetensors
from testkit.checkpoints import assert_close, framed, random_tensors, raw_safetensors, write_json
from testkit.support import float_tensors

FP8 = {
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_every_type_of_the_reference_writer_reads_back(path):
    types = [*"f8 f4 f2 i8 i4 i2 i1 u4 u2 u1 ?".split(), ml_dtypes.bfloat16]
    tensors = {f"t{n}": np.arange(250).reshape(10, 25).astype(t) for n, t in enumerate(types)}
    tensors |= {"scalar": np.array(3, np.float32), "empty": np.zeros((0, 4), np.float32)}
    save_file(tensors, path, {"format": "pt"})
    assert_close(float_tensors(path), {name: x.astype(np.float32) for name, x in tensors.items()})
    with ggmlq.open_model(path) as model:
        assert (model.format, model.metadata["safetensors.format"]) == ("safetensors", "pt")


def test_a_bare_file_keeps_its_names_and_quantizes_what_fits(path, out):
    shapes = {"to_q": (8, 256), "narrow": (8, 96), "conv.weight": (4, 4, 3, 3), "bias": (256,)}
    tensors = random_tensors(shapes)
    save_file(tensors, path)
    ggmlq.quantize_file(path, out, "q4_k", arch="flux")
    reader = gguf.GGUFReader(out)
    assert reader.fields["general.architecture"].contents() == "flux"
    written = {tensor.name: tensor for tensor in reader.tensors}
    types = {name: tensor.tensor_type.name for name, tensor in written.items()}
    assert types == {"to_q": "Q4_K", "narrow": "Q5_0", "conv.weight": "F32", "bias": "F32"}
    assert np.array_equal(written["to_q"].data, ggmlq.quantize_array(tensors["to_q"], "q4_k"))


@pytest.mark.parametrize("dtype", FP8)
def test_all_fp8_codes(dtype, path):
    codes = np.arange(256, dtype=np.uint8)
    raw_safetensors(path, {"w": (dtype, (256,), codes.tobytes())})
    np.testing.assert_array_equal(
        float_tensors(path)["w"], codes.view(FP8[dtype]).astype(np.float32)
    )


def fp8_file(path, shape, scale_name, scale_shape):
    rng = np.random.default_rng(0)
    codes = rng.normal(0, 30, shape).astype(ml_dtypes.float8_e4m3fn)
    scales = np.asarray(rng.uniform(0.01, 0.1, scale_shape), np.float32)
    tensors = {
        "a.weight": ("F8_E4M3", shape, codes.tobytes()),
        f"a.{scale_name}": ("F32", scale_shape, scales.tobytes()),
        "a.input_scale": ("F32", (), bytes(4)),
    }
    raw_safetensors(path, tensors)
    return codes.astype(np.float32), scales


@pytest.mark.parametrize(
    ("name", "scale_shape", "block"),
    [
        ("weight_scale", (), (2000, 320)),
        ("scale_weight", (1,), (2000, 320)),
        ("weight_scale", (2000, 1), (1, 320)),
        ("weight_scale", (2000,), (1, 320)),
        ("weight_scale", (2000, 10), (1, 32)),
        ("weight_scale_inv", (16, 3), (128, 128)),
    ],
)
def test_fp8_scales_are_applied_and_dropped(name, scale_shape, block, path, convert):
    codes, scales = fp8_file(path, (2000, 320), name, scale_shape)
    grid = scales.reshape(-(-2000 // block[0]), -1)
    factors = np.kron(grid, np.ones(block, np.float32))[:2000, :320]
    assert_close(convert(path, arch="mine"), {"a.weight": codes * factors})


def test_the_block_size_of_config_json_wins(folder, convert):
    folder.mkdir()
    codes, scales = fp8_file(folder / "model.safetensors", (192, 192), "weight_scale_inv", (2, 2))
    quantization = {"quant_method": "fp8", "weight_block_size": [96, 96]}
    write_json(folder / "config.json", {"quantization_config": quantization})
    expected = codes * np.kron(scales, np.ones((96, 96), np.float32))
    assert_close(convert(folder, arch="test"), {"a.weight": expected})


def test_weights_are_never_written_without_their_scales(path, refused):
    fp8_file(path, (64, 64), "weight_scale", (3, 5))
    refused("not one scale per tensor, row or block", path)
    fp8_file(path, (64, 64), "some_other_scale", ())
    refused("its scale.* is missing", path)
    save_file({"a.qweight": np.zeros((8, 64), np.int32)}, path)
    refused("GPTQ, AWQ", path)
    save_file({"a.weight": np.zeros((8, 64), np.int8), "a.weight_scale": np.ones(8)}, path)
    refused("already quantized", path)


@pytest.mark.parametrize(
    ("header", "size", "words"),
    [
        ({"a": ENTRY}, 4, "cut off"),
        ({"a": ENTRY}, 12, "tensors end at byte"),
        ({"a": ENTRY, "b": ENTRY}, 8, "overlaps"),
        ({"a": ENTRY | {"data_offsets": [4, 12]}}, 12, "gap"),
        ({"a": ENTRY | {"shape": [3]}}, 8, "does not fill"),
        ({"a": ENTRY | {"shape": [-2]}}, 8, "valid dtype, shape"),
        ({"a": ENTRY | {"shape": [1] * 9}}, 8, "rank"),
        ({"a": ENTRY | {"shape": [0, 1 << 60]}}, 8, "limit"),
        ({"a": ENTRY | {"dtype": "F33"}}, 8, "unknown dtype"),
        ({"a": ENTRY | {"dtype": "C64", "shape": [1]}}, 8, "no GGML type"),
        ({"a": ENTRY | {"more": [[]]}}, 8, "nested"),
        ({"\ud800": ENTRY}, 8, "surrogate"),
        ({"__metadata__": {"a": 1}}, 0, "strings to strings"),
        (b'{"a": 1, "a": 2}', 0, "appears twice"),
        (b'{"\xff": 1}', 0, "not UTF-8"),
        pytest.param(b'{"a":' + b"[" * 100_000, 0, "not valid JSON", id="deep"),
        pytest.param(b"{" + b"," * safetensors.MAX_JSON_ITEMS, 0, "number of items", id="many"),
    ],
)
def test_bad_headers(header, size, words, path, refused):
    framed(path, header if isinstance(header, bytes) else json.dumps(header).encode(), bytes(size))
    refused(words, path)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (struct.pack("<Q", 1 << 40) + b"{}", "limit is 100000000"),
        (struct.pack("<Q", 5000) + b"{}", "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(40), "pickle"),
    ],
)
def test_files_that_are_something_else(data, words, path, refused):
    path.write_bytes(data)
    refused(words, path)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)
NAMES = st.sampled_from(["a.weight", "a.weight_scale", "a.weight_scale_inv", "a.scale", "b", ""])
LAYOUTS = st.tuples(
    st.sampled_from(list(safetensors.BITS)), st.lists(st.integers(0, 4), max_size=3)
)


@settings(max_examples=250)
@given(st.dictionaries(NAMES, LAYOUTS, max_size=3), st.data())
def test_any_file_gives_tensors_or_a_refusal(tmp_path_factory, layouts, data):
    header, end = {}, 0
    for name, (dtype, shape) in layouts.items():
        start, end = end, end + int(np.prod(shape)) * safetensors.BITS[dtype] // 8
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        if data.draw(st.integers(0, 9)) == 9:
            header[name][data.draw(st.sampled_from([*ENTRY, "more"]))] = data.draw(JSON_VALUES)
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    framed(path, json.dumps(header).encode(), data.draw(st.binary(min_size=end, max_size=end)))
    if data.draw(st.integers(0, 3)) == 3:
        whole = path.read_bytes()
        at = data.draw(st.integers(0, len(whole)))
        path.write_bytes(whole[:at] + data.draw(st.binary(max_size=2)) + whole[at + 1 :])
    with suppress(ggmlq.GgmlqError), ggmlq.open_model(path) as model:
        for tensor in model.tensors:
            assert tensor.read().shape == tensor.shape

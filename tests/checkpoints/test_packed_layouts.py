"""Each scheme of packing, held to a layer that its own library packed and ran."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest

import ggmlq
from ggmlq.kernels.pieces import Piece
from ggmlq.source import SourceSpec
from testkit import packed
from testkit.checkpoints import raw_safetensors, write_json
from testkit.packed_samples import COLUMNS, OUTPUTS, SAMPLES, inputs
from testkit.support import float_tensors, types_in

_FILE = SAMPLES.read_bytes()
_DATA = 8 + struct.unpack_from("<Q", _FILE)[0]
_HEADER = json.loads(_FILE[8:_DATA])
CONFIGS = json.loads(_HEADER.pop("__metadata__")["made"])["configs"]
EXACT_TYPES = {
    "Q4_0": ["gptq 4", "gptq 3 symmetric", "compressed 4"],
    "Q4_1": [
        *("gptq 4 asymmetric", "gptq 4 v2", "gptq 2", "gptq 3", "awq", "compressed 4 asymmetric"),
        *("mlx 2", "mlx 3", "mlx 4"),
    ],
    "Q5_0": ["compressed 5"],
    "Q5_1": ["mlx 5"],
    "Q8_0": ["gptq 8", "compressed 6", "compressed 8", "compressed int8", "bitsandbytes int8"],
    "MXFP4": ["compressed mxfp4", "modelopt mxfp4", "mlx mxfp4"],
    "NVFP4": ["mlx nvfp4"],  # The others' second scale needs a runtime that is known to apply it.
}
EXACT_TYPE = {case: qtype for qtype, cases in EXACT_TYPES.items() for case in cases}


class Sample:
    """One case as a checkpoint, whose one layer is `a`."""

    def __init__(self, case, folder):
        self.folder, self.config, self.entries = folder, json.loads(json.dumps(CONFIGS[case])), {}
        self.settings = next(iter(self.config.values()))
        for name, member in _HEADER.items():
            if name.startswith(f"{case}/"):
                data = _FILE[_DATA:][slice(*member["data_offsets"])]
                self.entries[name.split("/")[1]] = (member["dtype"], member["shape"], data)
        self.outputs = np.frombuffer(self.entries.pop("outputs")[2], np.float32).reshape(
            -1, OUTPUTS
        )

    def array(self, name, dtype):
        return np.frombuffer(self.entries[name][2], dtype).reshape(self.entries[name][1]).copy()

    def put(self, name, dtype, values):
        self.entries[name] = (dtype, values.shape, values.tobytes())

    def saved(self):
        self.folder.mkdir(exist_ok=True)
        write_json(self.folder / "config.json", self.config)
        entries = {f"a.{name}": entry for name, entry in self.entries.items()}
        raw_safetensors(self.folder / "model.safetensors", entries)
        return self.folder

    def error_of(self, tensors):
        assert list(tensors) == ["a.weight"]
        return np.abs(inputs() @ tensors["a.weight"].T - self.outputs).max() / self.outputs.std()


@pytest.fixture
def sample(folder):
    return lambda case: Sample(case, folder)


@pytest.fixture
def weights(convert):
    return lambda layer, target="f32": convert(layer.saved(), target, arch="test")


@pytest.fixture
def refusal(refused):
    return lambda words, layer, target="f32": refused(words, layer.saved(), target, arch="test")


@pytest.mark.parametrize("case", CONFIGS)
def test_floats_are_the_librarys(case, sample, weights):
    layer = sample(case)
    # compressed-tensors decodes NVFP4 to bfloat16, whatever it is asked for.
    assert layer.error_of(weights(layer)) < (1e-2 if case == "compressed nvfp4" else 1e-5)


@pytest.mark.parametrize("case", EXACT_TYPE)
def test_the_exact_target_keeps_the_codes(case, sample, weights, refusal, out):
    layer, qtype = sample(case), EXACT_TYPE[case]
    floats = weights(layer)["a.weight"]
    report = ggmlq.quantize_file(layer.folder, out, qtype, arch="test", force=True)
    assert types_in(report) == {"a.weight": qtype}
    [notice] = (notice for notice in report.notices if "The file is exact" in notice)
    is_rounded = case == "bitsandbytes int8" or (qtype == "Q4_1" and "mlx" not in case)
    assert ("each group's" in notice) == is_rounded
    bound = np.abs(floats).max() * 2.0**-11 * is_rounded
    assert np.abs(float_tensors(out)["a.weight"] - floats).max() <= bound
    refusal(f"The target {qtype} keeps .*allow_requantize", layer, "iq4_nl")


@pytest.mark.parametrize("case", [c for c in CONFIGS if c not in EXACT_TYPE and "fp8" not in c])
def test_what_has_no_grid_is_quantized_only_on_request(case, sample, refusal, convert):
    layer = sample(case)
    for target in ("q4_0", "q4_1", "q8_0"):
        refusal("F32 keeps the weights exactly.*allow_requantize", layer, target)
    assert layer.error_of(convert(layer.folder, "q8_0", arch="test", allow_requantize=True)) < 0.03


@pytest.mark.parametrize("case", CONFIGS)
def test_any_piece_can_be_read(case, sample):
    spec = SourceSpec(str(sample(case).saved()))
    model = spec.open()
    for form in (model, model.in_own_codes()) if model.in_own_codes else (model,):
        [tensor] = form.tensors
        values = tensor.read_floats()
        for start, size in ((64, 64), (3 * COLUMNS, 33 * COLUMNS), (61 * COLUMNS + 128, 448)):
            assert np.array_equal(tensor.read_floats(Piece(start, size)), values[start:][:size])
    model.close()


@pytest.mark.parametrize(
    ("settings", "case"),
    [
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, "gptq 2"),
        ({"quant_method": "auto-round", "packing_format": "auto_round"}, "gptq 4 v2"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}, "awq"),
        ({"quant_method": "intel/auto-round", "backend": "auto_round:exllamav2"}, "gptq 4 v2"),
        ({"quant_method": "gptq", "format": "gptq_v2"}, "gptq 4 v2"),
        ({"quant_method": "gptq", "checkpoint_format": "GPTQ_V2"}, "gptq 4 v2"),
        ({"quant_method": "gptq", "desc_act": True}, "gptq 4"),
        ({"quant_method": "gptq", "sym": True, "checkpoint_format": "gptq"}, "gptq 3 symmetric"),
        ({"quant_method": "gptq", "sym": True, "checkpoint_format": "gptq_v2"}, "gptq 8"),
        ({"quant_method": "gptq", "sym": True, "bits": 8, "group_size": 128}, "gptq 3"),
        (
            {"quant_method": "gptq", "group_size": 32, "dynamic": {"a": {"group_size": 128}}},
            "gptq 4",
        ),
    ],
)
def test_other_spellings_and_wrong_settings(settings, case, sample, weights):
    layer = sample(case)
    layer.config = {"quantization_config": {"group_size": layer.settings["group_size"]} | settings}
    assert layer.error_of(weights(layer)) < 1e-5


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("gptq 4 v2", "quantize_config.json"),
        ("awq", "quant_config.json"),
        ("modelopt nvfp4", "hf_quant_config.json"),
    ],
)
def test_settings_may_have_a_file_of_their_own(case, name, sample, weights, refusal):
    layer = sample(case)
    layer.config = {}
    refusal("already quantized", layer)
    del layer.settings["quant_method"]
    write_json(layer.folder / name, layer.settings)
    assert layer.error_of(weights(layer)) < 1e-5


@pytest.mark.parametrize("writer", ["gptqmodel:4.2.5", "optimum:1.23"])
def test_a_zero_of_0_in_gptqs_first_version(writer, sample, weights):
    layer = sample("gptq 4 v2")
    zeros = layer.array("qzeros", np.uint32) & 0xFFFFFF0F
    layer.put("qzeros", "I32", zeros)
    expected = weights(layer)["a.weight"]
    by_field = sum((((zeros >> shift) - 1) & 15) << shift for shift in range(0, 32, 4))
    layer.put("qzeros", "I32", zeros - 0x11111111 if "gptqmodel" in writer else by_field)
    layer.settings |= {"checkpoint_format": "gptq", "meta": {"quantizer": [writer]}}
    assert np.array_equal(weights(layer)["a.weight"], expected)


def test_a_g_idx_of_zeros_means_columns_in_order(sample, weights):
    layer = sample("gptq 4")
    layer.put("g_idx", "I32", np.zeros(COLUMNS, np.int32))
    assert layer.error_of(weights(layer)) < 1e-5
    assert layer.error_of(weights(layer, "q4_0")) < 1e-5


def test_compressed_tensors_as_older_versions_saved_them(sample, weights, refusal):
    layer = sample("compressed 4 asymmetric")
    words = layer.array("weight_zero_point", np.uint32)
    zeros = np.stack([words >> shift & 15 for shift in range(0, 32, 4)], 1).reshape(OUTPUTS, -1)
    layer.put("weight_zero_point", "I8", zeros.astype(np.int8) - 8)
    layer.put("weight_g_idx", "I32", np.full(COLUMNS, -1, np.int32))
    layer.config = {"compression_config": layer.settings}
    assert layer.error_of(weights(layer)) < 1e-5


def test_compressed_tensors_with_reordered_columns(sample, weights, refusal):
    layer = sample("compressed 4")
    scales = (layer.array("weight_scale", np.uint16).astype(np.uint32) << 16).view(np.float32)
    codes = weights(layer)["a.weight"] / scales.repeat(32, 1)
    groups = np.arange(COLUMNS, dtype=np.int32) % 6
    layer.put("weight_g_idx", "I32", groups)
    assert np.array_equal(weights(layer)["a.weight"], codes * scales[:, groups])
    refusal("No quantized type has its grid", layer, "q4_0")
    layer.put("weight_g_idx", "I32", groups + 1)
    refusal("names a group that has no scale", layer)


@pytest.mark.parametrize(("factor", "fits"), [(1e9, False), (1e-6, False), (1e-3, True)])
def test_scales_must_fit_float16(factor, fits, sample, weights, refusal):
    layer = sample("gptq 4")
    expected = weights(layer)["a.weight"] * factor
    layer.put("scales", "F32", layer.array("scales", np.float16).astype(np.float32) * factor)
    assert np.allclose(weights(layer)["a.weight"], expected, 1e-6, 0)
    if fits:
        assert np.allclose(weights(layer, "q4_0")["a.weight"], expected, 2**-8, 0)
    else:
        refusal("do not fit float16.*BF16", layer, "q4_0")


@pytest.mark.parametrize(
    ("case", "name", "target"),
    [
        ("gptq 4", "scales", "q4_0"),
        ("mlx 4", "biases", "q4_1"),
        ("mlx mxfp4", "scales", "mxfp4"),
        ("mlx nvfp4", "scales", "nvfp4"),
        ("bitsandbytes fp4", "weight.absmax", "f16"),
        ("modelopt nvfp4", "weight_scale_2", "f16"),
    ],
)
def test_a_scale_that_is_no_number_is_refused(case, name, target, sample, refusal):
    layer = sample(case)
    dtype, shape, data = layer.entries[name]
    layer.entries[name] = (dtype, shape, data[:-4] + b"\xff" * 4)
    refusal("(?i)NaN", layer, target)
    refusal("(?i)NaN", layer)


@pytest.mark.parametrize(
    "case",
    [
        *("gptq 4 reordered", "awq", "compressed 4 asymmetric", "compressed nvfp4", "mlx 4"),
        *("modelopt nvfp4", "bitsandbytes nf4", "bitsandbytes int8"),
    ],
)
def test_no_part_may_be_missing_or_short(case, sample, refusal):
    for name in sample(case).entries.keys() - {"weight_format"}:
        layer = sample(case)
        dtype, shape, data = layer.entries.pop(name)
        refusal(None, layer)
        # Half of AWQ's codes are a whole layer with smaller groups, which a family would refuse.
        if shape and shape[0] % 2 == 0 and (case, name) != ("awq", "qweight"):
            layer.entries[name] = (dtype, [shape[0] // 2, *shape[1:]], data[: len(data) // 2])
            refusal(None, layer)


def rotating(location):
    steps = [{"location": "weight_input"}, {"location": location}]
    return {"transform_config": {"config_groups": {"u": {"type": "hadamard", "apply": steps}}}}


@pytest.mark.parametrize(
    ("case", "settings", "words"),
    [
        ("compressed 4", rotating("input"), "transform_config asks for a rotation"),
        ("compressed mxfp8", rotating("k_cache"), "transform_config asks for a rotation"),
        ("gptq 4", {"rotation_config": {"type": "hadamard"}}, "rotation_config asks for"),
        ("gptq 4", {"adapter": {"name": "lora", "rank": 8}}, "adapter corrects"),
        ("gptq 4", {"checkpoint_format": "marlin"}, '"marlin", a layout of gptq'),
        ("gptq 4", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq 4", {"quant_method": "qqq"}, 'by "qqq"'),
        ("gptq 4", {"group_size": 32}, "no one group_size"),
        ("awq", {"version": "gemv"}, '"gemv", a layout of awq'),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("compressed 4", {"format": "marlin-24"}, "marlin-24"),
        ("compressed 4", {"config_groups": {}}, "num_bits"),
        ("compressed mxfp4", {"quant_method": "auto-round", "data_type": "mx_int"}, "mx_int"),
        ("mlx 4", {"bits": 8}, "not 8 bits in groups of 64"),
    ],
)
def test_settings_that_cannot_be_followed(case, settings, words, sample, refusal):
    layer = sample(case)
    layer.settings |= settings
    refusal(words, layer)


@pytest.mark.parametrize(
    ("case", "name", "words"),
    [
        ("modelopt nvfp4", "pre_quant_scale", "scales its activations"),
        ("awq", "act.scales", "scales its activations"),
        ("mlx 2", "signs", "Hadamard rotation"),
        ("mlx nvfp4", "global_scale", "already quantized"),
        ("compressed mxfp4", "weight_global_scale", "already quantized"),
        ("bitsandbytes int8", "weight_format", "in tiles"),
    ],
)
def test_tensors_that_cannot_be_followed(case, name, words, sample, refusal):
    layer = sample(case)
    layer.put(name, "F32", np.ones(1, np.float32))
    refusal(words, layer)


def test_a_rotation_that_is_in_the_weights_is_no_obstacle(sample, weights):
    layer = sample("compressed 4")
    layer.settings |= rotating("weight_output")
    for name in ("input_scale", "input_zero_point", "k_scale"):
        layer.put(name, "F32", np.ones(1, np.float32))
    assert layer.error_of(weights(layer)) < 1e-5


def test_fp8_with_scales_in_rarer_forms(folder, convert):
    codes = np.arange(64, dtype=np.uint8).reshape(4, 16)
    values = codes.view(ml_dtypes.float8_e4m3fn)
    scales = np.arange(1, 5, dtype=np.float32)
    stored = {f"{name}.weight": values for name in ("a", "b.shard_0", "b.shard_1")}
    stored |= {"a.weight_scale": scales.reshape(2, 1, 2, 1), "b.weight_scale": scales[1:2]}
    folder.mkdir()
    found = convert(packed.save(folder, stored), arch="test")
    blocks = np.kron(scales.reshape(2, 2), np.ones((2, 8)))
    assert np.array_equal(found.pop("a.weight"), np.float32(values) * blocks)
    assert np.array_equal(list(found.values()), [2 * np.float32(values)] * 2)


def test_an_mlx_module_may_have_its_own_settings(sample, weights):
    layer = sample("mlx 8")
    layer.config = {"quantization": {"bits": 4, "group_size": 128, "a": layer.settings}}
    assert layer.error_of(weights(layer)) < 1e-5

"""Checkpoints as training leaves them, and files that a runtime would not load."""

import json
from contextlib import closing, nullcontext

import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from ggmlq.checkpoints.families.whisper import Whisper
from ggmlq.checkpoints.family import Checkpoint
from ggmlq.cli import main
from ggmlq.files.folder import Folder
from ggmlq.files.input_file import InputFiles
from ggmlq.settings import Settings
from testkit.checkpoints import (
    adapter,
    assert_close,
    checkpoint,
    edit_json,
    random_tensors,
    write_json,
)
from testkit.support import float_tensors, warned
from testkit.torch_files import torch_save

Q = "model.layers.0.self_attn.q_proj"
FACTORS = {f"{Q}.lora_A.weight": (4, 64), f"{Q}.lora_B.weight": (64, 4)}


def save(folder, tensors):
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq", "fp8", None])
def test_float_weights_overrule_quantization_config(llama, convert, out, method):
    expected = convert(llama)
    edit_json(llama / "config.json", quantization_config={"quant_method": method, "bits": 4})
    assert warned(
        ggmlq.quantize_file(llama, out, "f32", strict=True, force=True), "quantization_config"
    )
    assert_close(float_tensors(out), expected)


@pytest.mark.parametrize(
    ("method", "name", "dtype"),
    [
        ("awq", "qweight", np.int32),
        ("bitsandbytes", "weight", np.uint8),
        ("bitsandbytes", "weight.absmax", np.float32),
        ("hqq", "W_q", np.uint8),
        ("bitnet", "weight", np.float32),
    ],
)
def test_weights_that_are_quantized_are_still_refused(folder, refused, method, name, dtype):
    tensors = checkpoint(folder, quantization_config={"quant_method": method})
    save(folder, tensors | {f"{Q}.{name}": np.zeros((64, 64), dtype)})
    refused("already quantized", folder)


@pytest.mark.parametrize(
    "prefix",
    ["module.", "_orig_mod.", "module._orig_mod.", "base_model.model.", "model.", "net.backbone."],
)
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_prefix_on_every_name_changes_nothing(folder, convert, model_type, prefix):
    tensors = checkpoint(folder, model_type)
    expected = convert(folder)
    save(folder, {prefix + name: values for name, values in tensors.items()})
    assert_close(convert(folder), expected)


@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
def test_a_value_head_is_left_out(folder, convert, out, prefix):
    tensors = checkpoint(folder)
    expected = convert(folder)
    head = random_tensors({"v_head.summary.weight": (1, 64), "v_head.summary.bias": (1,)})
    save(folder, {prefix + name: values for name, values in tensors.items()} | head)
    assert "v_head" in ggmlq.quantize_file(folder, out, "f32", force=True).notices[0]
    assert_close(float_tensors(out), expected)


@pytest.mark.parametrize("section", [{}, {"model_type": "gemma2", "hidden_size": 8}])
def test_a_text_model_may_keep_a_text_config(llama, convert, section):
    expected = convert(llama)
    edit_json(llama / "config.json", text_config=section)
    assert_close(convert(llama), expected)


def test_mlxs_factors_and_an_adapter_without_its_config(folder, refused):
    tensors = checkpoint(folder)
    save_file(random_tensors(FACTORS), folder / "adapter_model.safetensors")
    refused("adapter beside the weights", folder)
    save(folder, tensors | random_tensors({f"{Q}.lora_a": (64, 4), f"{Q}.lora_b": (4, 64)}))
    refused("must be merged", folder, lora=False)


def test_inspect_names_the_format_of_what_it_cannot_open(tmp_path, capsys):
    torch_save({"a.qweight": np.zeros((2, 8), np.int32)}, tmp_path / "packed.pt")
    assert main(["inspect", str(tmp_path / "packed.pt"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["format"] == "pytorch"


def test_each_file_counts_once_in_the_sources_size(llama, out):
    write_json(llama / "generation_config.json", {"temperature": 0.5})
    report = ggmlq.quantize_file(llama, out, "q8_0", dry_run=True)
    assert report.source_nbytes == sum(path.stat().st_size for path in llama.iterdir())


def test_wrappers_of_single_layers(folder, convert):
    tensors = checkpoint(folder)
    expected = convert(folder)
    wrapped = ".1._fsdp_wrapped_module._checkpoint_wrapped_module."
    save(folder, {name.replace(".1.", wrapped): values for name, values in tensors.items()})
    assert_close(convert(folder), expected)


def test_a_prefix_does_not_hide_another_fault(folder, refused):
    tensors = checkpoint(folder)
    del tensors[f"{Q}.weight"]
    save(folder, {f"module.{name}": values for name, values in tensors.items()})
    refused(f"'{Q}.weight'", folder)


@pytest.mark.parametrize("base", ["weight", "base_layer.weight"])
def test_unmerged_factors(folder, refused, base):
    tensors = checkpoint(folder) | random_tensors(FACTORS)
    tensors[f"{Q}.{base}"] = tensors.pop(f"{Q}.weight")
    save(folder, {f"base_model.model.{name}": values for name, values in tensors.items()})
    refused("must be merged", folder)
    refused("must be merged", folder / "model.safetensors", arch="mine")
    assert_close(float_tensors(folder), tensors)


@pytest.mark.parametrize("start", ["mica", "MiCA", "nora", "Gaussian"])
def test_starts_that_leave_the_base_unchanged(llama, tmp_path, convert, start):
    adapter(tmp_path / "plain", FACTORS)
    adapter(tmp_path / "other", FACTORS, init_lora_weights=start)
    assert_close(convert(llama, lora=tmp_path / "other"), convert(llama, lora=tmp_path / "plain"))


@pytest.mark.parametrize("arch", ["bert", "llama"])
def test_raw_names_under_an_architecture_that_would_not_load(llama, out, refused, arch):
    path = llama / "model.safetensors"
    refused("would not load", path, arch=arch)
    assert not ggmlq.quantize_file(path, out, "q8_0", arch="my-runtime", strict=True).warnings


def test_a_mapping_with_a_misspelled_architecture(llama, out, refused):
    mapping = {"version": 1, "vocabulary": False, "tensors": [{"from": "*", "to": "*"}]}
    for name in ("llama.", "Llama", "lama"):
        refused("'llama' may be meant", llama, mapping=mapping | {"architecture": name})
    newer = mapping | {"architecture": "llama9"}
    assert not ggmlq.quantize_file(
        llama, out, "q8_0", mapping=newer, strict=True, force=True
    ).warnings


@pytest.mark.parametrize(
    ("size", "no_timestamps", "runs"),
    [
        (51864, 50362, True),
        (51865, None, True),
        (51866, 50364, True),
        (51867, 50365, True),  # one more language
        (51866, 50363, False),  # a token added at the end
        (51870, None, False),
        (1000, None, False),
    ],
)
def test_whisper_with_ids_that_whisper_cpp_does_not_expect(tmp_path, size, no_timestamps, runs):
    write_json(tmp_path / "vocab.json", {"a": 0})
    write_json(tmp_path / "generation_config.json", {"no_timestamps_token_id": no_timestamps})
    config = Settings({"num_mel_bins": 80, "vocab_size": size}, "config.json")
    outcome = nullcontext() if runs else pytest.raises(ggmlq.GgmlqError, match="added tokens")
    with closing(InputFiles()) as files, outcome:
        header = Whisper().legacy_header(Checkpoint(Folder(str(tmp_path), files), config))
        assert header.endswith(b"a")

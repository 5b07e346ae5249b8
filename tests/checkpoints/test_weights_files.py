"""A file of weights as the source: for its folder's model, as a part of one, or of no family."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggmlq
from ggmlq.cli import main
from testkit.checkpoints import (
    adapter,
    assert_close,
    checkpoint,
    edit_json,
    random_tensors,
    shard,
    write_json,
)
from testkit.support import float_tensors, metadata_of
from testkit.torch_files import torch_save

SHARD = "model-00002-of-00003.safetensors"
UP = "model.layers.0.mlp.up_proj"
FACTORS = {f"{UP}.lora_A.weight": (4, 64), f"{UP}.lora_B.weight": (96, 4)}


@pytest.fixture
def path(tmp_path):
    save_file(random_tensors({"fc.weight": (8, 64)}), tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


@pytest.mark.parametrize("name", ["model.safetensors", SHARD, "model.safetensors.index.json"])
def test_the_weights_stand_for_their_folder(folder, tmp_path, out, monkeypatch, name):
    tensors = checkpoint(folder)
    if name != "model.safetensors":
        shard(folder, tensors)
    ggmlq.quantize_file(folder, tmp_path / "whole.gguf", "q8_0")
    monkeypatch.chdir(folder)
    ggmlq.quantize_file(name, out, "q8_0")
    assert out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()


@pytest.mark.parametrize("name", ["model.safetensors", SHARD, "model.safetensors.index.json"])
def test_looking_at_a_file_shows_its_own_tensors(folder, tmp_path, capsys, name):
    tensors = checkpoint(folder)
    if name != "model.safetensors":
        shard(folder, tensors)
    own = load_file(folder / name) if name == SHARD else tensors
    assert_close(float_tensors(folder / name), own)
    assert main(["inspect", str(folder / name), "--json"]) == 0
    printed, warnings = capsys.readouterr()
    assert {tensor["name"] for tensor in json.loads(printed)["tensors"]} == set(own)
    assert not warnings
    save_file(own, tmp_path / "copy.safetensors")
    assert main(["compare", str(folder / name), str(tmp_path / "copy.safetensors")]) == 0
    assert f"0 tensors differ, {len(own)} are equal, 0 were not" in capsys.readouterr().out


def test_comparing_a_file_with_its_conversion_points_to_the_folder(llama, convert, out, capsys):
    convert(llama / "model.safetensors")
    assert main(["compare", str(llama / "model.safetensors"), str(out)]) == 0
    assert "give its folder" in capsys.readouterr().err
    assert main(["compare", str(llama), str(out)]) == 0
    printed, remarks = capsys.readouterr()
    assert "0 were not compared" in printed and not remarks


@pytest.mark.parametrize("fault", ["missing", "damaged", "too large"])
def test_inspect_shows_a_model_that_is_refused_for_its_tokenizer(llama, capsys, refused, fault):
    file = llama / "tokenizer.json"
    tokenizer = json.loads(file.read_text("utf-8"))
    tokenizer["model"]["vocab"]["far"] = 100_000
    write_json(file, tokenizer)
    if fault == "missing":
        file.unlink()
    elif fault == "damaged":
        file.write_text("{")
    refused("tokenizer.json", llama)
    assert main(["inspect", str(llama)]) == 0
    printed, warnings = capsys.readouterr()
    assert "token_embd.weight" in printed
    assert "cannot be converted" in warnings and "tokenizer.json" in warnings


def test_inspect_says_that_no_gguf_file_can_be_written(path, capsys):
    assert main(["inspect", str(path)]) == 0
    printed, warnings = capsys.readouterr()
    assert "fc.weight" in printed and "cannot be converted to GGUF" in warnings


def test_of_several_files_the_one_that_is_named_counts(llama, convert):
    expected, tensors = convert(llama), load_file(llama / "model.safetensors")
    tensors["model.norm.weight"] = expected["output_norm.weight"] = np.ones(64, np.float32)
    save_file(tensors, llama / "tuned.safetensors")
    assert_close(convert(llama / "tuned.safetensors"), expected)


def test_a_shard_needs_the_others(folder, convert, refused):
    tensors = checkpoint(folder)
    index = shard(folder, tensors)
    assert_close(convert(folder / SHARD, arch="mine"), tensors)
    index.unlink()
    refused("one shard of a model", folder / SHARD)
    refused("one shard of a model", folder / SHARD, arch="mine")
    assert set(float_tensors(folder / SHARD)) < set(tensors)


def test_one_gpus_slice_is_refused(tmp_path, convert, refused):
    tensors = random_tensors({"fc.weight": (8, 64)})
    first = torch_save(tensors, tmp_path / "consolidated.00.pth")
    assert_close(convert(first, arch="mine"), tensors)
    torch_save(tensors, tmp_path / "consolidated.01.pth")
    refused("one GPU's slice", first, arch="mine")


def test_only_gguf_needs_an_architecture(path, tmp_path, refused):
    refused("no family that ggmlq knows.*arch=NAME", path)
    assert not ggmlq.quantize_file(path, tmp_path / "same.safetensors", "f32").warnings
    assert_close(load_file(tmp_path / "same.safetensors"), load_file(path))


def test_the_weights_of_an_unsupported_model_name_its_type(llama, refused):
    edit_json(llama / "config.json", model_type="mamba")
    refused('"mamba", run .*convert_hf_to_gguf', llama / "model.safetensors")


@pytest.mark.parametrize(
    ("arch", "words"),
    [("llama", "would not load"), ("qwen-image", "'qwen_image' may"), ("Flux", "'flux' may")],
)
def test_an_architecture_that_would_not_load(path, refused, arch, words):
    refused(words, path, arch=arch)


@pytest.mark.parametrize("arch", [None, "whisper"])
def test_openais_whisper_is_named(tmp_path, refused, arch):
    shapes = {"encoder.conv1.weight": (8, 80, 3), "decoder.blocks.0.cross_attn.key.weight": (8, 8)}
    saved = {"dims": {"n_mels": 80}, "model_state_dict": random_tensors(shapes)}
    refused("Whisper in OpenAI's own format", torch_save(saved, tmp_path / "small.pt"), arch=arch)


def test_zeros_placeholders_are_refused(folder, refused):
    checkpoint(folder, change=lambda tensors: tensors.update({f"{UP}.weight": np.zeros(0, "f4")}))
    refused("ZeRO-3.*zero_to_fp32.py", folder)
    refused("ZeRO-3", folder / "model.safetensors", arch="mine")
    (folder / "model.safetensors").rename(folder / "zero_to_fp32.py")
    refused("ZeRO's partitions", folder)


def test_loras_are_no_models(path, refused):
    save_file(random_tensors(FACTORS), path)
    refused("is a LoRA, not a model", path)
    save_file(random_tensors(FACTORS | {f"{UP}.weight": (96, 64)}), path)
    refused("must be merged", path, arch="mine")


def test_an_adapter_beside_the_weights_is_merged_or_left_out_by_choice(llama, convert, refused):
    plain = convert(llama)
    a, b = adapter(llama, FACTORS).values()
    for source in (llama, llama / "model.safetensors"):
        refused("adapter beside the weights.*lora=.*lora=False", source)
    assert_close(float_tensors(llama), plain)
    assert_close(convert(llama, lora=False), plain)
    merged = plain | {"blk.0.ffn_up.weight": plain["blk.0.ffn_up.weight"] + 2 * b @ a}
    assert_close(convert(llama, lora=llama), merged, 1e-6)
    assert len(convert(llama / "adapter_model.safetensors")) == 2
    (llama / "adapter_model.safetensors").unlink()  # its settings alone change nothing
    assert_close(convert(llama), plain)


def test_both_ways_past_an_adapter_beside_work_with_another(llama, tmp_path, out, convert, refused):
    plain, other, up = convert(llama), tmp_path / "other", "blk.0.ffn_up.weight"
    a, b = adapter(llama, FACTORS).values()
    c, d = adapter(other, FACTORS).values()
    (other / "tokenizer.json").write_bytes((llama / "tokenizer.json").read_bytes())
    write_json(other / "tokenizer_config.json", {"chat_template": "The other's."})
    refused("in addition to the others.*move adapter_model.safetensors out", llama, lora=other)
    both = plain | {up: plain[up] + 2 * d @ c + 2 * b @ a}
    assert_close(convert(llama, lora=[other, llama]), both, 1e-6)
    assert metadata_of(out)["tokenizer.chat_template"] == "The other's."
    (llama / "adapter_model.safetensors").rename(tmp_path / "aside.safetensors")
    assert_close(convert(llama, lora=other), plain | {up: plain[up] + 2 * d @ c}, 1e-6)


def test_a_header_gives_away_no_path_or_prompt(path, out):
    public = {"format": "pt", "modelspec.title": "Net", "modelspec.license": "https://a.org/b"}
    private = {
        "ss_dataset_dirs": '{"secret": 40}',
        "prompt": "a secret",
        "modelspec.merged_from": "secret.safetensors",
        "modelspec.description": "From /home/secret, see https://a.org",
        "modelspec.author": r"C:\Users\secret",
        "modelspec.tags": "clients/secret",
    }
    save_file(load_file(path), path, public | private)
    ggmlq.quantize_file(path, out, "q8_0", arch="mine")
    assert b"secret" not in out.read_bytes()
    assert {f"safetensors.{k}": v for k, v in public.items()}.items() <= metadata_of(out).items()

"""A destination that ends in .safetensors."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggmlq
from ggmlq import Recipe
from testkit import builders, decoders, encoders, experts
from testkit.checkpoints import WIDTH, adapter, assert_close, checkpoint, edit_json, random_tensors
from testkit.support import float_tensors

MIXTURES = [name for name in experts.SETTINGS if name != "gpt_oss"]
SMALLER = Recipe(
    "f32",
    keep_layers=[2, 0],
    prune=[{"unit": u, "keep": 0.5, "score": "l1"} for u in ("neurons", "heads")],
)


@pytest.fixture
def dest(tmp_path):
    (tmp_path / "result").mkdir()
    return tmp_path / "result" / "model.safetensors"


def build(folder, case):
    if case in decoders.CONFIGS:
        decoders.save(folder, *decoders.build(case))
    elif case in experts.SETTINGS:
        experts.mixture(folder, case)
    elif case in ("bert", "roberta"):
        encoders.bert_checkpoint(folder, case)
    elif case == "t5":
        encoders.t5_checkpoint(folder)
    else:
        checkpoint(folder, case)
    return load_file(folder / "model.safetensors")


def config_beside(path):
    return json.loads((path.parent / "config.json").read_text())


@pytest.mark.parametrize(
    "case", ["llama", "gpt2", "opt", "bert", "roberta", "t5", *decoders.CONFIGS, *MIXTURES]
)
def test_every_family_comes_back_as_it_was(case, folder, dest, out):
    source = build(folder, case)
    ggmlq.quantize_file(folder, dest, "copy")
    assert_close(load_file(dest), source, 1e-6)
    assert config_beside(dest) == config_beside(folder / "model.safetensors")

    ggmlq.quantize_file(folder, out, "f32")
    ggmlq.quantize_file(out, folder / "model.safetensors", "f32", force=True)
    assert_close(float_tensors(folder), float_tensors(out), 1e-6)
    if case not in ("gpt2", "bert", "roberta"):  # stored without a prefix, and with a pooler
        assert load_file(folder / "model.safetensors").keys() == source.keys()


@pytest.mark.parametrize("case", ["llama", "gpt2", "mixtral"])
def test_a_quantized_target_gives_the_weights_of_its_gguf(case, folder, dest, out, tmp_path):
    build(folder, case)
    shipped, seen = ggmlq.quantize_file(folder, out, "iq4_nl"), []
    report = ggmlq.quantize_file(folder, dest, "iq4_nl", progress=lambda *step: seen.append(step))
    assert report.relative_rmse == pytest.approx(shipped.relative_rmse)
    assert (report.format, seen[-1][0]) == ("safetensors", seen[-1][1])
    assert sorted(path.name for path in dest.parent.iterdir()) == ["config.json", dest.name]

    ggmlq.quantize_file(folder, tmp_path / "again.safetensors", "iq4_nl", threads=3)
    assert (tmp_path / "again.safetensors").read_bytes() == dest.read_bytes()
    dest.replace(folder / dest.name)
    assert_close(float_tensors(folder), float_tensors(out))
    ggmlq.quantize_file(out, folder / dest.name, "copy", force=True)  # decoding needs no permission
    assert_close(float_tensors(folder), float_tensors(out))
    with pytest.raises(ggmlq.GgmlqError, match="already quantized"):
        ggmlq.quantize_file(out, dest, "q4_0")


def test_a_merged_adapter_in_halves(folder, dest, tmp_path):
    source, name = checkpoint(folder), "model.layers.1.self_attn.q_proj"
    shapes = {f"{name}.lora_A.weight": (4, WIDTH), f"{name}.lora_B.weight": (WIDTH, 4)}
    a, b = adapter(tmp_path / "lora", shapes).values()
    ggmlq.quantize_file(folder, dest, "f16", lora=tmp_path / "lora")
    source[f"{name}.weight"] += 2 * b @ a
    assert_close(load_file(dest), source, 3e-4)
    assert {values.dtype for values in load_file(dest).values()} == {np.dtype(np.float16)}


def test_a_smaller_model_gets_its_config(llama, dest, out, tmp_path):
    report = ggmlq.quantize_file(llama, dest, SMALLER)
    sizes = {
        "num_hidden_layers": 2, "intermediate_size": 48, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 16,
    }  # fmt: skip
    assert config_beside(dest) == config_beside(llama / dest.name) | sizes
    assert "intermediate_size = 48" in "".join(report.notices)
    (dest.parent / "tokenizer.json").write_bytes((llama / "tokenizer.json").read_bytes())
    ggmlq.quantize_file(llama, out, SMALLER)
    assert_close(float_tensors(dest.parent), float_tensors(out))

    from_gguf = ggmlq.quantize_file(out, tmp_path / "other.safetensors", "f32")
    assert all(f"{key} = {size}" in from_gguf.notices[-1] for key, size in sizes.items())
    assert_close(load_file(tmp_path / "other.safetensors"), load_file(dest))


def test_a_config_json_that_would_not_fit_is_refused(llama, dest, out):
    ggmlq.quantize_file(llama, dest, SMALLER)
    dest.unlink()
    ggmlq.quantize_file(llama, out, "f32")
    for source in (llama, out):
        with pytest.raises(ggmlq.GgmlqError, match=r"would not fit.*intermediate_size = 96"):
            ggmlq.quantize_file(source, dest, "f32")
    assert not dest.exists()
    ggmlq.quantize_file(llama, dest, SMALLER)
    assert len(load_file(dest)["model.layers.0.mlp.up_proj.weight"]) == 48


def test_config_json_follows_a_pattern_of_layers(folder, dest):
    build(folder, "gemma3")
    ggmlq.quantize_file(folder, dest, Recipe("f32", keep_layers=[0, 5]))
    assert config_beside(dest)["sliding_window_pattern"] == 2


def test_heads_that_transformers_would_refuse(llama, dest):
    tensors = load_file(llama / dest.name)
    for name in (name for name in tensors if "k_proj" in name or "v_proj" in name):
        tensors[name] = np.tile(tensors[name], (2, 1))
    save_file(tensors, llama / dest.name)
    edit_json(llama / "config.json", num_key_value_heads=4)
    recipe = Recipe("f32", prune=[{"unit": "heads", "keep": 0.75, "score": "l1"}])
    with pytest.raises(ggmlq.GgmlqError, match=r"3 heads do not divide.*shrink = false"):
        ggmlq.quantize_file(llama, dest, recipe)


def test_a_runtimes_own_names_make_no_checkpoint(tmp_path, dest):
    builders.write_gguf(tmp_path / "in.gguf", *builders.transformer("falcon"))
    (tmp_path / "in.bin").write_bytes(builders.legacy_bytes("gptj"))
    for name in ("in.gguf", "in.bin"):
        with pytest.raises(ggmlq.GgmlqError, match="no checkpoint's names are known"):
            ggmlq.quantize_file(tmp_path / name, dest, "f32")


def test_fused_experts_and_a_vision_tower_stay(folder, dest):
    tensors = experts.fused(experts.mixture(folder, "qwen3_moe"))
    tensors = {name.replace("model.", "model.language_model."): t for name, t in tensors.items()}
    tensors |= random_tensors({"model.visual.patch.weight": (8, 32)})
    experts.save(folder, tensors)
    ggmlq.quantize_file(folder, dest, "f32")
    assert_close(load_file(dest), tensors)


def test_a_vision_tower_is_not_copied_without_its_adapter(folder, dest, tmp_path):
    tensors = experts.mixture(folder, "qwen3_moe")
    tensors = {name.replace("model.", "model.language_model."): t for name, t in tensors.items()}
    experts.save(folder, tensors | random_tensors({"model.visual.patch.weight": (8, 32)}))
    module = "model.language_model.layers.0.self_attn.q_proj"
    outputs, inputs = tensors[f"{module}.weight"].shape
    text = {f"{module}.lora_A.weight": (4, inputs), f"{module}.lora_B.weight": (outputs, 4)}
    tower = {
        "model.visual.patch.lora_A.weight": (4, 32),
        "model.visual.patch.lora_B.weight": (8, 4),
    }
    adapter(tmp_path / "a", text | tower)
    with pytest.raises(ggmlq.GgmlqError, match=r"also changes 'model\.visual\.patch'"):
        ggmlq.quantize_file(folder, dest, "f32", lora=tmp_path / "a")
    ggmlq.quantize_file(folder, tmp_path / "text.gguf", "f32", lora=tmp_path / "a")
    a, b = adapter(tmp_path / "a", text).values()
    ggmlq.quantize_file(folder, dest, "f32", lora=tmp_path / "a")
    merged = load_file(dest)[f"{module}.weight"]
    np.testing.assert_allclose(merged, tensors[f"{module}.weight"] + 2 * b @ a, atol=1e-5)


def test_layers_do_not_cross_qwens_window_unsaid(folder, dest):
    def with_biases(tensors):
        weights = {n: t for n, t in tensors.items() if re.search(r"\.[qkv]_proj", n)}
        tensors |= {name.replace("weight", "bias"): t[:, 0].copy() for name, t in weights.items()}

    checkpoint(folder, change=with_biases, use_sliding_window=True, sliding_window=16)
    edit_json(folder / "config.json", model_type="qwen2", max_window_layers=1)
    with pytest.raises(ggmlq.GgmlqError, match="max_window_layers"):
        ggmlq.quantize_file(folder, dest, "f32", prune_layers="0")
    ggmlq.quantize_file(folder, dest, "f32", prune_layers="1")
    assert json.loads((dest.parent / "config.json").read_text())["num_hidden_layers"] == 2


def test_the_config_holds_no_local_path(llama, dest):
    recorded = {"_name_or_path": "/home/anne/base"}
    edit_json(llama / "config.json", **recorded, vision_config=recorded | {"depth": 2})
    ggmlq.quantize_file(llama, dest, "f32")
    written = (dest.parent / "config.json").read_text()
    assert "anne" not in written and json.loads(written)["vision_config"] == {"depth": 2}
    (dest.parent / "config.json").write_bytes((llama / "config.json").read_bytes())
    ggmlq.quantize_file(llama, dest, "f32", force=True)  # the source's own config still fits


def test_a_bare_file_keeps_its_names_and_integers(tmp_path, dest):
    tensors = random_tensors({"a" * 70: (3, 32), "odd": (3,)}) | {"steps": np.arange(3)}
    save_file(tensors | {"scalar": np.ones((), np.float32)}, tmp_path / "in.safetensors")
    report = ggmlq.quantize_file(tmp_path / "in.safetensors", dest, "q8_0", strict=True)
    tensors["a" * 70] = ggmlq.dequantize_array(
        ggmlq.quantize_array(tensors["a" * 70], "q8_0"), "q8_0"
    )
    assert_close(load_file(dest), tensors | {"scalar": 1})
    assert not report.warnings


def test_refusals_and_dry_runs_write_nothing(llama, dest, tmp_path):
    experts.mixture(tmp_path / "oss", "gpt_oss")
    with pytest.raises(ggmlq.GgmlqError, match="cannot be written as safetensors"):
        ggmlq.quantize_file(tmp_path / "oss", dest, "f32")
    with pytest.raises(ggmlq.GgmlqError, match="for GGUF only"):
        ggmlq.quantize_file(llama, dest, "f32", split_max_size="1M")
    with pytest.raises(ggmlq.GgmlqError, match="same file as a source"):
        ggmlq.quantize_file(llama, llama / dest.name, "f32", force=True)
    planned = ggmlq.quantize_file(llama, dest, "q8_0", dry_run=True)
    assert not list(dest.parent.iterdir())
    assert planned.nbytes == ggmlq.quantize_file(llama, dest, "q8_0").nbytes


@pytest.mark.peer
def test_transformers_runs_the_result_as_llama_cpp_runs_the_gguf(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    from testkit import libllama

    neurons = Recipe("q8_0", prune=[{"unit": "neurons", "keep": 0.5, "score": "l1"}])
    cases = {"llama": SMALLER, "gpt2": neurons, "gpt_neox": neurons, "phi3": neurons}
    cases |= {"gemma3": Recipe("f32", keep_layers=[0, 5], prune=SMALLER.prune), "mixtral": "q8_0"}
    tokens, files, expected = [1, 2, 3, 0, 2], [], []
    for case, target in cases.items():
        source, result, gguf = (tmp_path / f"{case}{end}" for end in ("", "-result", ".gguf"))
        build(source, case)
        if case == "mixtral":  # transformers assumes 8
            edit_json(source / "config.json", num_key_value_heads=experts.HEADS)
        result.mkdir()
        ggmlq.quantize_file(source, result / "model.safetensors", target)
        ggmlq.quantize_file(source, gguf, target)
        model, info = AutoModelForCausalLM.from_pretrained(
            result, output_loading_info=True, attn_implementation="eager"
        )
        assert not any(info.values()), (case, info)
        with torch.no_grad():
            expected.append(model(torch.tensor([tokens])).logits[0].numpy())
        files.append(gguf)
    for case, actual, logits in zip(cases, libllama.outputs(files, tokens), expected, strict=True):
        assert libllama.relative_error(actual, logits) < 0.03, case

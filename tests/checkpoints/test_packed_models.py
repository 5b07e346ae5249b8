"""Whole models that are packed: their exact target, and all else that is done with a source."""

import json
import pickle
import sys
from contextlib import closing

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import ggmlq
from ggmlq.inspecting import compare_models
from ggmlq.plan.options import Options
from ggmlq.plan.presets import PRESETS
from ggmlq.plan.recipes import Recipe
from ggmlq.quantizing import new_job
from ggmlq.source import SourceSpec
from testkit import packed
from testkit.checkpoints import (
    WIDTH,
    adapter,
    assert_close,
    checkpoint,
    edit_json,
    random_tensors,
    shard,
    write_json,
)
from testkit.experts import mixture
from testkit.oracles import logit_error, random_model
from testkit.packed import pack_checkpoint
from testkit.support import float_tensors, metadata_of, plan, types_in
from testkit.verifying import assert_verified

Q, O = "blk.0.attn_q.weight", "blk.0.attn_output.weight"  # noqa: E741
EXACT = {
    packed.gptq: "Q4_0",
    packed.awq: "Q4_1",
    packed.compressed_tensors: "Q4_0",
    packed.mlx: "Q4_1",
    packed.nvfp4: "NVFP4",
}


@pytest.fixture
def twin(folder, convert):
    """Packs the checkpoint, and gives what the same weights convert to as floats."""

    def run(tensors, scheme, **options):
        stored, floats = pack_checkpoint(folder, tensors, scheme, **options)
        packed.save(folder, floats)
        expected = convert(folder, **run.options)
        packed.save(folder, stored)
        return expected

    run.options = {}
    return run


def with_scales(tensors):
    """Multiplies as llama.cpp does."""
    for name in [name for name in tensors if name.endswith(".scale")]:
        weight = tensors[name.replace(".scale", ".weight")]
        weight *= tensors.pop(name).reshape(*weight.shape[:-2], 1, 1)
    return tensors


def assert_near(actual, expected, tolerance=3e-4):
    """This allows for float16's rounding of an offset, and for no wrong code."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert np.abs(actual[name] - values).max() <= tolerance, name


@pytest.mark.parametrize("scheme", EXACT)
def test_the_exact_target_changes_no_weight(scheme, folder, twin, convert, out, refused):
    # NVFP4's blocks do not divide the rows of the down projection.
    pattern = r"(q|k|v|o|gate|up)_proj"
    expected = twin(checkpoint(folder), scheme, pattern=pattern)
    assert_close(convert(folder), expected)
    for target in (EXACT[scheme], "copy"):
        report = ggmlq.quantize_file(folder, out, target, force=True)
        assert types_in(report)[Q] == EXACT[scheme] and not report.warnings
        assert types_in(report)["token_embd.weight"] == "F32"
        assert metadata_of(out)["general.file_type"] == PRESETS[EXACT[scheme]].number
        assert any("The file is exact" in notice for notice in report.notices)
        assert_near(with_scales(float_tensors(out)), expected)
    with closing(SourceSpec(str(folder)).open()) as a, closing(SourceSpec(str(out)).open()) as b:
        assert compare_models(a, b, 1).relative_rmse < 1e-3
    for target in ("q8_0", "q4_k_m", "9bpw"):
        refused(f"The target {EXACT[scheme]} keeps its own codes", folder, target)
    assert_near(convert(folder, "q8_0", allow_requantize=True), expected, 4e-3)


def test_what_the_packing_spared_is_quantized_on_request(folder, refused):
    pack_checkpoint(folder, checkpoint(folder), packed.gptq)
    report = plan(folder, "q4_0", token_embedding_type="q8_0")
    assert types_in(report)["token_embd.weight"] == "Q8_0"
    assert any("Rounded to Q8_0: token_embd.weight" in notice for notice in report.notices)
    assert types_in(plan(folder, "q4_0", pure=True))["token_embd.weight"] == "Q4_0"
    refused("unless a rule gives another type", folder, "q4_0", tensor_type={"attn_q": "q5_0"})


@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [
        ("qwen3_moe", packed.gptq),
        ("mixtral", packed.nvfp4),
        ("deepseek_v3", packed.compressed_tensors),
        ("qwen3_5_moe_text", packed.awq),
    ],
)
def test_experts_and_rearranged_matrices(model_type, scheme, folder, twin, out):
    expected = twin(mixture(folder, model_type, layers=2), scheme)
    report = ggmlq.quantize_file(folder, out, EXACT[scheme], force=True)
    types = types_in(report)
    assert types["blk.1.ffn_up_exps.weight"] == EXACT[scheme]
    # DeepSeek's keys are transposed, and NVFP4's blocks do not divide rows of 96.
    off_grid = {"deepseek_v3": {"attn_k_b"}, "mixtral": {"ffn_down_exps"}}.get(model_type, set())
    assert {name.split(".")[2] for name in types if types[name] == "F16"} == off_grid
    assert any("Rounded to F16" in notice for notice in report.notices) == bool(off_grid)
    assert_near(with_scales(float_tensors(out)), expected)


def test_nvfp4_needs_a_runtime_that_applies_its_second_scale(folder, refused):
    pack_checkpoint(folder, mixture(folder, "deepseek_v3", layers=2), packed.nvfp4)
    refused("No quantized type has its grid", folder, "nvfp4")


def test_a_packed_embedding_may_be_tied(folder, twin, convert, refused):
    expected = twin(checkpoint(folder, vocab_size=8, change=few_tokens), packed.mlx, pattern=".")
    assert types_in(plan(folder, "q4_1"))["token_embd.weight"] == "Q4_1"
    assert_close(convert(folder, "q4_1"), expected)
    edit_json(folder / "config.json", rope_traditional=True)
    refused("rope_traditional", folder, "q4_1")


def few_tokens(tensors):
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:8]


def test_mlxs_own_names_and_forms(folder, convert):
    tensors = mixture(folder, "qwen3_5_moe_text", layers=2)
    theirs = {}
    for name, values in tensors.items():
        if ".experts.0." in name:
            stack = np.stack(
                [tensors[name.replace("experts.0.", f"experts.{n}.")] for n in range(4)]
            )
            theirs[name.replace("experts.0", "switch_mlp")] = stack
        elif ".experts." not in name:
            theirs[name] = values
    stored, floats = pack_checkpoint(folder, theirs, packed.mlx, pattern="switch_mlp")
    packed.save(folder, {n.replace("switch_mlp", "experts"): x for n, x in floats.items()})
    expected = convert(folder)
    for name, values in stored.items():
        if "conv1d" in name:
            stored[name] = values.swapaxes(1, 2)
        elif "norm" in name and "linear_attn" not in name:
            stored[name] = values + 1
    packed.save(folder, stored)
    assert_near(convert(folder, "q4_1"), expected, 1e-6)

    # The text model decides, whatever wraps it. A prediction head's norms may be in either form.
    text = json.loads((folder / "config.json").read_text())
    wrapper = {"model_type": "minicpmv4_6", "quantization": text.pop("quantization")}
    write_json(folder / "config.json", wrapper | {"text_config": text})
    stored["mtp.norm.weight"] = stored["model.norm.weight"]
    packed.save(folder, {f"language_model.{name}": values for name, values in stored.items()})
    assert_near(convert(folder, "q4_1"), expected, 1e-6)
    assert any("prediction head is left out" in x for x in plan(folder, "q4_1").notices)


@pytest.mark.parametrize(
    ("model_type", "theirs", "original"),
    [
        ("mixtral", "a.block_sparse_moe.switch_mlp.up_proj", "a.block_sparse_moe.experts.0.w3"),
        ("nemotron_h", "a.mixer.switch_mlp.fc1", "a.mixer.experts.0.up_proj"),
        ("nemotron_h", "a.mixer.switch_mlp.fc2", "a.mixer.experts.0.down_proj"),
        ("lfm2_moe", "a.feed_forward.gate_proj", "a.feed_forward.w1"),
    ],
)
def test_what_mlx_renames_gets_its_name_back(model_type, theirs, original, folder, convert):
    folder.mkdir()
    write_json(folder / "config.json", {"model_type": model_type})
    shape = (1, 8, 32) if "switch_mlp" in theirs else (8, 32)
    pack_checkpoint(folder, {f"{theirs}.weight": np.empty(shape)}, packed.mlx, pattern=".")
    assert list(convert(folder, arch="test")) == [f"{original}.weight"]


def test_mlxs_norms_that_may_be_in_either_form_are_refused(folder, refused):
    folder.mkdir()
    write_json(folder / "config.json", {"model_type": "qwen4_exp"})
    tensors = random_tensors({"a_proj.weight": (8, 32), "a.conv1d.weight": (8, 4, 1)})
    pack_checkpoint(folder, tensors, packed.mlx)
    refused("add 1 to this model's norms", folder, "f32", arch="test")


def test_gpt2s_layers_are_packed_as_linear_ones(folder, convert):
    tensors = checkpoint(folder, "gpt2")
    turned = {name: x.T if ".c_" in name else x for name, x in tensors.items()}
    _, floats = pack_checkpoint(folder, turned, packed.gptq, pattern=r"\.c_")
    found = convert(folder)
    assert np.array_equal(found[O], floats["h.0.attn.c_proj.weight"])


def test_autogptqs_biases_of_zeros_are_left_out(folder, convert, refused):
    stored, _ = pack_checkpoint(folder, checkpoint(folder), packed.gptq)
    expected, bias = convert(folder), "model.layers.0.self_attn.o_proj.bias"
    shard(folder, {n: x.copy(order="C") for n, x in stored.items()} | {bias: np.zeros(WIDTH, "f2")})
    assert_close(convert(folder), expected)
    packed.save(folder, stored | {bias: np.ones(WIDTH, "f2")})
    refused("o_proj.bias", folder, "f32")


@pytest.mark.parametrize("scheme", [packed.gptq, packed.nvfp4, packed.nf4])
def test_an_adapter_is_merged_into_the_true_weights(scheme, folder, twin, convert, tmp_path):
    module, lora = "model.layers.0.self_attn.q_proj", tmp_path / "lora"
    adapter(lora, {f"{module}.lora_A.weight": (4, WIDTH), f"{module}.lora_B.weight": (WIDTH, 4)})
    twin.options = {"lora": lora}
    expected = twin(checkpoint(folder), scheme)
    assert_close(convert(folder, lora=lora), expected)
    if scheme in EXACT:
        types = types_in(plan(folder, EXACT[scheme], lora=lora))
        assert (types[Q], types[O]) == ("F16", EXACT[scheme])
        assert_near(with_scales(convert(folder, EXACT[scheme], lora=lora)), expected)
        exact = tmp_path / "exact.gguf"
        ggmlq.quantize_file(folder, exact, EXACT[scheme])
        merged = convert(exact, lora=lora, allow_requantize=True)
        assert_near(with_scales(merged), expected)


def test_layers_are_dropped_with_their_scales(folder, twin, convert):
    twin.options = {"prune_layers": [0]}
    expected = twin(checkpoint(folder), packed.nvfp4)
    assert_near(with_scales(convert(folder, "nvfp4", prune_layers=[0])), expected)


def test_another_process_can_follow_the_plan(folder):
    pack_checkpoint(folder, checkpoint(folder), packed.nvfp4)
    with new_job(SourceSpec(str(folder)), Options()) as job:
        sent = pickle.loads(pickle.dumps(job.plan(Recipe("nvfp4"), "")))
    with sent.inputs.open() as inputs:
        sent.check_inputs(inputs)
        assert "blk.0.attn_q.scale" in {tensor.name for tensor in inputs.model.tensors}


def test_a_saved_recipe_gives_the_same_file(folder, out, tmp_path):
    pack_checkpoint(folder, checkpoint(folder), packed.nvfp4)
    ggmlq.quantize_file(folder, out, "nvfp4", save_recipe=tmp_path / "recipe.toml")
    ggmlq.quantize_file(folder, tmp_path / "again.gguf", tmp_path / "recipe.toml")
    assert (tmp_path / "again.gguf").read_bytes() == out.read_bytes()


@pytest.mark.parametrize("scheme", [packed.awq, packed.mlx, packed.nf4])
def test_a_packed_model_becomes_a_float_checkpoint(scheme, folder, tmp_path):
    _, floats = pack_checkpoint(folder, checkpoint(folder), scheme)
    (tmp_path / "plain").mkdir()
    ggmlq.quantize_file(folder, tmp_path / "plain" / "model.safetensors", "f32")
    assert_close(load_file(tmp_path / "plain" / "model.safetensors"), floats)
    assert "quantization" not in (tmp_path / "plain" / "config.json").read_text()


@pytest.mark.parametrize("scheme", [packed.gptq, packed.awq])
def test_a_matrix_of_many_pieces(scheme, folder, convert):
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    _, floats = pack_checkpoint(folder, {"a_proj.weight": np.empty((1304, 864))}, scheme)
    assert_close(convert(folder, arch="test"), floats)
    assert_near(convert(folder, EXACT[scheme], arch="test"), floats)


def test_a_gguf_file_of_fp8_is_scaled(tmp_path, convert):
    shapes = {"blk.0.attn_q": (8, 32), "blk.0.ffn_up_exps": (3, 8, 32)}
    writer, expected = gguf.GGUFWriter(tmp_path / "fp8.gguf", "llama"), {}
    for name, values in random_tensors(shapes).items():
        codes = (values * 100).astype(ml_dtypes.float8_e4m3fn)
        scales = np.arange(2, 5 if codes.ndim == 3 else 3, dtype=np.float32)
        writer.add_tensor(f"{name}.weight", codes.view(np.int8), raw_dtype=43)
        writer.add_tensor(f"{name}.scale", scales)
        writer.add_tensor(f"{name}.input_scale", scales)
        expected[f"{name}.weight"] = np.float32(codes) * scales.reshape(*codes.shape[:-2], 1, 1)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    assert_close(convert(tmp_path / "fp8.gguf"), expected)
    assert set(types_in(plan(tmp_path / "fp8.gguf", "q8_0")).values()) == {"Q8_0"}


def test_a_release_leads_with_the_exact_file(folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    pack_checkpoint(folder, mixture(folder, "qwen3_moe", layers=1), packed.gptq)
    report = ggmlq.release_model(folder, tmp_path / "exact", threads=1)
    assert [file.target for file in report.files] == ["Q4_0"]
    assert "the source's own codes" in (tmp_path / "exact" / "README.md").read_text()
    more = ggmlq.release_model(folder, tmp_path / "more", threads=1, allow_requantize=True)
    first, *others = more.files
    assert first.target == more.recommended == "Q4_0" and first.nbytes == report.files[0].nbytes
    assert others and all(file.nbytes < first.nbytes for file in others)


def test_a_release_without_an_exact_file_needs_permission(folder, tmp_path):
    pack_checkpoint(folder, checkpoint(folder), packed.nf4)
    with pytest.raises(ggmlq.GgmlqError, match=r"packed as bitsandbytes' NF4.*allow_requantize"):
        ggmlq.release_model(folder, tmp_path / "release")


@pytest.mark.peer
@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("llama", packed.gptq), ("qwen3", packed.nvfp4), ("mixtral", packed.nvfp4)],
)
def test_the_exact_file_runs_in_both_builds(model_type, scheme, folder, out):
    import transformers

    random_model(folder, model_type, head_dim=16)
    tensors = load_file(folder / "model.safetensors")
    stored, floats = packed.packed(tensors, scheme, pattern=r"_proj|\.w[123]\.")
    packed.save(folder, stored)
    edit_json(folder / "config.json", **packed.config_of(scheme))
    ggmlq.quantize_file(folder, out, EXACT[scheme])
    assert_verified(folder, out)
    edit_json(folder / "config.json", quantization_config=None)
    packed.save(folder, floats)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    # llama.cpp rounds the activations to 8 bits. A scale that it ignored would give 1 or more.
    assert logit_error(out, model) < 0.2

"""The families with recurrent layers: their settings, the way back, adapters and layer edits."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import ggmlq
from ggmlq import Recipe
from testkit import decoders, hybrids
from testkit.builders import write_gguf, write_imatrix
from testkit.checkpoints import adapter, assert_close, write_json
from testkit.hybrids import CONFIGS, build, checkpoint, save
from testkit.support import float_tensors, metadata_of, plan, types_in

REVERSIBLE = [case for case in CONFIGS if case != "qwen4_exp"]
NGRAMS = "model.layers.1.ple.ple_embedding"


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"full_attn_idxs": None}, "needs both"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention"] * 2}, "layer_types"),
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "encoder"),
        ("lfm2", {"rope_scaling": {"rope_type": "llama3"}}, "only linear, yarn"),
        ("lfm2_moe", {"routed_scaling_factor": 2.5}, "routed_scaling_factor"),
        ("lfm2_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("granite-h", {"mamba_expand": 4}, "mamba_expand"),
        ("granite-h", {"mamba_proj_bias": True}, "mamba_proj_bias"),
        ("granite-h", {"time_step_limit": [0, 0.1]}, "time_step_limit"),
        ("nemotron_h", {"mamba_dt_limit": [0.001, 100]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"hybrid_override_pattern": "M-*ME"}, "not both"),
        ("nemotron_h", {"hybrid_override_pattern": "M-*M?"}, "hybrid_override_pattern"),
        ("nemotron_h", {"hybrid_override_pattern": "M*-M-"}, "does not belong"),
        ("nemotron_h", {"n_groups": 5}, "n_groups"),
        ("qwen3_next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen4_exp", {"output_gate_type": None}, "output_gate_type"),
        ("qwen4_exp", {"ple_layer_ids": [1, 2]}, "ple_layer_ids"),
        ("qwen4_exp", {"ple_layer_ids": []}, "ple"),
        ("qwen4_exp", {"indexer_budget": 18}, "indexer_budget"),
    ],
)
def test_settings_that_llama_cpp_would_not_follow_are_refused(
    folder, refused, case, changes, words
):
    config, tensors = build(case)
    refused(words, save(folder, config | changes, tensors))


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        ("ngram_embedding.shard_3.weight", "shard 3"),
        ("ngram_embedding.shard_11.weight", "do not fit the 385 rows"),
        ("layer_multipliers", "layer_multipliers"),
    ],
)
def test_incomplete_ngrams_are_refused(folder, refused, lost, words):
    config, tensors = build("qwen4_exp")
    del tensors[f"{NGRAMS}.{lost}"]
    refused(words, save(folder, config, tensors))


def test_ngrams_are_hashed_as_the_text_model_of_a_multimodal_checkpoint_says(folder, convert, out):
    config, tensors = build("qwen4_exp", eos_token_id=[3, 2])
    whole = {"model_type": "qwen4_exp", "text_config": config, "image_token_id": 7}
    wrapped = {name.replace("model.", "model.language_model."): x for name, x in tensors.items()}
    convert(save(folder, whole | {"eos_token_id": 1}, wrapped))
    keys = ("eos_token_id", "image_token_id", "layer_multipliers")
    stated = [metadata_of(out)[f"qwen4exp.ple.{key}"] for key in keys]
    assert stated == [3, 7, tensors[f"{NGRAMS}.layer_multipliers"].tolist()]


@pytest.mark.parametrize("case", ["qwen3_next", "nemotron_h-moe"])
def test_a_prediction_head_that_older_builds_reject_is_left_out(tmp_path, convert, case):
    with_head = convert(checkpoint(tmp_path / "with", case, with_head=True))
    assert_close(with_head, convert(checkpoint(tmp_path / "without", case)))


@pytest.mark.parametrize("case", ["lfm2_moe", "granite-h-moe", "qwen4_exp"])
def test_what_llama_cpp_applies_by_element_stays_float32(folder, case):
    config, tensors = build(case)
    halves = {n: x.astype(np.float16) if x.dtype.kind == "f" else x for n, x in tensors.items()}
    types = types_in(plan(save(folder, config, halves), "q4_0"))
    endings = ("conv1d.weight", "conv.conv.weight", "norm.weight", "ssm_a", "ssm_d", "inp.weight")
    assert {qtype for name, qtype in types.items() if name.endswith(endings)} == {"F32"}


@pytest.mark.parametrize("case", REVERSIBLE)
def test_a_gguf_file_goes_back_to_the_published_tensors(folder, convert, out, case):
    config, tensors = build(case)
    convert(save(folder, config, tensors))
    ggmlq.quantize_file(out, back := out.with_suffix(".safetensors"), "f32", threads=1)
    assert_close(load_file(back), tensors, 1e-6)


def test_ngrams_do_not_go_back(folder, tmp_path):
    with pytest.raises(ggmlq.GgmlqError, match="n-gram embeddings"):
        ggmlq.quantize_file(checkpoint(folder, "qwen4_exp"), tmp_path / "x.safetensors", "f32")


def adapted(folder, tensors):
    """Writes an adapter for every plain matrix of the layers. Returns the merged tensors."""
    shapes, names = {}, [n for n, x in tensors.items() if ".layers." in n and x.ndim == 2]
    names = [name.removesuffix(".weight") for name in names if "shard_" not in name]
    for name in names:
        rows, columns = tensors[f"{name}.weight"].shape
        shapes |= {f"{name}.lora_A.weight": (4, columns), f"{name}.lora_B.weight": (rows, 4)}
    factors, merged = adapter(folder, shapes), dict(tensors)
    for name in names:
        change = 2 * factors[f"{name}.lora_B.weight"] @ factors[f"{name}.lora_A.weight"]
        merged[f"{name}.weight"] = tensors[f"{name}.weight"] + change
    return merged


@pytest.mark.parametrize(
    "case", ["lfm2_moe", "granite-h-moe", "nemotron_h-latent", "qwen3_next", "qwen4_exp"]
)
def test_adapters_merge_into_a_checkpoint_and_into_its_file(tmp_path, folder, convert, out, case):
    config, tensors = build(case)
    lora = tmp_path / "adapter"
    expected = convert(save(tmp_path / "merged", config, adapted(lora, tensors)))
    assert_close(convert(save(folder, config, tensors), lora=lora), expected, 1e-5)
    convert(folder)
    assert_close(convert(out.rename(tmp_path / "base.gguf"), lora=lora), expected, 1e-5)


def test_an_adapter_file_that_llama_cpp_would_partly_ignore_is_refused(folder, refused):
    module = "backbone.layers.1.mixer.fc1_latent_proj"
    adapter(folder, {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (32, 4)})
    write_json(folder / "config.json", build("nemotron_h-latent")[0])
    refused("ffn_latent_down.*Merge it instead", folder, "f16")


@pytest.mark.parametrize("case", ["lfm2", "lfm2_moe", "granite-h", "nemotron_h"])
def test_a_pruned_checkpoint_describes_itself(tmp_path, folder, convert, out, case):
    neurons = [{"unit": "neurons", "keep": 2 / 3, "score": "l1"}]
    recipe = Recipe("f32", keep_layers=[1, 2, 3], prune=[] if "moe" in case else neurons)
    expected, metadata = convert(checkpoint(folder, case), recipe), metadata_of(out)
    (pruned := tmp_path / "pruned").mkdir()
    ggmlq.quantize_file(folder, pruned / "model.safetensors", recipe, threads=1)
    shutil.copy(folder / "tokenizer.json", pruned)
    assert_close(convert(pruned), expected, 1e-6)
    own = [key for key in metadata if not key.startswith("general.")]
    assert [metadata_of(out)[key] for key in own] == [metadata[key] for key in own]
    assert json.loads((pruned / "config.json").read_text())["num_hidden_layers"] == 3


@pytest.mark.parametrize(
    ("case", "layers", "words"),
    [
        ("lfm2", "1,3", "one with attention, such as 1"),
        ("nemotron_h", "2", "one with attention, such as 2"),
        ("granite-h", "0,2,3", "one with a recurrent state, such as 0"),
        ("qwen3_next", "0", "by its number"),
        ("qwen4_exp", "1", "n-grams"),
    ],
)
def test_layers_that_llama_cpp_needs_are_not_dropped(folder, refused, case, layers, words):
    refused(words, checkpoint(folder, case), prune_layers=layers)


def test_zeroing_heads_leaves_the_recurrent_layers(folder, convert):
    whole = convert(checkpoint(folder, "lfm2"))
    pruned = convert(folder, Recipe("f32", prune=[{"unit": "heads", "keep": 0.5, "score": "l1"}]))
    changed = {name for name in whole if not np.array_equal(whole[name], pruned[name])}
    assert changed == {"blk.1.attn_output.weight", "blk.3.attn_output.weight"}


def test_the_layer_of_ngrams_is_renumbered(folder, convert, out):
    convert(checkpoint(folder, "qwen4_exp"), prune_layers="0")
    metadata = metadata_of(out)
    assert metadata["qwen4exp.ple.layers"] == [0]
    assert metadata["qwen4exp.attention.compress_ratios"] == [0, 0, 4]
    assert metadata["qwen4exp.ple.head_vocab_sizes"] == hybrids.NGRAM_SIZES


@pytest.fixture
def joined(tmp_path, folder, convert, out):
    """Qwen3.5 as llama.cpp's converter now writes it. `out` has the parts."""
    tensors = convert(decoders.save(folder, *decoders.build("qwen3_5")))
    metadata = {k: v for k, v in metadata_of(out).items() if not isinstance(v, list)}
    wholes = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    for layer in range(metadata["qwen35.block_count"]):
        for whole, parts in wholes.items() if f"blk.{layer}.ssm_a" in tensors else ():
            halves = [tensors.pop(f"blk.{layer}.{part}.weight") for part in parts]
            tensors[f"blk.{layer}.{whole}.weight"] = np.concatenate(halves)
    return write_gguf(tmp_path / "joined.gguf", tensors, metadata)


def test_a_joined_matrix_gets_the_type_of_the_values(joined, out):
    whole, parts = (types_in(plan(path, "q4_k_m")) for path in (joined, out))
    for name in (name for name in parts if "attn_qkv" in name):
        assert whole[name.replace("qkv", "qkv_gate")] == parts[name]
    assert len({qtype for name, qtype in whole.items() if "qkv_gate" in name}) == 2


def test_joined_matrices_take_adapters_and_go_back(tmp_path, folder, joined, convert):
    tensors, lora = load_file(folder / "model.safetensors"), tmp_path / "adapter"
    adapted(lora, tensors)
    assert_close(convert(joined, lora=lora), convert(folder, lora=lora), 1e-5)
    ggmlq.quantize_file(joined, back := tmp_path / "back.safetensors", "f32", threads=1)
    assert_close(load_file(back), tensors, 1e-6)


def test_an_imatrix_of_either_form_serves_the_other(tmp_path, joined, out):
    importance = np.random.default_rng(0).lognormal(0, 2, hybrids.WIDTH).astype(np.float32)

    def quantized(source, entry):
        imatrix = write_imatrix(tmp_path / "imatrix", {f"blk.0.{entry}.weight": importance})
        dest = tmp_path / "quantized.gguf"
        ggmlq.quantize_file(source, dest, "q4_0", imatrix=imatrix, threads=1, force=True)
        return float_tensors(dest)

    assert_close(quantized(joined, "attn_qkv"), whole := quantized(joined, "attn_qkv_gate"))
    parts = quantized(out, "attn_qkv_gate")
    together = np.concatenate([parts[f"blk.0.attn_{part}.weight"] for part in ("qkv", "gate")])
    np.testing.assert_array_equal(together, whole["blk.0.attn_qkv_gate.weight"])

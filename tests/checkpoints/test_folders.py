"""Checkpoint folders: what is written, what is refused, and what memory it takes."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from ggmlq.kernels.pieces import Piece, pieces
from ggmlq.model import views
from testkit.checkpoints import (
    BYTE_LEVEL,
    LAYOUTS,
    assert_close,
    checkpoint,
    edit_json,
    framed,
    random_tensors,
    shard,
    write_json,
)
from testkit.support import float_tensors, metadata_of


def test_llama_interleaves_each_heads_rows(folder, convert):
    source, written = checkpoint(folder), convert(folder)
    for part, heads in (("q", 4), ("k", 2)):
        halves = source[f"model.layers.1.self_attn.{part}_proj.weight"].reshape(heads, 2, 8, 64)
        expected = halves.swapaxes(1, 2).reshape(-1, 64)
        assert np.array_equal(written[f"blk.1.attn_{part}.weight"], expected)
    assert "output.weight" not in written


def test_gpt2_is_transposed_and_loses_its_masks(folder, convert):
    mask = {"h.0.attn.bias": np.ones((1, 1, 32, 32), bool)}
    source, written = checkpoint(folder, "gpt2", lambda t: t.update(mask)), convert(folder)
    assert np.array_equal(written["blk.2.attn_output.weight"], source["h.2.attn.c_proj.weight"].T)
    assert len(written) == len(source) - 1


def test_small_opt_weights_quantize_as_well_after_their_scaling(folder, out):
    name = "model.decoder.layers.0.fc2.weight"

    def shrink(tensors):
        tensors[name] *= 0.05

    weights = checkpoint(folder, "opt", shrink)[name]
    report = ggmlq.quantize_file(folder, out, "q8_0")
    error = ggmlq.dequantize_array(ggmlq.quantize_array(weights, "q8_0"), "q8_0") - weights
    [down] = (tensor for tensor in report.tensors if tensor.name == "blk.0.ffn_down.weight")
    assert down.relative_rmse < 1.1 * np.linalg.norm(error) / np.linalg.norm(weights)


@pytest.mark.parametrize("model_type", LAYOUTS)
@pytest.mark.parametrize("target", ["q4_k_m", "q8_0", "iq4_nl", "9bpw"])
def test_one_step_equals_two(model_type, target, folder, tmp_path, out):
    checkpoint(folder, model_type)
    floats, second = tmp_path / "floats.gguf", tmp_path / "second.gguf"
    ggmlq.quantize_file(folder, floats, "f32")
    ggmlq.quantize_file(floats, second, target, threads=1)
    ggmlq.quantize_file(folder, out, target, threads=3)
    assert out.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("band_bytes", [1, 7000, 1 << 20])
@pytest.mark.parametrize("shape", [(300, 70), (3, 9000), (9000, 3)])
def test_views_give_any_piece(band_bytes, shape, monkeypatch):
    monkeypatch.setattr(views, "_BAND_BYTES", band_bytes * (1 if shape[1] < 100 else 50))
    x = random_tensors({"x": shape})["x"]
    tensor = views.constant("x", x)
    flipped = views.transposed(tensor)
    both = views.stacked([flipped, views.sliced(flipped, 1, 3)])
    expected = np.concatenate([x.T, x.T[1:3]]).ravel()
    for start, size in [(0, both.size), (5, 1), (x.size - 7, 11), (1234, 4321)]:
        assert np.array_equal(both.read_floats(Piece(start, size)), expected[start:][:size])
    assert views.transposed(flipped).read is tensor.read


def test_a_transpose_holds_a_few_bands_however_large_the_tensor(tmp_path):
    shape, size = [4096, 8192], 4096 * 8192 * 4
    header = {"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}
    path = framed(tmp_path / "large.safetensors", json.dumps(header).encode())
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + size)
    with ggmlq.open_model(path) as model:
        flipped = views.transposed(model.tensors[0]._tensor)
        tracemalloc.start()
        try:
            assert sum(flipped.read(piece).size for piece in pieces(flipped.shape)) == size
            assert tracemalloc.get_traced_memory()[1] < 48 << 20
        finally:
            tracemalloc.stop()


def test_shards_and_editors_encodings_change_nothing(folder, tmp_path, out):
    tensors = checkpoint(folder)
    ggmlq.quantize_file(folder, tmp_path / "whole.gguf", "q8_0")
    index = shard(folder, tensors)
    for path, encoding in ((index, "utf-8-sig"), (folder / "config.json", "utf-16")):
        text = json.dumps(json.loads(path.read_text()), indent=1)
        path.write_text(text, encoding, newline="\r\n")
    ggmlq.quantize_file(folder, out, "q8_0")
    assert out.read_bytes() == (tmp_path / "whole.gguf").read_bytes()
    assert_close(float_tensors(index), tensors)


def test_bad_shards(folder, refused):
    index = shard(folder, checkpoint(folder))
    weight_map = json.loads(index.read_text())["weight_map"]
    for outside in ("../other.safetensors", "/other.safetensors", "C:\\other.safetensors"):
        edit_json(index, weight_map=weight_map | {"x": outside})
        refused("not a file inside the folder", folder)
    edit_json(index, weight_map=weight_map | {"x": "model-00001-of-00003.safetensors"})
    refused("'x' is not in model-00001", folder)
    (folder / "model-00002-of-00003.safetensors").unlink()
    refused("model-00002-of-00003.safetensors is missing", folder)
    index.unlink()
    refused("no model.safetensors.index.json", folder)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_no_file_that_is_read_is_overwritten(name, llama):
    before = (llama / name).read_bytes()
    with pytest.raises(ggmlq.GgmlqError):
        ggmlq.quantize_file(llama, llama / name, "q8_0")
    assert (llama / name).read_bytes() == before


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model_type": "mamba"}, '"mamba". Run .*convert_hf_to_gguf.py.*$'),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size must be a number"),
        ({"num_attention_heads": 0}, "whole number from 1"),
        ({"num_attention_heads": 5}, "head_dim .* whole number"),
        ({"num_key_value_heads": 4}, r"k_proj.* gives shape \(32, 64\)"),
        ({"num_hidden_layers": 2}, "past the last layer"),
        ({"num_hidden_layers": 4}, "layers.3.* is missing"),
        ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ({"attention_bias": True}, "q_proj.bias' is missing"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_bad_configs(settings, words, folder, refused):
    checkpoint(folder)
    edit_json(folder / "config.json", **settings)
    refused(words, folder)


def test_opt_350m_is_refused(folder, refused):
    checkpoint(folder, "opt", do_layer_norm_before=False)
    refused("do_layer_norm_before is false", folder)


def test_an_unknown_tensor_is_named(folder, refused):
    checkpoint(folder, change=lambda t: t.update({"model.norm.gain": np.ones(64, np.float32)}))
    refused(r"'model.norm.gain' matches no rule.*Closest: model\.norm\.weight", folder)


def test_a_tied_output_is_dropped_only_if_it_is_a_copy(folder, convert):
    embedding = "model.embed_tokens.weight"
    checkpoint(folder, change=lambda t: t.update({"lm_head.weight": t[embedding].copy()}))
    expected = convert(folder)
    assert "output.weight" not in expected
    checkpoint(folder, change=lambda t: t.update({"lm_head.weight": t.pop(embedding)}))
    assert_close(convert(folder), expected)
    checkpoint(folder, change=lambda t: t.update({"lm_head.weight": -t[embedding]}))
    assert np.array_equal(convert(folder)["output.weight"], -expected["token_embd.weight"])


def test_both_spellings_of_rope_settings(folder, convert, out):
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 64
    checkpoint(folder, rope_theta=500000, rope_scaling=scaling)
    divisors, older = convert(folder)["rope_freqs.weight"], out.read_bytes()
    assert (divisors[0], divisors[-1]) == (1, 8)
    checkpoint(folder, rope_parameters=scaling | {"rope_theta": 500000.0})
    convert(folder)
    assert out.read_bytes() == older


def test_special_tokens_padding_and_templates(llama):
    templates = [{"name": "default", "template": "A"}, {"name": "tool use", "template": "B"}]
    options = {"eos_token": {"content": "<end>"}, "chat_template": templates}
    write_json(llama / "tokenizer_config.json", options)
    edit_json(llama / "config.json", eos_token_id=1, bos_token_id=[2, 3])
    keys = {key.removeprefix("tokenizer."): value for key, value in metadata_of(llama).items()}
    assert keys["ggml.tokens"][3:6] == ["Ġ", "<end>", "[PAD5]"]
    assert keys["ggml.token_type"] == [1] * 4 + [3] + [5] * 295
    assert (keys["ggml.eos_token_id"], keys["ggml.bos_token_id"]) == (4, 2)
    assert (keys["chat_template"], keys["chat_template.tool_use"]) == ("A", "B")
    assert keys["ggml.merges"] == ["a b"]
    (llama / "chat_template.jinja").write_text("C")
    assert metadata_of(llama)["tokenizer.chat_template"] == "C"


@pytest.mark.parametrize(
    "change",
    [
        {"pre_tokenizer": {"type": "Whitespace"}},
        {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}},
        {"normalizer": {"type": "Lowercase"}},
    ],
)
def test_an_unknown_pre_tokenizer_needs_the_flag(change, llama, refused, convert, out):
    edit_json(llama / "tokenizer.json", **change)
    refused("pre_tokenizer=NAME", llama)
    assert_close(convert(llama, pre_tokenizer="falcon"), float_tensors(llama))
    assert metadata_of(out)["tokenizer.ggml.pre"] == "falcon"


def test_vocab_and_merges_files_as_opt_has_them(folder, refused):
    checkpoint(folder, "opt")
    (folder / "tokenizer.json").unlink()
    refused("has no tokenizer.json", folder)
    write_json(folder / "vocab.json", {"</s>": 0, "a": 1, "b": 2, "ab": 3})
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    write_json(folder / "tokenizer_config.json", {"add_bos_token": True, "bos_token": "</s>"})
    keys = {
        key.removeprefix("tokenizer.ggml."): value for key, value in metadata_of(folder).items()
    }
    assert (keys["pre"], keys["merges"], keys["add_bos_token"]) == ("gpt-2", ["a b"], True)
    assert keys["token_type"][:2] == [3, 1]
    edit_json(folder / "tokenizer_config.json", tokenizer_class="OtherTokenizer")
    refused("pre_tokenizer=NAME", folder)


def test_tokens_that_llama_cpp_would_not_load(llama, refused):
    edit_json(llama / "tokenizer.json", added_tokens=[{"id": 1 << 22, "content": "x"}])
    refused("numbered 4194304, and the limit", llama)
    edit_json(llama / "tokenizer.json", added_tokens=[{"id": 9, "content": "a"}])
    refused("'a' has two numbers", llama)


def test_an_unsupported_architecture_can_be_read_or_taken_bare(folder, convert, refused):
    tensors = checkpoint(folder)
    edit_json(folder / "config.json", model_type="mamba")
    assert_close(float_tensors(folder), tensors)
    assert_close(convert(folder, arch="mine"), tensors)
    refused("arch= takes a name", folder, arch="")


def test_options_are_refused_where_they_do_not_apply(llama, convert, out, refused, tmp_path):
    refused("llama.cpp would not load this file.*folder without it", llama, arch="llama")
    save_file(random_tensors({"w": (2, 32)}), tmp_path / "w.safetensors")
    refused("pre_tokenizer= does not apply", tmp_path / "w.safetensors", pre_tokenizer="gpt-2")
    convert(llama)
    for option in ("arch", "pre_tokenizer", "mapping"):
        refused("does not apply.* already converted", out, **{option: "x"})


def test_other_sources_do_not_load_the_checkpoint_code(llama, convert, out):
    convert(llama)
    script = (
        "import sys, ggmlq; ggmlq.quantize_file(sys.argv[1], None, 'q8_0', dry_run=True);"
        "print('ggmlq.checkpoints.mapper' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, out], capture_output=True, text=True)
    assert done.stdout.strip() == "False"

"""sentence-transformers' modules are written where llama.cpp reads them, or refused."""

import numpy as np
import pytest

import ggmlq
from testkit.checkpoints import TOKENS, WIDTH, checkpoint, edit_json, write_json
from testkit.decoders import FULL, build, save
from testkit.encoders import add_dense_modules, add_modules, bert_checkpoint, qwen3_checkpoint
from testkit.support import metadata_of

SETTINGS = "config_sentence_transformers.json"


def causal_gemma(folder):
    save(folder, *build("gemma3"))


def embedding_gemma(folder, **settings):
    save(folder, *build("gemma3", use_bidirectional_attention=True, **settings))


@pytest.mark.parametrize(
    ("pooling", "number"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, 1),
        ({"pooling_mode_cls_token": True}, 2),
        ({"pooling_mode_lasttoken": True}, 3),
        ({"pooling_mode": "lasttoken", "include_prompt": False}, 3),
        ({"pooling_mode": ["cls"]}, 2),
    ],
)
def test_pooling_of_any_family_which_then_needs_no_output(pooling, number, folder, out):
    checkpoint(folder, tie_word_embeddings=False)
    add_modules(folder, Pooling=pooling, Normalize=None)
    assert not ggmlq.quantize_file(folder, out, "q8_0").warnings
    assert metadata_of(out)["llama.pooling_type"] == number


@pytest.mark.parametrize(
    ("builder", "modules", "words"),
    [
        (bert_checkpoint, {"Pooling": {"pooling_mode_max_tokens": True}}, 'by ."max_tokens".'),
        (bert_checkpoint, {"Pooling": {"pooling_mode": ["cls", "mean"]}}, "cannot pool by"),
        (bert_checkpoint, {"Pooling": {"include_prompt": False}}, "include_prompt is false"),
        (bert_checkpoint, {"Pooling": None}, "config.json is missing"),
        (bert_checkpoint, {"Pooling": {}, "Dense": {}}, "Dense module in '2_Dense'"),
        (bert_checkpoint, {"SpladePooling": {}}, "SpladePooling module"),
        (checkpoint, {"LogitScore": {}}, "LogitScore module"),
        (qwen3_checkpoint, {"Dense": {}}, "Dense module in '1_Dense'"),
        (qwen3_checkpoint, {"Pooling": {}, "Normalize": None, "Dense": {}}, "'3_Dense'"),
    ],
)
def test_modules_that_llama_cpp_lacks(builder, modules, words, folder, refused):
    builder(folder)
    add_modules(folder, **modules)
    refused(words, folder)


def test_an_embedder_without_an_output_converts_once_its_pooling_is_removed(folder, out, refused):
    checkpoint(folder, tie_word_embeddings=False)
    add_modules(folder, Pooling={"pooling_mode_weightedmean_tokens": True})
    refused("remove this module", folder)
    add_modules(folder)
    ggmlq.quantize_file(folder, out, "q8_0")
    assert "llama.pooling_type" not in metadata_of(out)


def test_an_embedder_that_cuts_its_vectors_is_refused(folder, refused):
    bert_checkpoint(folder)
    add_modules(folder, Pooling={})
    write_json(folder / SETTINGS, {"truncate_dim": WIDTH // 2})
    refused("truncate_dim is set", folder)


def test_the_paths_of_modules(folder, refused):
    bert_checkpoint(folder)
    add_modules(folder, Pooling={})
    write_json(folder / "modules.json", [{"type": "Pooling", "path": "../other"}])
    refused("a folder beside it", folder)
    modules = [{"type": "Transformer", "path": "."}, {"type": "Pooling", "path": "./1_Pooling/"}]
    write_json(folder / "modules.json", modules)
    assert metadata_of(folder)["bert.pooling_type"] == 1


def test_qwen3_keeps_its_dense_module(folder, out, convert, refused):
    qwen3_checkpoint(folder)
    [dense] = add_dense_modules(folder, WIDTH, 32, bias=True)
    written = convert(folder)
    for part in ("weight", "bias"):
        assert np.array_equal(written[f"dense_2.{part}"], dense[f"linear.{part}"])
    assert metadata_of(out)["qwen3.embedding_length_out"] == 32
    edit_json(folder / "2_Dense" / "config.json", bias=False)
    refused("the module's weights are", folder)
    (folder / "2_Dense" / "model.safetensors").unlink()
    refused("model.safetensors is missing", folder)


@pytest.mark.parametrize("target", ["f32", "q4_k_m", "9bpw"])
def test_embedding_gemma(target, folder, out, convert):
    embedding_gemma(folder)
    modules = add_dense_modules(folder, WIDTH, 128, WIDTH)
    written, keys = convert(folder, target), metadata_of(out)
    for number, dense in enumerate(modules, 2):
        np.testing.assert_allclose(
            written[f"dense_{number}.weight"], dense["linear.weight"], atol=0.05
        )
    assert keys["general.architecture"] == "gemma-embedding"
    assert (
        keys["gemma-embedding.dense_2_feat_out"] == keys["gemma-embedding.dense_3_feat_in"] == 128
    )


@pytest.mark.parametrize(
    ("builder", "widths", "settings", "words"),
    [
        (qwen3_checkpoint, [WIDTH, 32], {"activation_function": "torch.nn.Tanh"}, "Tanh"),
        (qwen3_checkpoint, [WIDTH, 32], {"use_residual": True}, "use_residual"),
        (qwen3_checkpoint, [WIDTH, 32, 32], {}, "'3_Dense'"),
        (qwen3_checkpoint, [32, 32], {}, "in_features must be 64"),
        (causal_gemma, [WIDTH, 32], {}, "'2_Dense'"),
        (embedding_gemma, [WIDTH, 32], {"bias": True}, "a bias"),
        (embedding_gemma, [WIDTH, 128, 32], {}, "a last width other than 64"),
    ],
)
def test_dense_modules_that_llama_cpp_lacks(builder, widths, settings, words, folder, refused):
    builder(folder)
    add_dense_modules(folder, *widths, **settings)
    refused(words, folder)


def test_embedding_gemma_needs_its_window(folder, refused):
    embedding_gemma(folder, layer_types=[FULL] * 6)
    refused("layer_types must be partly", folder)


def test_prompts_are_stored(folder, out):
    bert_checkpoint(folder)
    add_modules(folder, Pooling={})
    prompts = {"query": "query: ", "other": "", "document": "passage: "}
    write_json(folder / SETTINGS, {"prompts": prompts, "default_prompt_name": "query"})
    report = ggmlq.quantize_file(folder, out, "q8_0")
    assert not report.warnings and '"query": "query: "' in " ".join(report.notices)
    stored = [metadata_of(out)[f"ggmlq.prompts.{key}"] for key in ("names", "texts", "default")]
    assert stored == [["query", "document"], ["query: ", "passage: "], "query"]


def test_lowercasing_is_written_for_wordpiece_and_else_refused(folder, refused):
    bert_checkpoint(folder)
    add_modules(folder, Pooling={})
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": True})
    refused("do_lower_case is true", folder)
    ggmlq.quantize_file(folder, folder.with_suffix(".safetensors"), "q8_0")
    assert folder.with_suffix(".safetensors").exists()
    (folder / "tokenizer.json").unlink()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"W{n}" for n in range(5, TOKENS))]
    (folder / "vocab.txt").write_text("\n".join(words))
    write_json(folder / "tokenizer_config.json", {"do_lower_case": False})
    keys = metadata_of(folder)
    assert keys["tokenizer.ggml.normalizer.lowercase"]
    assert not keys["tokenizer.ggml.normalizer.strip_accents"]

"""Families in their published form, against transformers, PEFT and llama.cpp's converter."""

import json
import re
import shutil
from typing import Any, NamedTuple

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ggmlq
from ggmlq.verification import probe
from testkit import converter
from testkit.checkpoints import assert_close, edit_json, write_json
from testkit.oracles import PROMPT, corpus
from testkit.published import CONFIGS, FULL, SLIDING, published_model, save_tokenizer
from testkit.support import float_tensors, metadata_of, warned
from testkit.verifying import assert_converts, assert_verified

pytestmark = pytest.mark.peer

PRE_TOKENIZERS = {
    "cohere2": "command-r", "glm4": "glm4", "glm4_moe_lite": "glm4", "minimax_m2": "minimax-m2",
    "olmo2": "dbrx", "olmo3": "dbrx", "scout": "llama4", "maverick": "llama4",
    "modernbert": "modern-bert", "nomic_bert": "default", "umt5": "default", "glm": "glm4",
}  # fmt: skip
DECODERS = ["cohere2", "glm4", "glm4_moe_lite", "minimax_m2", "olmo2", "olmo3", "scout", "maverick"]


class Built(NamedTuple):
    folder: Any
    model: Any
    file: Any


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cases = {}
    for case in CONFIGS:
        folder = tmp_path_factory.mktemp(case)
        cases[case] = Built(folder, published_model(folder, case), folder / "f32.gguf")
        ggmlq.quantize_file(folder, cases[case].file, "f32", threads=1)
    return cases


def ceiling(case):
    """ggml looks T5's GELU up in float16."""
    return 5e-3 if case.startswith("umt5") else 1e-4


@pytest.mark.parametrize("case", CONFIGS)
def test_the_file_is_the_model(built, case):
    assert_verified(built[case].folder, built[case].file, ceiling(case))


@pytest.mark.parametrize("case", ["scout", "maverick"])
def test_a_large_llama_4_is_verified_by_a_few_layers_and_experts(case, folder, monkeypatch):
    monkeypatch.setattr(probe, "_FEW_WEIGHTS", 0)
    monkeypatch.setattr(probe, "_MANY_WEIGHTS", 0)
    published_model(folder, case, num_hidden_layers=8)
    assert any("first 4 of 8" in finding.detail for finding in assert_converts(folder).findings)


def test_pre_tokenizers_have_the_converters_names(built):
    found = {case: metadata_of(built[case].file)["tokenizer.ggml.pre"] for case in PRE_TOKENIZERS}
    assert found == PRE_TOKENIZERS


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("olmo2", {"tie_word_embeddings": True}),
        ("olmo3", {"layer_types": [SLIDING, FULL] * 2 + [SLIDING]}),
        ("olmo3", {"rope_parameters": {FULL: {"rope_type": "default"}, SLIDING: None}}),
        ("cohere2", {"sliding_window_pattern": 2}),
        ("glm4", {"attention_bias": False, "rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense", "dense", "sparse"]}),
        ("modernbert", {"global_attn_every_n_layers": 1}),
    ],
)
def test_other_settings(case, changes, folder):
    published_model(folder, case, **changes)
    assert_converts(folder)


@pytest.mark.parametrize("case", PRE_TOKENIZERS)
def test_as_transformers_saves_it_today(built, case, folder, out, convert):
    shutil.copytree(built[case].folder, folder)
    built[case].model.save_pretrained(folder, save_original_format=False)
    assert_close(convert(folder), float_tensors(built[case].file))
    ours, published = (
        {key: x for key, x in metadata_of(path).items() if not key.startswith("general.")}
        for path in (out, built[case].file)
    )
    assert ours == published


def test_nomics_config_without_transformers_keys(built, folder, out, convert):
    shutil.copytree(built["nomic_bert"].folder, folder)
    newer = ["hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"]
    absent = dict.fromkeys([*newer, "max_position_embeddings"])
    edit_json(folder / "config.json", **absent, rotary_emb_base=500, rotary_scaling_factor=2)
    assert_close(convert(folder), float_tensors(built["nomic_bert"].file))
    keys = ("context_length", "attention.head_count", "rope.freq_base")
    assert [metadata_of(out)[f"nomic-bert.{key}"] for key in keys] == [2048, 4, 500]


def test_llama_4_in_its_multimodal_checkpoint_with_experts_one_by_one(built, folder, convert):
    """Maverick's FP8 release has them so."""
    shutil.copytree(built["scout"].folder, folder)
    tensors = {"vision_model.class_embedding": np.ones(8, np.float32)}
    for name, values in load_file(folder / "model.safetensors").items():
        owner, _, projections = f"language_model.{name}".rpartition(".")
        if values.ndim < 3:
            tensors[f"language_model.{name}"] = values
            continue
        names = projections.split("_")[:-1]
        for number, expert in enumerate(values):
            for x, matrix in zip(names, np.split(expert.T, len(names)), strict=True):
                tensors[f"{owner}.{number}.{x}_proj.weight"] = matrix.copy()
    save_file(tensors, folder / "model.safetensors")
    write_json(folder / "config.json", {"model_type": "llama4", "text_config": CONFIGS["scout"]})
    assert_close(convert(folder), float_tensors(built["scout"].file))


def test_minimax_in_fp8(built, folder, convert):
    import torch
    from safetensors.torch import save_file as save_torch

    shutil.copytree(built["minimax_m2"].folder, folder)
    floats, packed = load_file(folder / "model.safetensors"), {}
    for name, values in floats.items():
        packed[name] = torch.from_numpy(values)
        if "_proj." in name or ".experts." in name:
            packed[name] = (packed[name] * 64).to(torch.float8_e4m3fn)
            packed[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 64)
            floats[name] = packed[name].float().numpy() / 64
    save_file(floats, folder / "model.safetensors")
    expected = convert(folder)
    save_torch(packed, folder / "model.safetensors")
    scheme = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=scheme | {"activation_scheme": "dynamic"})
    assert_close(convert(folder), expected)


def test_coheres_biases_must_be_zeros(built, folder, convert, refused):
    shutil.copytree(built["cohere2"].folder, folder)
    tensors, name = load_file(folder / "model.safetensors"), "model.norm.bias"
    save_file(tensors | {name: np.zeros(64, np.float32)}, folder / "model.safetensors")
    assert_close(convert(folder), float_tensors(built["cohere2"].file))
    save_file(tensors | {name: np.ones(64, np.float32)}, folder / "model.safetensors")
    refused("model.norm.bias.* is not zero", folder)


def test_what_llama_cpp_has_no_tensor_for(folder, refused):
    published_model(folder, "cohere2", tie_word_embeddings=False)
    refused("always ties Cohere 2", folder)
    published_model(folder, "modernbert-reranker", classifier_activation="silu")
    refused("classifier_activation", folder)
    published_model(folder, "nomic_bert", architectures=["NomicBertForSequenceClassification"])
    refused("cannot run the head", folder)


def test_older_builds_are_named_where_they_would_be_wrong(built, out):
    for case, words in (("modernbert-masked", "silu"), ("modernbert-classifier", "[CLS]")):
        assert warned(ggmlq.quantize_file(built[case].folder, out, "f32", dry_run=True), words)


def test_umt5_keeps_the_byte_tokens_that_image_runtimes_need(built):
    metadata = metadata_of(built["umt5-encoder"].file)
    assert metadata["general.architecture"] == "t5encoder"
    assert metadata["tokenizer.ggml.token_type"].count(6) == 256


def test_mmberts_tokenizer(built, folder):
    from tokenizers import (
        AddedToken,
        Tokenizer,
        models,
        normalizers,
        pre_tokenizers,
        processors,
        trainers,
    )

    shutil.copytree(built["modernbert"].folder, folder)
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    special = ["<bos>", "<eos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(corpus()[:-5], trainer)  # Its merges span words, as Gemma's may.
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always")
    frame = [("<bos>", 0), ("<eos>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A <eos>", None, frame)
    tokenizer.add_tokens([AddedToken(x, normalized=False) for x in ("\n", "\n\n", "\n\n\n", "▁▁")])
    document = json.loads(tokenizer.to_str())
    del document["added_tokens"][4:260]
    write_json(folder / "tokenizer.json", document)
    assert_converts(folder)
    assert metadata_of(folder / "f32.gguf")["tokenizer.ggml.pre"] == "mmbert"


# One side writes these, where the other leaves them to llama.cpp's default, or they are never read.
ONE_SIDED = re.compile(
    r"vocab_size|(key|value)_length|dimension_count|gating_func|sliding_window|rope_pattern"
    r"|freq_base_swa|scaling\.(type|yarn_)|rms_epsilon|classifier\.|ggmlq\.|\.pooling_type"
)
# The converter seeks these under ChatGLM's names, and so misses the first GLM-4's.
MISREAD = [
    f"chatglm.{x}" for x in ("context_length", "attention.layer_norm_rms_epsilon", "rope.freq_base")
]


def test_against_the_converter(built, tmp_path):
    cases = [*PRE_TOKENIZERS, "modernbert-reranker"]
    converter.convert_all(
        [converter.job(built[x].folder, tmp_path / x, vocabulary=False) for x in cases]
    )
    for case in cases:
        for key, values in converter.differences(built[case].file, tmp_path / case).items():
            is_idle = None in values and ONE_SIDED.search(key)
            assert is_idle or key in MISREAD, (case, key, values)


@pytest.mark.parametrize("case", DECODERS)
def test_calibrating_and_fitting_a_size(built, case, tmp_path, out):
    folder, imatrix = built[case].folder, tmp_path / "imatrix.gguf"
    (text := tmp_path / "text.txt").write_text(PROMPT + "\n".join(corpus()))
    ggmlq.calibrate_model(folder, imatrix, text=text, tokens=512, threads=1)
    report = ggmlq.quantize_file(folder, out, "7bpw", imatrix=imatrix, threads=1)
    coarse = [t for t in report.tensors if "blk" in t.name and t.qtype.name[:2] in ("Q4", "Q5")]
    assert {tensor.importance for tensor in coarse} == {"imatrix"}
    ggmlq.quantize_file(folder, out, "q4_k_m", imatrix=imatrix, threads=1, force=True)
    assert_verified(folder, out)


@pytest.mark.parametrize("case", ["modernbert-reranker", "nomic_bert", "umt5-encoder"])
def test_encoders_take_presets_and_sizes(built, case, out):
    ggmlq.quantize_file(built[case].folder, out, "q4_k_m", threads=1)
    ggmlq.quantize_file(built[case].folder, out, "8bpw", threads=1, force=True)
    assert_verified(built[case].folder, out, ceiling(case))


@pytest.mark.parametrize("case", PRE_TOKENIZERS)
def test_adapters(case, folder, tmp_path, convert):
    import peft
    import torch

    model, base = published_model(folder, case), tmp_path / "base.gguf"
    ggmlq.quantize_file(folder, base, "f32", threads=1)
    names = [name.rpartition(".")[0] for name, x in model.named_parameters() if x.ndim == 2]
    linear = [name for name in names if type(model.get_submodule(name)) is torch.nn.Linear]
    stacks = [name for name, x in model.named_parameters() if x.ndim == 3]
    targets = {"target_modules": [x for x in linear if x != "lm_head"], "target_parameters": stacks}
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **targets))
    for values in adapted.parameters():
        if values.requires_grad:
            values.data += 0.05 * torch.randn_like(values)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    save_tokenizer(tmp_path / "merged", CONFIGS[case]["model_type"])
    expected, before = convert(tmp_path / "merged"), float_tensors(base)
    assert all((expected[name] != before[name]).any() for name in before if "ffn_down" in name)
    for source in (folder, base):
        assert_close(convert(source, lora=[tmp_path / "adapter"]), expected, 2e-6)


@pytest.mark.parametrize(
    ("case", "dropped"),
    [("olmo2", [0]), ("olmo3", [4]), ("glm4", [1]), ("glm4_moe_lite", [0]), ("minimax_m2", [0]),
     ("cohere2", [4]), ("modernbert", [1, 2, 3]), ("nomic_bert", [0]), ("umt5-encoder", [0])],
)  # fmt: skip
def test_a_model_with_fewer_layers_is_its_exported_checkpoint(built, case, dropped, folder, out):
    source = built[case].folder
    shutil.copytree(source, folder, ignore=lambda at, _: ["config.json"] * (at == str(source)))
    options = {"prune_layers": dropped, "threads": 1, "force": True}
    ggmlq.quantize_file(source, folder / "model.safetensors", "f32", **options)
    ggmlq.quantize_file(source, out, "f32", **options)
    assert_verified(folder, out, ceiling(case))


def test_layer_edits_and_exports_that_would_be_wrong(built, refused, tmp_path):
    refused("only layer 0 lacks a norm", built["modernbert"].folder, prune_layers=[0, 1, 2])
    for case in ("olmo3", "cohere2", "scout"):
        refused("layer 3 would run wrongly as layer 2", built[case].folder, prune_layers=[0])
    with pytest.raises(ggmlq.GgmlqError, match="does not pack its experts"):
        ggmlq.quantize_file(built["scout"].folder, tmp_path / "out.safetensors", "f32")

"""Each decoder family in two builds of llama.cpp, against transformers and the usual converter."""

import numpy as np
import pytest

import ggmlq
from testkit import converter, libllama
from testkit.cache import download
from testkit.checkpoints import edit_json
from testkit.decoders import CONFIGS, FULL, TOKENS, build, save, with_layers, with_prediction_head
from testkit.oracles import MIXED_TEXT, bpe_tokenizer, llama_cpp_tokens, logit_error
from testkit.support import float_tensors, metadata_of
from testkit.verifying import assert_verified

pytestmark = pytest.mark.peer

VARIANTS = {case: (case, {}) for case in CONFIGS} | {
    "gemma2-own-scale": ("gemma2", {"query_pre_attn_scalar": 7}),
    "gemma3-all-full": ("gemma3", {"layer_types": [FULL] * 6}),
    "gemma2-27b": ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 16}),
    "gemma3-own-scale": ("gemma3", {"query_pre_attn_scalar": 7, "sliding_window_pattern": 3}),
    "gemma3-capped": ("gemma3", {"final_logit_softcapping": 3.0}),
    # With fewer, ggml's coarse GELU tips a near tie between two experts.
    "gemma4-moe": ("gemma4-moe", {"top_k_experts": 4}),
    "gemma4-unified": ("gemma4", {"model_type": "gemma4_unified_text"}),
    "gpt_neox-serial": ("gpt_neox", {"use_parallel_residual": False, "tie_word_embeddings": True}),
    "granite4-no-rope": ("granite4", {"position_embedding_type": "nope"}),
    "phi4-short": ("phi4-long", {"original_max_position_embeddings": 512}),
    "qwen3_5-pairs": ("qwen3_5", {"full_attention_interval": 2}),
}
CLASSES = {
    "gemma2": "Gemma2", "gemma3": "Gemma3", "gemma4": "Gemma4", "gemma4-e": "Gemma4",
    "gemma4-moe": "Gemma4", "gpt_neox": "GPTNeoX", "granite": "Granite",
    "granite4": "GraniteMoeHybrid", "ministral": "Mistral", "ministral3": "Ministral3",
    "phi3": "Phi3", "phi4-long": "Phi3", "qwen3_5": "Qwen3_5", "smollm3": "SmolLM3",
}  # fmt: skip
# Keys that only the converter writes, and that llama.cpp does not read for these models.
IDLE_KEYS = ("granite.expert_", "granite.ssm.", "smollm3.attention.rope_pattern")
# The converter joins these; older builds read only the parts.
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
LENGTH = 70  # tokens, which is past every window and original context


def ceiling(name):
    """ggml looks GELU up in a table of float16."""
    return 5e-3 if name.startswith(("gemma", "gpt_neox")) else 2e-5


def load(folder):
    import torch
    import transformers

    torch.set_num_threads(1)
    model, problems = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not problems["missing_keys"]
    return model


def converted(folder, config, tensors):
    save(folder, config, tensors)
    bpe_tokenizer().save(str(folder / "tokenizer.json"))
    ggmlq.quantize_file(folder, folder / "ours.gguf", "f32", threads=1)
    return folder / "ours.gguf"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("decoders")
    built = {name: build(case, **changes) for name, (case, changes) in VARIANTS.items()}
    built["qwen3_5"] = with_prediction_head(*built["qwen3_5"])
    built["gemma4-pruned"] = with_layers(*built["gemma4-e"], [1, 2, 3, 5])
    return {name: converted(root / name, *checkpoint) for name, checkpoint in built.items()}


@pytest.fixture(scope="module")
def theirs(files):
    jobs = []
    for name, architecture in CLASSES.items():
        folder = files[name].parent
        edit_json(folder / "config.json", architectures=[f"{architecture}ForCausalLM"])
        jobs.append(
            converter.job(
                folder,
                folder / "theirs.gguf",
                vocabulary=name == "ministral3",
                pre_tokenizer="gpt-2",
            )
        )
    converter.convert_all(jobs)
    return {name: files[name].with_name("theirs.gguf") for name in CLASSES}


@pytest.mark.parametrize("name", [*VARIANTS, "gemma4-pruned"])
def test_logits_agree_with_transformers(name, files, tmp_path):
    assert_verified(files[name].parent, files[name], ceiling(name), tokens=LENGTH)
    model = load(files[name].parent)
    assert logit_error(files[name], model) < ceiling(name)

    model.save_pretrained(tmp_path)  # with the newest names and settings
    bpe_tokenizer().save(str(tmp_path / "tokenizer.json"))
    ggmlq.quantize_file(tmp_path, tmp_path / "again.gguf", "f32", threads=1)
    if name != "qwen3_5":  # whose prediction head transformers drops
        assert converter.differences(files[name], tmp_path / "again.gguf") == {}


@pytest.mark.parametrize("name", CLASSES)
def test_files_agree_with_those_of_llama_cpps_converter(name, files, theirs):
    stated = metadata_of(files[name])
    assert stated["general.architecture"] == metadata_of(theirs[name])["general.architecture"]
    beyond = {"llama.context_length": 1024} if name == "ministral" else {}  # its sliding window
    for key, value in (metadata_of(theirs[name]) | beyond).items():
        if not key.startswith(("general.", "tokenizer.", *IDLE_KEYS)):
            assert np.all(np.asarray(stated[key]) == value), key

    ours, expected = float_tensors(files[name]), float_tensors(theirs[name])
    for tensor, values in expected.items():
        whole = next((whole for whole in JOINED if whole in tensor), None)
        parts = [tensor.replace(whole, part) for part in JOINED[whole]] if whole else [tensor]
        actual = np.concatenate([ours.pop(part) for part in parts])
        if tensor == "token_embd.weight":  # the converter cuts off Gemma's unused rows
            actual = actual[: len(values)]
        np.testing.assert_allclose(actual, values, rtol=2e-7, err_msg=tensor)
    assert not ours


@pytest.mark.parametrize("name", ["gemma3", "granite4", "qwen3_5"])
def test_the_converters_files_verify(name, files, theirs):
    """They have fewer rows, other keys and joined tensors. They were given no vocabulary."""
    report = ggmlq.verify_model(files[name].parent, theirs[name], tokens=LENGTH, threads=1)
    assert {"weights", "settings"} <= {*report.subjects("same")} - {*report.subjects("different")}


@pytest.mark.parametrize(("target", "most"), [("bf16", 0.1), ("q8_0", 0.2)])
def test_smaller_types_run(target, most, files):
    paths = [files[case].with_name(f"{target}.gguf") for case in CONFIGS]
    for path in paths:
        ggmlq.quantize_file(path.parent, path, target, threads=1)
    tokens = np.random.default_rng(0).integers(2, TOKENS, LENGTH).tolist()
    logits = libllama.outputs([*paths, *(files[case] for case in CONFIGS)], tokens)
    for case, actual, exact in zip(CONFIGS, logits, logits[len(paths) :], strict=False):
        assert libllama.relative_error(actual, exact) < most, case


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
WRAPPERS = {
    "gemma3": ("gemma3", _VISION | {"num_attention_heads": 2}),
    "gemma4": ("gemma4-e", _VISION | {"position_embedding_size": 8}),
    "mistral3": ("ministral3", _VISION | {"num_attention_heads": 2, "model_type": "pixtral"}),
    "qwen3_5": (
        "qwen3_5",
        {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2},
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_multimodal_model_with_an_adapter_from_peft(wrapper, folder, out):
    import peft
    import torch
    import transformers

    case, vision = WRAPPERS[wrapper]
    torch.manual_seed(0)
    text = build(case, initializer_range=0.1, pad_token_id=0)[0]
    config = transformers.AutoConfig.for_model(wrapper, text_config=text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    bpe_tokenizer().save(str(folder / "tokenizer.json"))
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    model.save_pretrained(folder.with_name("lora"))
    report = ggmlq.quantize_file(folder, out, "f32", lora=folder.with_name("lora"), mmproj="none")
    assert [notice for notice in report.notices if "Only the text model" in notice]
    assert logit_error(out, model) < ceiling(case)
    options = {"tokens": LENGTH, "lora": folder.with_name("lora")}
    assert_verified(folder, out, ceiling(case), unchecked=["projector"], **options)


def test_pythia(out):
    from tokenizers import Tokenizer

    folder = download("EleutherAI/pythia-160m")
    ggmlq.quantize_file(folder, out, "f32", threads=1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert llama_cpp_tokens(out, MIXED_TEXT) == tokenizer.encode(MIXED_TEXT).ids
    assert logit_error(out, load(folder)) < 2e-2  # it is sensitive to ggml's coarse GELU
    out.unlink()

"""Converted files in llama.cpp and whisper.cpp, against transformers and tokenizers."""

import io
import shutil
import subprocess
import sys

import numpy as np
import pytest

import ggmlq
from ggmlq.checkpoints.families.whisper import mel_filters
from ggmlq.checkpoints.tokenizers.bpe import SPLIT_PATTERNS
from testkit.cache import download
from testkit.checkpoints import edit_json, write_json
from testkit.oracles import (
    MIXED_TEXT,
    bpe_tokenizer,
    corpus,
    llama_cpp_tokens,
    logit_error,
    random_model,
)
from testkit.peers import UnavailableError, complete, program, run
from testkit.real import real_file
from testkit.support import metadata_of
from testkit.verifying import assert_verified

pytestmark = pytest.mark.peer

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
SCALING = {"factor": 8.0, "original_max_position_embeddings": 32, "rope_theta": 5000.0}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALING}
ARCHITECTURES = {
    "llama": ("llama", {}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"head_dim": 32}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", **SCALING}}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
    "opt": ("opt", {}),
    "opt-untied": ("opt", {"tie_word_embeddings": False}),
}


@pytest.mark.parametrize("case", ARCHITECTURES)
def test_logits_agree_with_transformers(case, folder, out):
    model_type, settings = ARCHITECTURES[case]
    model = random_model(folder, model_type, **settings)
    ggmlq.quantize_file(folder, out, "f32")
    assert logit_error(out, model) < 1e-3
    assert_verified(folder, out, 1e-3)


@pytest.mark.parametrize("target", ["f16", "q8_0", "q6_k", "q4_k_m", "q4_1"])
def test_opt_loses_no_more_to_quantizing_than_rounding_its_own_weights_does(target, folder, out):
    import torch

    model = random_model(folder, "opt", width=256)
    ggmlq.quantize_file(folder, out, target, pure=True, estimate_importance=False, force=True)
    error = logit_error(out, model)
    ggmlq.quantize_file(folder, out, "f32", force=True)
    qtype = target.removesuffix("_m")
    with torch.no_grad():
        for name, values in model.named_parameters():
            if values.ndim == 2 and "positions" not in name:
                blocks = ggmlq.quantize_array(values.numpy(), qtype)
                values.copy_(torch.from_numpy(ggmlq.dequantize_array(blocks, qtype)))
    # At 8 bits llama.cpp's rounding of activations adds as much again.
    assert error < (2 if target == "q8_0" else 1.3) * logit_error(out, model) + 1e-3


@pytest.mark.parametrize("name", ["gpt-2", *sorted(SPLIT_PATTERNS.keys() - {"tekken-num3"})])
def test_byte_level_tokens(name, llama, out):
    from tokenizers.processors import TemplateProcessing

    tokenizer = bpe_tokenizer(SPLIT_PATTERNS.get(name))
    tokenizer.add_tokens(["<tool call>"])
    if name in ("llama-bpe", "tekken"):
        tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(llama / "tokenizer.json"))
    text = MIXED_TEXT + "<tool call> after</s>"
    if name in ("tekken", "gpt-4o"):  # llama.cpp's versions split words at combining marks
        text = text.replace("हिन्दी", "")
    assert llama_cpp_tokens(_with_vocabulary(llama, out), text) == tokenizer.encode(text).ids
    assert metadata_of(out)["tokenizer.ggml.pre"] == name


def test_split_patterns_are_those_of_transformers():
    import inspect

    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    assert SPLIT_PATTERNS["qwen2"] == PRETOKENIZE_REGEX
    tiktoken = inspect.signature(TikTokenConverter).parameters["pattern"].default
    assert SPLIT_PATTERNS["llama-bpe"] == tiktoken


def _with_vocabulary(folder, out):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"] = np.ones((720, 64), np.float32)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", vocab_size=720)
    ggmlq.quantize_file(folder, out, "q8_0")
    return out


def _train_sentencepiece(folder, **changes):
    import sentencepiece

    settings = {
        "model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "num_threads": 1,
        "normalization_rule_name": "identity", "remove_extra_whitespaces": False,
        "split_digits": True, "minloglevel": 2,
    }  # fmt: skip
    data = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()), model_writer=data, **settings | changes
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(data.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_tokens(adds_space, llama, out):
    processor = _train_sentencepiece(llama, add_dummy_prefix=adds_space)
    added = {"700": {"content": "<|im_end|>", "special": True}}
    options = {"added_tokens_decoder": added, "bos_token": "<s>"}
    write_json(llama / "tokenizer_config.json", options)
    tokens = llama_cpp_tokens(_with_vocabulary(llama, out), MIXED_TEXT + "<|im_end|>")
    assert tokens == [1, *processor.encode(MIXED_TEXT), 700]


def test_sentencepiece_tokens_from_tokenizer_json_alone(llama, out):
    import transformers

    processor = _train_sentencepiece(llama)
    vocab = {processor.id_to_piece(number): number for number in range(700)}
    merges = [
        (text[:cut], text[cut:])
        for text in vocab
        for cut in range(1, len(text))
        if text[:cut] in vocab and text[cut:] in vocab
    ]
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    (llama / "tokenizer.model").unlink()
    tokenizer.save_pretrained(llama)
    tokens = llama_cpp_tokens(_with_vocabulary(llama, out), MIXED_TEXT)
    assert tokens == tokenizer.backend_tokenizer.encode(MIXED_TEXT).ids
    assert tokens == [1, *processor.encode(MIXED_TEXT)]


def test_unigram_and_cut_off_sentencepiece_models_are_refused(llama, refused):
    _train_sentencepiece(llama, model_type="unigram", vocab_size=500, hard_vocab_limit=False)
    refused("not a BPE model", llama)
    model = llama / "tokenizer.model"
    model.write_bytes(model.read_bytes()[:3000])
    refused("cut off", llama)


@pytest.mark.parametrize(
    ("repository", "reference"), [(SMOLLM2, "smollm2-bf16.gguf"), (GPT2, "gpt2-f16.gguf")]
)
def test_real_models(repository, reference, out):
    import torch
    import transformers
    from tokenizers import Tokenizer

    torch.set_num_threads(1)
    folder = download(repository)
    ggmlq.quantize_file(f"hf://{repository}", out, reference.split("-")[1][:-5], threads=1)
    with ggmlq.open_model(out) as ours, ggmlq.open_model(real_file(reference)) as theirs:
        expected = {tensor.name: tensor for tensor in theirs.tensors}
        assert {tensor.name for tensor in ours.tensors} == expected.keys()
        for tensor in ours.tensors:
            assert np.array_equal(tensor.read_raw(), expected[tensor.name].read_raw())
        for key in theirs.metadata.keys() - {"general.name"}:
            assert ours.metadata[key] == theirs.metadata[key], key
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    text = MIXED_TEXT + "<|endoftext|>more"
    assert llama_cpp_tokens(out, text) == tokenizer.encode(text).ids
    ggmlq.quantize_file(folder, out, "f32", threads=1, force=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    # ggml looks GELU up in a float16 table, which alone is about 2e-3, and varies with the CPU.
    for module in model.modules():
        if isinstance(module, transformers.activations.NewGELUActivation):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            module.register_forward_hook(lambda _, inputs, output: output.half().float())
    assert logit_error(out, model) < 2e-3
    out.unlink()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_smollm2_in_one_step_without_torch_and_within_192_mib(out):
    program("llama-completion")
    script = (
        "import sys, ggmlq; ggmlq.quantize_file(*sys.argv[1:], 'q4_k_m', threads=4);"
        "assert 'torch' not in sys.modules; print(open('/proc/self/status').read())"
    )
    download(SMOLLM2)
    command = [sys.executable, "-c", script, f"hf://{SMOLLM2}", str(out)]
    status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert int(status.split("VmHWM:")[1].split()[0]) <= 192 << 10
    asked = ("-n", 8, "--temp", 0, "-no-cnv", "-t", 1, "-c", 64)
    assert "Paris" in complete(out, "The capital of France is", *asked).stdout


def test_whisper_tiny(tmp_path):
    folder, out = download("openai/whisper-tiny"), tmp_path / "whisper.bin"
    ggmlq.quantize_file("hf://openai/whisper-tiny", out, "f16", threads=1)
    assert out.read_bytes() == real_file("whisper-tiny-f16.bin").read_bytes()
    ggmlq.quantize_file(folder, out, "q8_0", threads=1, force=True)
    speech, audio = tmp_path / "speech.wav", tmp_path / "audio.wav"
    _system("espeak-ng", "-s", "130", "-w", speech, "Hello world, this is a test.")
    _system("sox", speech, "-r", "16000", audio)
    listening = ("-f", audio, *"-l en -nt -ac 512 -bs 1 -bo 1 -nf -t 1".split())
    assert "hello world, this is" in run("whisper-cli", "-m", out, *listening).stdout.lower()


def _system(name, *arguments):
    if shutil.which(name) is None:
        raise UnavailableError(f"{name} is not installed")
    subprocess.run([name, *map(str, arguments)], check=True, capture_output=True)


def test_whisper_as_newer_transformers_saves_it(tmp_path):
    """Without vocab.json, and without mel filters."""
    original, folder = download("openai/whisper-tiny"), tmp_path / "model"
    folder.mkdir()
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (folder / name).write_bytes((original / name).read_bytes())
    ggmlq.quantize_file(folder, tmp_path / "whisper.bin", "f16", threads=1)
    ours, theirs = (
        p.read_bytes() for p in (tmp_path / "whisper.bin", real_file("whisper-tiny-f16.bin"))
    )
    filters = [np.frombuffer(data, "<f4", 80 * 201, offset=56) for data in (ours, theirs)]
    np.testing.assert_allclose(*filters, atol=1e-7)
    assert ours[56 + filters[0].nbytes :] == theirs[56 + filters[0].nbytes :]


def test_mel_filters_of_the_large_models():
    from transformers import WhisperFeatureExtractor

    expected = WhisperFeatureExtractor(feature_size=128).mel_filters.T
    np.testing.assert_allclose(mel_filters(128), expected, atol=1e-7)

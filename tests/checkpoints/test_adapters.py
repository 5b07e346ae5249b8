"""Merging without PEFT at hand: the formula, scales, and what is refused."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ggmlq
from testkit.checkpoints import adapter, assert_close, checkpoint, random_tensors

MODULE = "model.layers.1.mlp.up_proj"
A, B = f"{MODULE}.lora_A.weight", f"{MODULE}.lora_B.weight"
FACTORS = {A: (4, 64), B: (96, 4)}


@pytest.fixture
def lora(tmp_path):
    return tmp_path / "adapter"


def test_scales_in_every_form(llama, lora, convert):
    factors, expected = adapter(lora, FACTORS), convert(llama)
    expected["blk.1.ffn_up.weight"] -= 0.5 * 8 / 4 * factors[B] @ factors[A]
    weights = lora / "adapter_model.safetensors"
    for form in (f"{lora}:-0.5", (lora, -0.5), [(weights, 1), f"{lora}:-1.5"]):
        assert_close(convert(llama, lora=form), expected, 1e-6)


def test_what_only_training_reads_is_passed_over(llama, lora, convert):
    factors = adapter(lora, FACTORS)
    expected = convert(llama, lora=lora)
    adapter(lora, FACTORS, velora_config={"scale": 1}, _from_model_config=True, enable_lora=None)
    named = {name.replace(".weight", ".default.weight"): each for name, each in factors.items()}
    extra = random_tensors({f"{MODULE}.lora_velora_embed": (8,)})
    save_file(named | extra, lora / "adapter_model.safetensors")
    assert_close(convert(llama, lora=lora), expected)


def test_a_bare_file_and_a_convolution(tmp_path, lora, convert):
    base = random_tensors({"conv.weight": (8, 4, 3, 3)})
    save_file(base, tmp_path / "unet.safetensors")
    shapes = {"conv.lora_A.weight": (4, 4, 3, 3), "conv.lora_B.weight": (8, 4, 1, 1)}
    a, b = adapter(lora, shapes).values()
    expected = base["conv.weight"] + 2 * np.einsum("or,rihw->oihw", b[:, :, 0, 0], a)
    merged = convert(tmp_path / "unet.safetensors", lora=lora, arch="mine")
    assert_close(merged, {"conv.weight": expected}, 1e-6)


def test_a_checkpoint_without_the_prefix_of_its_adapter(folder, lora, convert):
    weight = checkpoint(folder, "gpt2")["h.0.attn.c_proj.weight"]
    module = "transformer.h.0.attn.c_proj"
    shapes = {f"{module}.lora_A.weight": (4, 64), f"{module}.lora_B.weight": (64, 4)}
    a, b = adapter(lora, shapes).values()
    merged = convert(folder, lora=lora)["blk.0.attn_output.weight"]
    np.testing.assert_allclose(merged, weight.T + 2 * b @ a, atol=1e-6)


def test_a_quantized_base_needs_allow_requantize(llama, lora, tmp_path, out):
    adapter(lora, FACTORS)
    ggmlq.quantize_file(llama, tmp_path / "q8.gguf", "q8_0")
    for target in ("q8_0", "copy"):
        with pytest.raises(ggmlq.GgmlqError, match="allow_requantize="):
            ggmlq.quantize_file(tmp_path / "q8.gguf", out, target, lora=lora)
    report = ggmlq.quantize_file(
        tmp_path / "q8.gguf", out, "q8_0", lora=lora, allow_requantize=True
    )
    merged = [t.name for t in report.tensors if t.source_qtype is not t.qtype]
    assert merged == ["blk.1.ffn_up.weight"]


@pytest.mark.parametrize(
    ("shapes", "settings", "words"),
    [
        (FACTORS, {"peft_type": "LOHA"}, "LOHA"),
        (FACTORS, {"init_lora_weights": "pissa_niter_4"}, "changed the base model"),
        (FACTORS, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        (FACTORS, {"layer_replication": [[0, 1]]}, "layer_replication"),
        (FACTORS, {"use_qalora": True}, "use_qalora"),
        (FACTORS, {"arrow_config": {"top_k": 1}}, "arrow_config"),
        (FACTORS, {"new_gate": 0.5}, "new_gate is set"),
        (FACTORS, {"r": 8}, "says r = 8"),
        (FACTORS, {"lora_alpha": "high"}, "lora_alpha must be a number"),
        (FACTORS, {"rank_pattern": {"(": 2}}, "not a regular expression"),
        (FACTORS, {"use_dora": True}, "no lora_magnitude_vector"),
        (FACTORS | {f"{MODULE}.lora_magnitude_vector": (96,)}, {}, "left unused"),
        (FACTORS | {f"{MODULE}.lora_B.bias": (96,)}, {}, "has no '.*up_proj.bias'"),
        (FACTORS | {"score.weight": (2, 64)}, {}, "score.weight' would be left unused"),
        ({A: (4, 64)}, {}, "left unused"),
        ({A: (4, 96), B: (64, 4)}, {}, "does not fit"),
        ({A.replace("1", "7"): (4, 64), B.replace("1", "7"): (96, 4)}, {}, "another model"),
        ({"model.norm.weight": (65,)}, {}, "does not fit"),
        ({"lm_head.weight": (320, 64)}, {}, "must save both"),
    ],
)
def test_what_is_no_plain_merge(shapes, settings, words, llama, lora, refused):
    adapter(lora, shapes, **settings)
    refused(words, llama, lora=lora)


def test_wrong_paths(llama, lora, refused, tmp_path):
    refused("does not exist", llama, lora=tmp_path / "none")
    adapter(lora, FACTORS)
    refused("'0,5' is not a number", llama, lora=f"{lora}:0,5")
    refused("not finite", llama, lora=f"{lora}:nan")
    refused("is an adapter", lora)
    ggmlq.quantize_file(llama / "model.safetensors", tmp_path / "bare.gguf", "f32", arch="flux")
    refused("architecture is 'flux'", tmp_path / "bare.gguf", lora=lora)

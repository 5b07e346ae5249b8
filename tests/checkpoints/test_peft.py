"""Merged weights against PEFT's own, on a checkpoint and on a GGUF base."""

import pytest

import ggmlq
from testkit.checkpoints import assert_close
from testkit.oracles import bpe_tokenizer, logit_error, random_model

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore::UserWarning")]

EMBEDDING, TIED = ["embed_tokens", "q_proj"], {"tie_word_embeddings": True}
CONV1D = {"target_modules": ["c_attn", "c_proj", "c_fc"], "fan_in_fan_out": True}
PATTERNS = {
    "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\..*": 6},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 3, "q_proj": 5},
}
VARIANTS = {
    "plain": ("llama", {}, {}),
    "patterns": ("llama", {}, PATTERNS),
    "rslora": ("qwen3", {"head_dim": 32}, {"use_rslora": True, **PATTERNS}),
    "velora": ("llama", {}, {"velora_config": {"num_groups": 4}}),
    "monteclora": ("llama", {}, {"monteclora_config": {"num_samples": 2}}),
    "dora": ("mistral", {}, {"use_dora": True}),
    "fan_in_fan_out": ("gpt2", {}, CONV1D),
    "dora-fan_in_fan_out": ("gpt2", {}, {"use_dora": True, **CONV1D}),
    "fused": ("opt", {}, {"target_modules": ["q_proj", "v_proj", "fc1", "fc2", "out_proj"]}),
    "embedding": ("llama", {}, {"target_modules": [*EMBEDDING, "lm_head"]}),
    "dora-embedding": ("llama", {}, {"target_modules": EMBEDDING, "use_dora": True}),
    "saved-modules": ("qwen2", {}, {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "biases": ("llama", {"attention_bias": True}, {"bias": "all"}),
    "lora_bias": ("qwen2", {}, {"target_modules": ["q_proj", "k_proj"], "lora_bias": True}),
    "trainable-tokens": ("llama", {}, {"trainable_token_indices": [7, 3, 700]}),
    "trainable-tokens-by-module": ("llama", {}, {"trainable_token_indices": {"embed_tokens": [5]}}),
}
# Here PEFT's merge changes one tensor for two modules, so the adapter at work is the reference.
TIED_VARIANTS = {
    "embedding": {"target_modules": EMBEDDING},
    "output": {"target_modules": ["lm_head"]},
    "saved-output": {"modules_to_save": ["lm_head"]},
    "trainable-tokens": {"trainable_token_indices": list(range(100, 700))},
    "kept-tied": {"target_modules": EMBEDDING, "ensure_weight_tying": True},
    "saved-and-kept-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
}


def trained(model, folder, **settings):
    import peft
    import torch

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for values in adapted.parameters():
            if values.requires_grad:
                values += 0.05 * torch.randn_like(values)
    adapted.save_pretrained(folder)
    return adapted


def merged_by_peft(adapted, folder):
    model = adapted.merge_and_unload()
    model.save_pretrained(folder)
    bpe_tokenizer().save(str(folder / "tokenizer.json"))
    return model


def both_bases(folder):
    ggmlq.quantize_file(folder, folder / "base.gguf", "f32")
    return folder, folder / "base.gguf"


@pytest.mark.parametrize("variant", VARIANTS)
def test_merged_weights(variant, folder, tmp_path, convert):
    model_type, model_settings, settings = VARIANTS[variant]
    adapted = trained(
        random_model(folder, model_type, **model_settings), tmp_path / "a", **settings
    )
    merged_by_peft(adapted, tmp_path / "merged")
    expected = convert(tmp_path / "merged")
    with pytest.raises(AssertionError):
        assert_close(convert(folder), expected, 1e-3)
    for base in both_bases(folder):
        assert_close(convert(base, lora=tmp_path / "a"), expected, 2e-6)


@pytest.mark.parametrize("variant", TIED_VARIANTS)
def test_tied_embeddings(variant, folder, tmp_path, convert, out):
    adapted = trained(
        random_model(folder, "llama", **TIED), tmp_path / "a", **TIED_VARIANTS[variant]
    )
    from_folder, from_gguf = (convert(base, lora=tmp_path / "a") for base in both_bases(folder))
    assert_close(from_gguf, from_folder)
    assert logit_error(out, adapted) < 1e-3
    assert ("output.weight" in from_gguf) == (variant in ("embedding", "output", "saved-output"))


def test_adapters_merge_in_their_order(folder, tmp_path, convert):
    model = random_model(folder, "llama")
    model = merged_by_peft(trained(model, tmp_path / "a"), tmp_path / "merged")
    merged_by_peft(trained(model, tmp_path / "b", use_dora=True), tmp_path / "merged")
    expected = convert(tmp_path / "merged")
    for base in both_bases(folder):
        assert_close(convert(base, lora=[tmp_path / "a", tmp_path / "b"]), expected, 2e-6)


@pytest.mark.parametrize("modules", [["q_proj"], [*EMBEDDING, "lm_head"]])
def test_a_grown_vocabulary(modules, folder, tmp_path, convert, refused):
    model = random_model(folder, "llama")
    model.resize_token_embeddings(736, mean_resizing=False)
    model.name_or_path = str(folder)  # where PEFT looks up the original size
    merged_by_peft(trained(model, tmp_path / "a", target_modules=modules), tmp_path / "merged")
    assert_close(convert(folder, lora=tmp_path / "a"), convert(tmp_path / "merged"), 2e-6)
    refused("does not fit", both_bases(folder)[1], lora=tmp_path / "a")

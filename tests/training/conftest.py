import pytest

SIZES = {
    "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 300,
    "num_hidden_layers": 2, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
SETTINGS = {
    "llama": {"num_key_value_heads": 2},  # reorders rows
    "gpt2": {"tie_word_embeddings": True},  # transposes
    "gpt_neox": {"tie_word_embeddings": True},  # regroups, and stores a tied matrix twice
    "opt": {"ffn_dim": 512, "word_embed_proj_dim": 256},  # fuses and scales
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 2},  # splits stacked experts
    "lfm2_moe": {  # has a buffer that the file needs
        "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"], "num_dense_layers": 1,
        "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 256,
    },
}  # fmt: skip


@pytest.fixture
def make_model(tmp_path):
    """Small and random, loaded from a folder that has a tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from testkit.checkpoints import checkpoint

    def make(model_type="llama", **changes):
        folder = tmp_path / "start"
        if not folder.exists():
            checkpoint(folder)
            (folder / "model.safetensors").unlink()
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **SIZES | SETTINGS[model_type] | changes)
        config.name_or_path = str(folder)
        return AutoModelForCausalLM.from_config(config).eval()

    return make

"""Settings that llama.cpp would ignore are refused by name."""

import pytest

from testkit.checkpoints import adapter, write_json
from testkit.published import CONFIGS, FULL, SLIDING

YARN = {"rope_type": "yarn", "factor": 8.0}


@pytest.mark.parametrize(
    ("case", "changes", "words"),
    [
        ("olmo2", {"head_dim": 32}, "head_dim must be"),
        ("olmo2", {"attention_bias": True}, "attention_bias"),
        ("olmo3", {"rope_scaling": YARN | {"attention_factor": 1.5}}, "attention_factor"),
        ("olmo3", {"layer_types": [FULL, SLIDING, SLIDING, FULL, FULL]}, "irregular"),
        ("olmo3", {"rope_parameters": {FULL: {"rope_theta": 5}, SLIDING: {}}}, "one rope_theta"),
        ("olmo3", {"rope_parameters": {FULL: YARN, SLIDING: YARN}}, "rope scaling is"),
        (
            "olmo3",
            {"rope_parameters": {FULL: {}, SLIDING: {}}, "rope_scaling": {"rope_type": "dynamic"}},
            "rope scaling is",
        ),
        ("cohere2", {"rotary_pct": 0.5}, "rotary_pct"),
        ("cohere2", {"logit_scale": 0}, "logit_scale"),
        ("cohere2", {"sliding_window": None}, "no layer has sliding_attention"),
        ("cohere2", {"layer_types": [FULL] * 5}, "no layer has sliding_attention"),
        ("glm4", {"rope_scaling": {"rope_type": "llama3"}}, "rope scaling is"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "sparse"]}, "mlp_layer_types"),
        ("glm4_moe_lite", {"rope_interleave": False}, "rope_interleave"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func"),
        ("minimax_m2", {"rotary_dim": 15}, "partial_rotary_factor"),
        ("scout", {"attention_chunk_size": 4096}, "attention_chunk_size"),
        ("scout", {"attention_chunk_size": None}, "attention_chunk_size is off"),
        ("scout", {"attn_temperature_tuning": False}, "attn_temperature_tuning is off"),
        ("scout", {"floor_scale": 1024}, "floor_scale"),
        ("scout", {"attn_scale": 0.2}, "attn_scale"),
        ("scout", {"use_qk_norm": False}, "use_qk_norm to be true"),
        ("maverick", {"use_qk_norm": True}, "use_qk_norm to be false"),
        ("scout", {"moe_layers": [0, 1]}, "moe_layers"),
        ("scout", {"no_rope_layers": [1] * 5}, "every fourth layer"),
        ("scout", {"layer_types": [FULL] * 5}, "layer_types"),
        ("modernbert", {"norm_bias": True}, "norm_bias"),
        ("modernbert", {"hidden_activation": "relu"}, "hidden_activation"),
        ("modernbert", {"rope_scaling": YARN}, "rope_scaling"),
        ("modernbert", {"rope_parameters": {FULL: YARN}}, "rope scaling is"),
        ("modernbert", {"layer_types": [SLIDING, FULL] * 2 + [FULL]}, "layer_types"),
        ("nomic_bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("nomic_bert", {"rotary_emb_fraction": 0.5}, "rotary_emb_fraction"),
        ("nomic_bert", {"prenorm": True}, "prenorm"),
        ("nomic_bert", {"rope_parameters": YARN}, "rope scaling is"),
        ("umt5", {"feed_forward_proj": "gated-silu"}, "feed_forward_proj"),
    ],
)
def test_refused(case, changes, words, llama, refused):
    write_json(llama / "config.json", CONFIGS[case] | changes)
    refused(words, llama)


def test_an_adapter_file_for_a_classifiers_head(folder, refused):
    adapter(folder, {"head.dense.lora_A.weight": (4, 64), "head.dense.lora_B.weight": (64, 4)})
    write_json(folder / "config.json", CONFIGS["modernbert-reranker"])
    refused("changes 'cls.weight', so llama.cpp cannot apply", folder, "f16")

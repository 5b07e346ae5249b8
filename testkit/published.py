"""Tiny random models whose config.json and tokenizer have the form that their makers publish."""

import numpy as np

from ggmlq.checkpoints.tokenizers.bpe import SPLIT_PATTERNS

from .checkpoints import write_json
from .encoders import add_modules
from .oracles import bpe_tokenizer, corpus

FULL, SLIDING = "full_attention", "sliding_attention"
_SIZES = {
    "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 5,
    "vocab_size": 720, "max_position_embeddings": 320, "bos_token_id": 0, "eos_token_id": 1,
    "pad_token_id": 1,
}  # fmt: skip
_DECODER = _SIZES | {"num_key_value_heads": 2, "rope_theta": 300.0}
_YARN = {
    "rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 40, "beta_fast": 32,
    "beta_slow": 1, "attention_factor": 1.2079441541679836,
}  # fmt: skip
_OLMO3 = _DECODER | {"model_type": "olmo3", "sliding_window": 12, "rope_theta": 500_000}
_LLAMA4 = _DECODER | {
    "model_type": "llama4_text", "head_dim": 32, "intermediate_size": 64,
    "intermediate_size_mlp": 96, "num_local_experts": 4, "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 1, "no_rope_layers": [], "attention_chunk_size": 8192,
}  # fmt: skip
_MODERNBERT = _SIZES | {
    "model_type": "modernbert", "local_attention": 16, "global_attn_every_n_layers": 3,
    "global_rope_theta": 900.0, "local_rope_theta": 50.0, "position_embedding_type": "absolute",
    "cls_token_id": 0, "sep_token_id": 1, "layer_norm_eps": 1e-5, "norm_eps": 1e-5,
}  # fmt: skip
_RERANKER = _MODERNBERT | {"architectures": ["ModernBertForSequenceClassification"]}
_UMT5 = {
    "model_type": "umt5", "d_model": 64, "d_ff": 96, "d_kv": 16, "num_heads": 4, "num_layers": 3,
    "num_decoder_layers": 3, "vocab_size": 720, "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False, "decoder_start_token_id": 0, "n_positions": 160,
}  # fmt: skip
CONFIGS = {
    "cohere2": _DECODER | {
        "model_type": "cohere2", "architectures": ["Cohere2ForCausalLM"], "head_dim": 16,
        "logit_scale": 0.25, "sliding_window": 12, "sliding_window_pattern": 4, "rotary_pct": 1.0,
        "order_of_interleaved_layers": "local_attn_first", "position_embedding_type": "rope_gptj",
        "layer_norm_eps": 1e-5,
    },
    "glm": _DECODER | {
        "model_type": "glm", "architectures": ["GlmForCausalLM"], "head_dim": 16,
        "attention_bias": True, "partial_rotary_factor": 0.5, "rms_norm_eps": 1.5625e-7,
    },
    "glm4": _DECODER | {
        "model_type": "glm4", "architectures": ["Glm4ForCausalLM"], "head_dim": 32,
        "attention_bias": True, "partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5,
    },
    "glm4_moe_lite": _DECODER | {
        "model_type": "glm4_moe_lite", "architectures": ["Glm4MoeLiteForCausalLM"],
        "num_key_value_heads": 4, "num_hidden_layers": 3, "first_k_dense_replace": 1,
        "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1,
        "topk_group": 1, "topk_method": "noaux_tc", "norm_topk_prob": True, "q_lora_rank": 32,
        "routed_scaling_factor": 1.8, "moe_intermediate_size": 32, "kv_lora_rank": 32,
        "qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 32, "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
    },
    "minimax_m2": _DECODER | {
        "model_type": "minimax_m2", "architectures": ["MiniMaxM2ForCausalLM"], "head_dim": 32,
        "num_hidden_layers": 2, "rotary_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2,
        "scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "use_mtp": True,
        "qk_norm_type": "per_layer", "shared_intermediate_size": 0, "sliding_window": None,
        "rms_norm_eps": 1e-6,
    },
    "olmo2": _DECODER | {
        "model_type": "olmo2", "architectures": ["Olmo2ForCausalLM"], "rms_norm_eps": 1e-6
    },
    "olmo3": _OLMO3 | {
        "architectures": ["Olmo3ForCausalLM"], "rope_scaling": _YARN, "rms_norm_eps": 1e-6,
        "layer_types": [SLIDING] * 3 + [FULL, SLIDING],
    },
    "scout": _LLAMA4 | {
        "architectures": ["Llama4ForCausalLM"], "use_qk_norm": True, "rms_norm_eps": 1e-5,
        "rope_scaling": {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0,
                         "high_freq_factor": 1.0, "original_max_position_embeddings": 64},
    },
    "maverick": _LLAMA4 | {
        "architectures": ["Llama4ForCausalLM"], "use_qk_norm": False, "rms_norm_eps": 1e-5,
        "num_local_experts": 128, "interleave_moe_layer_step": 2, "intermediate_size": 32,
        "num_hidden_layers": 4,
    },
    "modernbert": _MODERNBERT | {"architectures": ["ModernBertModel"]},
    "modernbert-masked": _MODERNBERT | {
        "architectures": ["ModernBertForMaskedLM"], "hidden_activation": "silu",
        "global_attn_every_n_layers": 2,
    },
    "modernbert-reranker": _RERANKER | {"classifier_pooling": "mean", "id2label": {"0": "score"}},
    "modernbert-classifier": _RERANKER | {"id2label": {"0": "negative", "1": "positive"}},
    "nomic_bert": _SIZES | {
        "model_type": "nomic_bert", "architectures": ["NomicBertModel"], "n_positions": 8192,
        "activation_function": "swiglu", "causal": False, "prenorm": False, "qkv_proj_bias": False,
        "mlp_fc1_bias": False, "mlp_fc2_bias": False, "rotary_emb_base": 1000,
        "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "rotary_emb_scale_base": None,
        "n_embd": 64, "n_inner": 96, "n_head": 4, "n_layer": 5, "layer_norm_epsilon": 1e-12,
        "max_trained_positions": 2048, "type_vocab_size": 2,
    },
    "umt5": _UMT5 | {"architectures": ["UMT5ForConditionalGeneration"]},
    "umt5-encoder": _UMT5 | {"architectures": ["UMT5EncoderModel"]},
}  # fmt: skip
# The pattern that each splits with, and whether it keeps the matches or isolates them.
_SPLITS = {
    "glm": ("llama-bpe", False), "glm4": ("llama-bpe", False), "llama4_text": ("gpt-4o", False),
    "glm4_moe_lite": ("llama-bpe", False), "minimax_m2": ("gpt-4o", True),
    "olmo2": ("llama-bpe", True), "olmo3": ("llama-bpe", True),
}  # fmt: skip


def _framed(tokenizer, first, last):
    from tokenizers.processors import TemplateProcessing

    numbers = [(text, tokenizer.token_to_id(text)) for text in (first, last)]
    single = f"{first} $A {last}"
    tokenizer.post_processor = TemplateProcessing(single, f"{single} $B {last}", numbers)
    return tokenizer


def _wordpiece():
    from tokenizers import BertWordPieceTokenizer

    tokenizer = BertWordPieceTokenizer()
    tokenizer.train_from_iterator(corpus(), 700, show_progress=False)
    return _framed(tokenizer._tokenizer, "[CLS]", "[SEP]")


def _unigram_with_bytes():
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

    special = ["<pad>", "</s>", "<s>", "<unk>"]
    texts = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    words = (text.replace("Ġ", "▁") for text in bpe_tokenizer().get_vocab())
    texts += sorted(word for word in words if word.lstrip("▁").isalpha() or word == "▁")[:400]
    scores = np.random.default_rng(0).uniform(-9, -5, len(texts)).tolist()
    tokenizer = Tokenizer(models.Unigram(list(zip(texts, scores, strict=True)), unk_id=3))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Replace(Regex(" {2,}"), " ")
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    return tokenizer


def _tokenizer(model_type):
    from tokenizers import Regex
    from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

    if model_type == "umt5":
        return _unigram_with_bytes()
    if model_type == "nomic_bert":
        return _wordpiece()
    if model_type == "modernbert":
        return _framed(bpe_tokenizer(), "<s>", "</s>")
    if model_type == "cohere2":
        tokenizer, steps = bpe_tokenizer(), [Digits(True), ByteLevel(add_prefix_space=False)]
    else:
        name, keeps = _SPLITS[model_type]
        split = Split(Regex(SPLIT_PATTERNS[name]), "removed" if keeps else "isolated", keeps)
        tokenizer = bpe_tokenizer(SPLIT_PATTERNS[name])
        steps = [split, ByteLevel(add_prefix_space=False, use_regex=False)]
    tokenizer.pre_tokenizer = Sequence(steps)
    return tokenizer


def save_tokenizer(folder, model_type):
    _tokenizer(model_type).save(str(folder / "tokenizer.json"))


def published_model(folder, case, **changes):
    """Saves the case's model, with norms and biases random too, and returns it."""
    import torch
    import transformers

    torch.set_num_threads(1)
    torch.manual_seed(0)
    values = CONFIGS[case] | changes
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", values)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, values["architectures"][0])(config).eval()
    if values.get("tie_word_embeddings") is False and hasattr(model, "lm_head"):  # UMT5 ignores it.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, tensor in model.state_dict().items():
        spread = 0.2 if tensor.ndim == 1 else 1 if "relative" in name else 0.125
        spread /= 3 if name.endswith("Attention.q.weight") else 1  # T5 does not scale its scores.
        tensor.normal_(float(tensor.ndim == 1 and name.endswith("weight")), spread)
    model.save_pretrained(folder)
    write_json(folder / "config.json", values)
    save_tokenizer(folder, values["model_type"])
    if values["architectures"][0].endswith("BertModel"):
        add_modules(folder, Pooling={"pooling_mode": "mean"})
    return model

"""GPT-2."""

from ..family import Family, Table
from ..parts.tables import module
from ..tokenizers.vocabulary import TokenizerQuirks


class Gpt2(Family):
    architecture = "gpt2"
    tokenizer = TokenizerQuirks(own_class=("GPT2Tokenizer", "gpt-2"))

    @property
    def table(self) -> Table:
        layer, width, inner = "transformer.h.{n}", "n_embd", "n_inner"
        conv1d: Table = {"transpose": True, "bias": True}
        return {
            "optional_prefix": "transformer.",
            "layers": "n_layer",
            "defaults": {inner: "4 * n_embd", "n_positions": "n_ctx", "layer_norm_epsilon": 1e-5,
                         "vocab_size": 50257, "tie_word_embeddings": True},
            "requires": {
                "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"],
                "scale_attn_weights": [True],
                "scale_attn_by_inverse_layer_idx": [False],
            },
            "metadata": {
                "block_count": "n_layer",
                "context_length": "n_positions",
                "embedding_length": width,
                "feed_forward_length": inner,
                "attention.head_count": "n_head",
                "attention.layer_norm_epsilon": {"float": "layer_norm_epsilon"},
            },
            "tensors": [
                module("transformer.wte", "token_embd", "vocab_size", width),
                module("lm_head", "output", "vocab_size", width, tied_to="transformer.wte.weight"),
                module("transformer.wpe", "position_embd", "n_positions", width, float32=True),
                module("transformer.ln_f", "output_norm", width, bias=True),
                module(f"{layer}.ln_1", "blk.{n}.attn_norm", width, bias=True),
                module(f"{layer}.ln_2", "blk.{n}.ffn_norm", width, bias=True),
                module(f"{layer}.attn.c_attn", "blk.{n}.attn_qkv", "3 * n_embd", width, **conv1d),
                module(f"{layer}.attn.c_proj", "blk.{n}.attn_output", width, width, **conv1d),
                module(f"{layer}.mlp.c_fc", "blk.{n}.ffn_up", inner, width, **conv1d),
                module(f"{layer}.mlp.c_proj", "blk.{n}.ffn_down", width, inner, **conv1d),
                {"from": f"{layer}.attn.bias", "drop": True},
                {"from": f"{layer}.attn.masked_bias", "drop": True},
            ],
        }  # fmt: skip

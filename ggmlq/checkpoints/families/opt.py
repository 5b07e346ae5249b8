"""OPT, which llama.cpp runs as GPT-2.

OPT is GPT-2 with ReLU, and GELU(kx) / k is within 0.17 / k of ReLU(x). Dividing fc2 by all of k
would make its blocks' scales subnormal. So the residual stream keeps a part of the factor, which no
layer norm sees.
"""

from ...model.model import LazyModel
from ..family import MODEL_TYPE_KEY, Family, Table
from ..parts.tables import module
from .gpt2 import Gpt2

# These are k and that part. They are powers of two, so that scaling is exact.
_SHARPNESS, _RESIDUAL = 64, 8


class Opt(Gpt2):
    @property
    def table(self) -> Table:
        decoder, width, inner = "model.decoder", "hidden_size", "ffn_dim"
        layer, embedding = f"{decoder}.layers.{{n}}", f"{decoder}.embed_tokens"
        qkv = [f"{layer}.self_attn.{x}_proj" for x in "qkv"]
        return {
            "optional_prefix": "model.",
            "layers": "num_hidden_layers",
            "defaults": {"vocab_size": 50272, "tie_word_embeddings": True},
            "requires": {
                "activation_function": ["relu"],
                "do_layer_norm_before": [True],
                "_remove_final_layer_norm": [False],
                "enable_bias": [True],
                "layer_norm_elementwise_affine": [True],
            },
            "metadata": {
                MODEL_TYPE_KEY: {"string": "opt"},
                "block_count": "num_hidden_layers",
                "context_length": "max_position_embeddings",
                "embedding_length": width,
                "feed_forward_length": inner,
                "attention.head_count": "num_attention_heads",
                "attention.layer_norm_epsilon": 1e-5 * _RESIDUAL**2,
            },
            "tensors": [
                module(embedding, "token_embd", "vocab_size", width, scale=_RESIDUAL),
                module("lm_head", "output", "vocab_size", width, scale=_RESIDUAL,
                       tied_to=f"{embedding}.weight"),
                module(f"{decoder}.embed_positions", "position_embd", "max_position_embeddings",
                       width, rows=[2], scale=_RESIDUAL, float32=True),
                module(f"{decoder}.final_layer_norm", "output_norm", width, bias=True,
                       scale=1 / _RESIDUAL),
                module(f"{layer}.self_attn_layer_norm", "blk.{n}.attn_norm", width, bias=True),
                module(f"{layer}.final_layer_norm", "blk.{n}.ffn_norm", width, bias=True),
                module(qkv, "blk.{n}.attn_qkv", f"3 * {width}", width, bias=True),
                module(f"{layer}.self_attn.out_proj", "blk.{n}.attn_output", width, width,
                       bias=True, scale=_RESIDUAL),
                module(f"{layer}.fc1", "blk.{n}.ffn_up", inner, width, bias=True, scale=_SHARPNESS),
                module(f"{layer}.fc2", "blk.{n}.ffn_down", width, inner,
                       scale=_RESIDUAL / _SHARPNESS),
                {"from": f"{layer}.fc2.bias", "to": "blk.{n}.ffn_down.bias", "shape": [width],
                 "scale": _RESIDUAL},
            ],
        }  # fmt: skip

    def for_file(self, model: LazyModel) -> Family | None:
        return self if model.setting(MODEL_TYPE_KEY) == "opt" else None

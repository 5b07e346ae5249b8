"""GPT-NeoX and Pythia."""

import re

from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...settings import Settings
from ..family import Checkpoint, Extras, Family, Table
from ..parts.rope import partial_rope
from ..parts.tables import module, regrouped, with_own_output
from ..tokenizers.vocabulary import TokenizerQuirks


class GptNeoX(Family):
    architecture = "gptneox"
    tokenizer = TokenizerQuirks(("GPTNeoXTokenizer", "gpt-2"), renames={"gpt-2": "olmo"})

    @property
    def table(self) -> Table:
        layer, width, inner = "gpt_neox.layers.{n}", "hidden_size", "intermediate_size"
        heads, embedding = "num_attention_heads", "gpt_neox.embed_in"
        return {
            "optional_prefix": "gpt_neox.",
            "layers": "num_hidden_layers",
            "defaults": {
                "head_dim": f"{width} / {heads}", "layer_norm_eps": 1e-5, "vocab_size": 50432,
                "max_position_embeddings": 2048, "use_parallel_residual": True,
            },
            "requires": {
                "hidden_act": ["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"],
                "attention_bias": [True],
            },
            "metadata": {
                "block_count": "num_hidden_layers",
                "context_length": "max_position_embeddings",
                "embedding_length": width,
                "feed_forward_length": inner,
                "attention.head_count": heads,
                "attention.layer_norm_epsilon": {"float": "layer_norm_eps"},
            },
            "tensors": [
                module(embedding, "token_embd", "vocab_size", width),
                module("lm_head", "output", "vocab_size", width, tied_to=f"{embedding}.weight"),
                module("gpt_neox.final_layer_norm", "output_norm", width, bias=True),
                module(f"{layer}.input_layernorm", "blk.{n}.attn_norm", width, bias=True),
                module(f"{layer}.post_attention_layernorm", "blk.{n}.ffn_norm", width, bias=True),
                # Each head has its Q, K and V together; llama.cpp wants all of Q, then K, then V.
                module(f"{layer}.attention.query_key_value", "blk.{n}.attn_qkv", f"3 * {width}",
                       width, bias=True, steps=[regrouped(heads, 3)]),
                module(f"{layer}.attention.dense", "blk.{n}.attn_output", width, width, bias=True),
                module(f"{layer}.mlp.dense_h_to_4h", "blk.{n}.ffn_up", inner, width, bias=True),
                module(f"{layer}.mlp.dense_4h_to_h", "blk.{n}.ffn_down", width, inner, bias=True),
                {"from": f"{layer}.attention.bias", "drop": True},
                {"from": f"{layer}.attention.masked_bias", "drop": True},
                {"from": "*.rotary_emb.inv_freq", "drop": True},
            ],
        }  # fmt: skip

    def configure(self, checkpoint: Checkpoint) -> Settings:
        """Reads the names that older configs have for the rotary settings."""
        config = checkpoint.config
        return config.changed(
            rope_theta=config.positive("rotary_emb_base", 10000),
            partial_rotary_factor=config.positive("rotary_pct", 0.25),
        )

    def extras(self, config: Settings) -> Extras:
        parallel = Value.of(Kind.BOOL, config.flag("use_parallel_residual"))
        return Extras(partial_rope(config).values | {"use_parallel_residual": parallel}, [])

    def rename(self, name: str) -> str:
        return re.sub("^embed_out", "lm_head", name)

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        return with_own_output(model)

    def stored_name(self, name: str, model: LazyModel) -> str:
        return name.replace("lm_head", "embed_out")

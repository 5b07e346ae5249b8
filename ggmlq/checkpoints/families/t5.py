"""T5, Flan-T5 and UMT5, whole or as the encoder alone."""

from dataclasses import dataclass, replace

import numpy as np

from ...model import views
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, listed
from ...remarks import note
from ..family import Checkpoint, Family, Table
from ..parts.classifiers import model_class
from ..parts.tables import module, stated_scale, varied
from ..tokenizers.vocabulary import TokenizerQuirks

_WIDTH, _INNER, _HEADS_WIDTH = "d_model", "d_ff", "num_heads * d_kv"
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_SCALE_KEY = "ggmlq.output_scale"


@dataclass(frozen=True)
class T5Encoder(Family):
    gated: bool = False
    own_biases: bool = False  # Each layer has position biases, as in UMT5, and not just the first.

    architecture = "t5encoder"

    @property
    def table(self) -> Table:
        return {
            "defaults": {
                "num_decoder_layers": "num_layers", "n_positions": 512, "layer_norm_epsilon": 1e-6,
                "relative_attention_num_buckets": 32, "tie_word_embeddings": True,
            },
            "requires": {
                "feed_forward_proj": ["relu", "gated-gelu"],
                "relative_attention_max_distance": [128],
            },
            "metadata": {
                "block_count": "num_layers",
                "context_length": "n_positions",
                "embedding_length": _WIDTH,
                "feed_forward_length": _INNER,
                "attention.head_count": "num_heads",
                "attention.key_length": "d_kv",
                "attention.value_length": "d_kv",
                "attention.layer_norm_epsilon": {"float": "layer_norm_epsilon"},
                "attention.layer_norm_rms_epsilon": {"float": "layer_norm_epsilon"},
                "attention.relative_buckets_count": "relative_attention_num_buckets",
            },
            "tensors": [
                module("shared", "token_embd", "vocab_size", _WIDTH),
                module("encoder.final_layer_norm", "enc.output_norm", _WIDTH),
                *_stack("encoder", "num_layers", self),
            ],
        }  # fmt: skip

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        unused = [tensor for tensor in stored if tensor.name.startswith(("decoder.", "lm_head."))]
        if unused:
            note(f"Left out, since only the encoder is run: {listed(unused)}.")
        return _with_one_embedding([tensor for tensor in stored if tensor not in unused])

    def for_file(self, model: LazyModel) -> Family | None:
        return T5Encoder(*_form_of(model))


@dataclass(frozen=True)
class T5(T5Encoder):
    # The first T5 scales its last activations down. llama.cpp does not, so the last norm must.
    output_scale: float = 1

    architecture = "t5"

    @property
    def table(self) -> Table:
        rules = [
            module("lm_head", "output", "vocab_size", _WIDTH, tied_to="shared.weight"),
            module("decoder.final_layer_norm", "dec.output_norm", _WIDTH, scale=self.output_scale),
            *_stack("decoder", "num_decoder_layers", self),
            {"from": "*.EncDecAttention.relative_attention_bias.weight", "drop": True},
        ]
        metadata = {
            "decoder_block_count": "num_decoder_layers",
            _SCALE_KEY: {"float": self.output_scale},
        }
        return varied(super().table, rules=rules, metadata=metadata)

    @property
    def other_forms(self) -> tuple[Family, ...]:
        return (T5Encoder(),)

    def for_checkpoint(self, checkpoint: Checkpoint) -> Family:
        folder, config = checkpoint
        gated = config.get("feed_forward_proj", "gated-gelu" if self.gated else "") == "gated-gelu"
        if model_class(config).endswith("T5EncoderModel") or folder.find("modules.json"):
            return T5Encoder(gated, self.own_biases)
        is_scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
        scale = float(np.float32(config.count(_WIDTH) ** -0.5)) if is_scaled else 1
        return T5(gated, self.own_biases, scale)

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        return _with_one_embedding(stored)

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        folder, config = checkpoint
        key = "decoder_start_token_id"
        holders = (config, folder.settings("generation_config.json"))
        most = config.count("vocab_size") - 1
        stated = [holder.count(key, 0, most) for holder in holders if holder.get(key) is not None]
        number = stated[-1] if stated else model.setting("tokenizer.ggml.padding_token_id", 0)
        return model.with_counts({key: number})

    def for_file(self, model: LazyModel) -> Family | None:
        return T5(*_form_of(model), stated_scale(model, _SCALE_KEY))


@dataclass(frozen=True)
class Umt5(T5):
    gated: bool = True
    own_biases: bool = True

    tokenizer = TokenizerQuirks(keeps_byte_tokens=True)


def _stack(side: str, count: str, form: T5Encoder) -> list[Table]:
    block, target = f"{side}.block.{{n}}.layer", f"{side[:3]}.blk.{{n}}"
    rules = _attention(f"{block}.0", "SelfAttention", f"{target}.attn", layers=count)
    if side == "decoder":
        rules += _attention(f"{block}.1", "EncDecAttention", f"{target}.cross_attn", layers=count)
    last = f"{block}.{2 if side == 'decoder' else 1}"
    dense = f"{last}.DenseReluDense"
    inputs = {"wi_0": "ffn_gate", "wi_1": "ffn_up"} if form.gated else {"wi": "ffn_up"}
    biased = "{n}" if form.own_biases else "0"
    return [
        *rules,
        module(f"{side}.block.{biased}.layer.0.SelfAttention.relative_attention_bias",
               f"{side[:3]}.blk.{biased}.attn_rel_b", "relative_attention_num_buckets", "num_heads",
               float32=True, layers=count),
        module(f"{last}.layer_norm", f"{target}.ffn_norm", _WIDTH, layers=count),
        *(module(f"{dense}.{name}", f"{target}.{part}", _INNER, _WIDTH, layers=count)
          for name, part in inputs.items()),
        module(f"{dense}.wo", f"{target}.ffn_down", _WIDTH, _INNER, layers=count),
    ]  # fmt: skip


def _attention(block: str, kind: str, target: str, **layers: str) -> list[Table]:
    return [
        module(f"{block}.layer_norm", f"{target}_norm", _WIDTH, **layers),
        *(module(f"{block}.{kind}.{x}", f"{target}_{x}", _HEADS_WIDTH, _WIDTH, **layers)
          for x in "qkv"),
        module(f"{block}.{kind}.o", f"{target}_o", _WIDTH, _HEADS_WIDTH, **layers),
    ]  # fmt: skip


def _with_one_embedding(stored: list[LazyTensor]) -> list[LazyTensor]:
    """Keeps one of the embedding's three names. A copy that differs stays, to be refused."""
    copies = [tensor for name in _EMBEDDINGS for tensor in stored if tensor.name == name]
    if not copies:
        return stored
    same = [copies[0], *(copy for copy in copies[1:] if views.same_values(copy, copies[0]))]
    rest = [tensor for tensor in stored if tensor not in same]
    return [replace(copies[0], name=_EMBEDDINGS[0]), *rest]


def _form_of(model: LazyModel) -> tuple[bool, bool]:
    """Says whether a file has gates, and position biases past its first layer."""
    names = {tensor.name for tensor in model.tensors}
    has_gates = any(name.endswith("ffn_gate.weight") for name in names)
    return has_gates, "enc.blk.1.attn_rel_b.weight" in names

"""T5 and Flan-T5, whole or as the encoder alone."""

from dataclasses import replace
from functools import cache

from ...model import views
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...model.tensor import LazyTensor, Role, Tags, TensorInfo, listed
from ...remarks import note
from ...runtimes.tags import ggml_tags
from ...settings import Settings
from ..family import Checkpoint, Family, Table
from ..parts.classifiers import model_class
from ..parts.tables import FEED_FORWARD, PRE_NORM, module, same_input

_WIDTH, _INNER, _HEADS_WIDTH = "d_model", "d_ff", "num_heads * d_kv"
_EMBEDDINGS = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
_POSITION_BIAS = "attn_rel_b.weight"


def _attention(block: str, kind: str, target: str, **layers: str) -> list[Table]:
    return [
        module(f"{block}.layer_norm", f"{target}_norm", _WIDTH, **layers),
        *(module(f"{block}.{kind}.{x}", f"{target}_{x}", _HEADS_WIDTH, _WIDTH, **layers)
          for x in "qkv"),
        module(f"{block}.{kind}.o", f"{target}_o", _WIDTH, _HEADS_WIDTH, **layers),
    ]  # fmt: skip


def _stack(side: str, count: str, gated: bool) -> list[Table]:
    block, target = f"{side}.block.{{n}}.layer", f"{side[:3]}.blk.{{n}}"
    rules = _attention(f"{block}.0", "SelfAttention", f"{target}.attn", layers=count)
    if side == "decoder":
        rules += _attention(f"{block}.1", "EncDecAttention", f"{target}.cross_attn", layers=count)
    last = f"{block}.{2 if side == 'decoder' else 1}"
    dense = f"{last}.DenseReluDense"
    inputs = {"wi_0": "ffn_gate", "wi_1": "ffn_up"} if gated else {"wi": "ffn_up"}
    return [
        *rules,
        module(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias",
               f"{side[:3]}.blk.0.attn_rel_b", "relative_attention_num_buckets", "num_heads",
               float32=True),
        module(f"{last}.layer_norm", f"{target}.ffn_norm", _WIDTH, layers=count),
        *(module(f"{dense}.{name}", f"{target}.{part}", _INNER, _WIDTH, layers=count)
          for name, part in inputs.items()),
        module(f"{dense}.wo", f"{target}.ffn_down", _WIDTH, _INNER, layers=count),
    ]  # fmt: skip


def _table(gated: bool, decodes: bool) -> Table:
    metadata: Table = {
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
    }
    tensors = [
        module("shared", "token_embd", "vocab_size", _WIDTH),
        module("encoder.final_layer_norm", "enc.output_norm", _WIDTH),
        *_stack("encoder", "num_layers", gated),
    ]
    if decodes:
        metadata["decoder_block_count"] = "num_decoder_layers"
        metadata["ggmlq.output_scale"] = {"float": "output_scale"}  # for merging adapters later
        tensors += [
            module("lm_head", "output", "vocab_size", _WIDTH, tied_to="shared.weight"),
            module("decoder.final_layer_norm", "dec.output_norm", _WIDTH, scale="output_scale"),
            *_stack("decoder", "num_decoder_layers", gated),
            {"from": "*.EncDecAttention.relative_attention_bias.weight", "drop": True},  # unused
        ]
    return {
        "defaults": {
            "num_decoder_layers": "num_layers", "n_positions": 512, "layer_norm_epsilon": 1e-6,
            "relative_attention_num_buckets": 32, "tie_word_embeddings": True, "output_scale": 1,
        },
        "requires": {
            "feed_forward_proj": ["relu", "gated-gelu"],
            "relative_attention_max_distance": [128],
        },
        "metadata": metadata,
        "tensors": tensors,
    }  # fmt: skip


def _with_output_scale(checkpoint: Checkpoint) -> Settings:
    """The first T5 scales its last activations down. llama.cpp does not, so the last norm must."""
    config = checkpoint.config
    is_scaled = config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True))
    scale = config.count(_WIDTH) ** -0.5 if is_scaled else 1
    return config.changed(output_scale=scale)


def _with_one_embedding(stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
    """Any of its three names may be saved. A copy that differs stays, to be refused by name."""
    copies = [tensor for name in _EMBEDDINGS for tensor in stored if tensor.name == name]
    if not copies:
        return stored
    same = [copies[0], *(copy for copy in copies[1:] if views.same_values(copy, copies[0]))]
    rest = [tensor for tensor in stored if tensor not in same]
    return [replace(copies[0], name=_EMBEDDINGS[0]), *rest]


def _encoder_alone(stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
    unused = [tensor for tensor in stored if tensor.name.startswith(("decoder.", "lm_head."))]
    if unused:
        note(f"Left out, since only the encoder is run: {listed(unused)}.")
    return _with_one_embedding([tensor for tensor in stored if tensor not in unused], checkpoint)


def _with_start_token(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    folder, config = checkpoint
    key = "decoder_start_token_id"
    holders = (config, folder.settings("generation_config.json"))
    most = config.count("vocab_size") - 1
    stated = [holder.count(key, 0, most) for holder in holders if holder.get(key) is not None]
    number = stated[-1] if stated else model.setting("tokenizer.ggml.padding_token_id", 0)
    return replace(model, metadata=model.metadata | {f"t5.{key}": Value.of(Kind.U32, number)})


def _tags(tensor: TensorInfo) -> Tags:
    tags = ggml_tags(tensor)
    return tags._replace(like=Role.O) if tags.part.endswith("attn_o.weight") else tags


def _norm_before_cross_attention(tags: Tags) -> str | None:
    reads_encoder = tags.part in ("cross_attn_k.weight", "cross_attn_v.weight")
    return "enc.output_norm.weight" if reads_encoder else None


def _has_gates(model: LazyModel) -> bool:
    return any(tensor.name.endswith("ffn_gate.weight") for tensor in model.tensors)


def _layout(checkpoint: Checkpoint) -> Family:
    folder, config = checkpoint
    gated = config.get("feed_forward_proj") == "gated-gelu"
    only_encodes = model_class(config) == "T5EncoderModel" or folder.find("modules.json")
    return _encoder(gated) if only_encodes else _whole(gated)


@cache
def _whole(gated: bool) -> Family:
    return Family(
        architecture="t5",
        recognises=_has_gates if gated else None,
        tag=_tags,
        model_types=("t5",),
        variant=_layout,
        configure=_with_output_scale,
        prepare=_with_one_embedding,
        table=_table(gated, decodes=True),
        finish=_with_start_token,
        norm_before=PRE_NORM
        | same_input("cross_attn_norm", "cross_attn_q")
        | same_input("dec.output_norm", "output"),
        norm_elsewhere=_norm_before_cross_attention,
        matrices_before=FEED_FORWARD,
        # T5's gains mostly undo a very uneven residual stream. Taken at face value, they doubled
        # the error of some of t5-small's query and key matrices.
        damps_estimates=True,
        # In t5-small and flan-t5-small its errors cost a fifth to a quarter of all the layers'.
        embedding_sensitivity=8,
        stacks={"enc.blk": "block_count", "dec.blk": "decoder_block_count"},
        shared_from_first_layer=(_POSITION_BIAS,),
    )


@cache
def _encoder(gated: bool) -> Family:
    return replace(
        _whole(gated),
        architecture="t5encoder",
        prepare=_encoder_alone,
        table=_table(gated, decodes=False),
        finish=lambda model, checkpoint: model,
        predicts_tokens=False,
        stacks={"enc.blk": "block_count"},
    )


FAMILIES = [_whole(True), _whole(False), _encoder(True), _encoder(False)]

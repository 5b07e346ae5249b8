"""Whisper, which whisper.cpp reads from legacy files."""

import struct
from collections.abc import Sequence
from functools import partial

from ..containers.legacy import Dialect, Walk, is_ftype_word
from ..errors import BadValueError, printable
from ..model.model import LazyModel
from ..model.tensor import TensorInfo
from ..qtype import QType
from .family import Checkpoint, Family, LegacyLoader, Table
from .naming import legacy_tags
from .tables import module
from .whisper_header import filters_and_vocabulary

_QUANTIZED = r"(?!(encoder\.conv[12]\.bias|(en|de)coder\.positional_embedding)$).*"
_CONVOLUTIONS = ("encoder.conv1.weight", "encoder.conv2.weight")


def _layers(side: str, attentions: dict[str, str]) -> list[Table]:
    width, inner = "d_model", "4 * d_model"  # the loader knows no other
    modules: list[tuple[str, str, tuple[str, ...]]] = [
        ("final_layer_norm", "mlp_ln", (width,)),
        ("fc1", "mlp.0", (inner, width)),
        ("fc2", "mlp.2", (width, inner)),
    ]
    for source, target in attentions.items():
        modules.append((f"{source}_layer_norm", f"{target}_ln", (width,)))
        for short, long in (("q", "query"), ("k", "key"), ("v", "value"), ("out", "out")):
            modules.append((f"{source}.{short}_proj", f"{target}.{long}", (width, width)))
    return [
        module(f"model.{side}.layers.{{n}}.{source}", f"{side}.blocks.{{n}}.{target}", *shape,
                bias=not target.endswith("key"), layers=f"{side}_layers")
        for source, target, shape in modules
    ]  # fmt: skip


def _table() -> Table:
    width, embedding = "d_model", "model.decoder.embed_tokens"
    return {
        "optional_prefix": "model.",
        "defaults": {"tie_word_embeddings": True, "num_mel_bins": 80, "vocab_size": 51865,
                     "max_source_positions": 1500, "max_target_positions": 448},
        "requires": {"activation_function": ["gelu"], "scale_embedding": [False]},
        "metadata": {  # the legacy header, in its order
            "n_vocab": "vocab_size",
            "n_audio_ctx": "max_source_positions",
            "n_audio_state": width,
            "n_audio_head": "encoder_attention_heads",
            "n_audio_layer": "encoder_layers",
            "n_text_ctx": "max_target_positions",
            "n_text_state": width,
            "n_text_head": "decoder_attention_heads",
            "n_text_layer": "decoder_layers",
            "n_mels": "num_mel_bins",
        },
        "tensors": [
            module(embedding, "decoder.token_embedding", "vocab_size", width),
            module("proj_out", "proj_out", "vocab_size", width, tied_to=f"{embedding}.weight"),
            module("model.encoder.conv1", "encoder.conv1", width, "num_mel_bins", 3),
            module("model.encoder.conv2", "encoder.conv2", width, width, 3),
            *({"from": f"model.encoder.{conv}.bias", "to": f"encoder.{conv}.bias",
               "shape": [width, 1]} for conv in ("conv1", "conv2")),
            *({"from": f"model.{side}.embed_positions.weight", "to": f"{side}.positional_embedding",
               "shape": [f"max_{end}_positions", width], "float32": True}
              for side, end in (("encoder", "source"), ("decoder", "target"))),
            module("model.encoder.layer_norm", "encoder.ln_post", width, bias=True),
            module("model.decoder.layer_norm", "decoder.ln", width, bias=True),
            *_layers("encoder", {"self_attn": "attn"}),
            *_layers("decoder", {"self_attn": "attn", "encoder_attn": "cross_attn"}),
        ],
    }  # fmt: skip


_TABLE = _table()


def _refuse_own_output(model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
    if any(tensor.name == "proj_out.weight" for tensor in model.tensors):
        raise BadValueError(
            f"{printable(model.path)}: 'proj_out.weight' is not tied to the token embedding, and "
            "whisper.cpp has only one tensor for both."
        )
    return model


def _has_signs(words: Sequence[int]) -> bool:
    """The filters' own count repeats n_mels."""
    return is_ftype_word(words[11]) and words[12] == words[10] > 0


def _walk(walk: Walk) -> None:
    walk.fields(" ".join([*_TABLE["metadata"], "ftype"]))
    mels, bins = struct.unpack("<2I", walk.take(8))
    walk.take(4 * mels * bins, "the mel filters")
    walk.vocabulary()
    walk.records()


def _float_type(tensor: TensorInfo, weights: QType) -> QType:
    if tensor.name not in _CONVOLUTIONS:
        return QType.F32
    return QType.F32 if weights is QType.F32 else QType.F16


_LOADER = LegacyLoader(
    "Whisper",
    Dialect("whisper", _has_signs, _walk),
    newest_type=QType.MXFP4,
    float_type=_float_type,
    header=filters_and_vocabulary,
)
FAMILIES = [
    Family(
        architecture="whisper",
        loader=_LOADER,
        tag=partial(legacy_tags, _QUANTIZED),
        model_types=("whisper",),
        table=_TABLE,
        finish=_refuse_own_output,
    )
]

"""Whisper, which whisper.cpp reads from legacy files with mel filters and a vocabulary."""

import math
import struct

import numpy as np

from ...errors import BadValueError, printable, quoted
from ...files.folder import Folder
from ...files.legacy import vocabulary_bytes
from ...kernels.array_checks import Floats
from ...model.model import LazyModel
from ...runtimes.legacy_loaders import WHISPER
from ..family import Checkpoint, Family, Table
from ..parts.tables import module
from ..tokenizers.bpe import byte_letters
from ..tokenizers.vocabulary import tokens_by_number

# whisper.cpp computes its spectrogram with these, whatever the file says.
_AUDIO = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160}
_BINS = _AUDIO["n_fft"] // 2 + 1
_MAX_MELS = 1024
# Slaney's mel scale is linear up to this knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MEL, _LOG_STEP = 1000, 15, math.log(6.4) / 27
# whisper.cpp knows the special tokens by these ids. It takes each further token for a language.
_ENGLISH_TOKENS, _ENGLISH_NO_TIMESTAMPS, _MOST_RELEASED_TOKENS = 51864, 50362, 51866


class Whisper(Family):
    architecture = "whisper"
    loader = WHISPER

    @property
    def table(self) -> Table:
        width, embedding = "d_model", "model.decoder.embed_tokens"
        return {
            "optional_prefix": "model.",
            "defaults": {"tie_word_embeddings": True, "num_mel_bins": 80, "vocab_size": 51865,
                         "max_source_positions": 1500, "max_target_positions": 448},
            "requires": {"activation_function": ["gelu"], "scale_embedding": [False]},
            "metadata": {  # This is the legacy header, in its order.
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
                *({"from": f"model.{side}.embed_positions.weight",
                   "to": f"{side}.positional_embedding",
                   "shape": [f"max_{end}_positions", width], "float32": True}
                  for side, end in (("encoder", "source"), ("decoder", "target"))),
                module("model.encoder.layer_norm", "encoder.ln_post", width, bias=True),
                module("model.decoder.layer_norm", "decoder.ln", width, bias=True),
                *_layers("encoder", {"self_attn": "attn"}),
                *_layers("decoder", {"self_attn": "attn", "encoder_attn": "cross_attn"}),
            ],
        }  # fmt: skip

    def legacy_header(self, checkpoint: Checkpoint) -> bytes:
        folder, config = checkpoint
        filters = _filters(folder, config.count("num_mel_bins", most=_MAX_MELS))
        tokens = _tokens(folder, config.count("vocab_size"))
        _refuse_moved_ids(folder, config.count("vocab_size"))
        stored_filters = struct.pack("<2i", *filters.shape) + filters.astype("<f4").tobytes()
        return stored_filters + vocabulary_bytes(tokens)

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        if any(tensor.name == "proj_out.weight" for tensor in model.tensors):
            raise BadValueError(
                f"{printable(model.path)}: 'proj_out.weight' is not tied to the token embedding, "
                "and whisper.cpp has only one tensor for both."
            )
        return model


def _layers(side: str, attentions: dict[str, str]) -> list[Table]:
    width, inner = "d_model", "4 * d_model"  # The loader knows no other.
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


def _filters(folder: Folder, count: int) -> Floats:
    audio = folder.settings("preprocessor_config.json")
    for key, value in (_AUDIO | {"feature_size": count}).items():
        if audio.get(key, value) != value:
            raise audio.wrong(key, f"{value} for this model in whisper.cpp")
    if audio.get("mel_filters") is None:
        return mel_filters(count)
    try:
        with np.errstate(all="ignore"):
            stored = np.array(audio.get("mel_filters"), np.float32)
    except (ValueError, TypeError, OverflowError):
        stored = np.empty(0, np.float32)
    stored = stored if stored.shape == (count, _BINS) else stored.T
    if stored.shape != (count, _BINS) or not np.isfinite(stored).all():
        raise audio.wrong("mel_filters", f"{count} rows of {_BINS} numbers")
    return stored


def mel_filters(count: int) -> Floats:
    """Returns triangles of equal area, evenly spaced in mels up to half the sampling rate."""
    highest = _AUDIO["sampling_rate"] / 2
    step = (_KNEE_MEL + math.log(highest / _KNEE_HERTZ) / _LOG_STEP) / (count + 1)
    corners = np.array([[_hertz(index * step)] for index in range(count + 2)])
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.arange(_BINS) * (highest / (_BINS - 1))
    triangles = np.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak))
    return np.asarray(np.maximum(triangles, 0) * 2 / (right - left), np.float32)


def _hertz(mel: float) -> float:
    if mel < _KNEE_MEL:
        return _KNEE_HERTZ * mel / _KNEE_MEL
    return _KNEE_HERTZ * math.exp(_LOG_STEP * (mel - _KNEE_MEL))


def _tokens(folder: Folder, most: int) -> list[bytes]:
    """Returns the vocabulary without the special tokens, which the loader makes up."""
    if folder.find("vocab.json") or not folder.find("tokenizer.json"):
        vocab = folder.settings("vocab.json", required=True)
    else:
        vocab = folder.settings("tokenizer.json").section("model").section("vocab")
    texts = tokens_by_number(vocab)
    if not max(texts) < len(texts) <= most:
        raise vocab.error(f"the tokens must be numbered from 0 without gaps, and below {most}")
    spelling = {ord(letter): byte for byte, letter in byte_letters().items()}
    try:
        return [texts[number].translate(spelling).encode("latin-1") for number in range(len(texts))]
    except UnicodeEncodeError as error:
        raise vocab.error(f"the token {quoted(error.object)} is not byte-level BPE") from None


def _refuse_moved_ids(folder: Folder, size: int) -> None:
    assumed = _ENGLISH_NO_TIMESTAMPS + size - _ENGLISH_TOKENS
    stated = folder.settings("added_tokens.json").get("<|notimestamps|>")
    if stated is None:
        stated = folder.settings("generation_config.json").get("no_timestamps_token_id")
    agrees = size <= _MOST_RELEASED_TOKENS if stated is None else stated == assumed
    if size < _ENGLISH_TOKENS or not agrees:
        raise BadValueError(
            f"whisper.cpp takes the special tokens' ids from the vocabulary's size, and with the "
            f"{size} tokens of {printable(folder.path)} it would use the wrong ones. Remove added "
            "tokens, or fine-tune with Whisper's own vocabulary."
        )

"""The mel filters and the vocabulary of a Whisper file, from a checkpoint."""

import math
import struct

import numpy as np

from ..containers.folder import Folder
from ..encoding.array_checks import Floats
from ..errors import BadValueError, printable, quoted
from .family import Checkpoint

# whisper.cpp computes its spectrogram with these, whatever the file says.
_AUDIO = {"sampling_rate": 16000, "n_fft": 400, "hop_length": 160}
_BINS = _AUDIO["n_fft"] // 2 + 1
_MAX_MELS = 1024
# Slaney's mel scale is linear up to this knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MEL, _LOG_STEP = 1000, 15, math.log(6.4) / 27
# whisper.cpp knows the special tokens by these ids. It takes each further token for a language.
_ENGLISH_TOKENS, _ENGLISH_NO_TIMESTAMPS, _MOST_RELEASED_TOKENS = 51864, 50362, 51866


def mel_filters(count: int) -> Floats:
    """Triangles of equal area, evenly spaced in mels up to half the sampling rate."""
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


def _tokens(folder: Folder, most: int) -> list[bytes]:
    """Without the special tokens, which the loader makes up."""
    if folder.find("vocab.json") or not folder.find("tokenizer.json"):
        vocab = folder.settings("vocab.json", required=True)
    else:
        vocab = folder.settings("tokenizer.json").section("model").section("vocab")
    from ..tokenizers.vocabulary import tokens_by_number  # late, so legacy files start quickly

    texts = tokens_by_number(vocab)
    if not max(texts) < len(texts) <= most:
        raise vocab.error(f"the tokens must be numbered from 0 without gaps, and below {most}")
    # Byte-level BPE spells the bytes that do not print with the characters from U+0100 on.
    unprintable = [
        byte for byte in range(256) if chr(byte).isspace() or not chr(byte).isprintable()
    ]
    spelling = dict(enumerate(unprintable, start=256))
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


def filters_and_vocabulary(checkpoint: Checkpoint) -> bytes:
    folder, config = checkpoint
    filters = _filters(folder, config.count("num_mel_bins", most=_MAX_MELS))
    tokens = _tokens(folder, config.count("vocab_size"))
    _refuse_moved_ids(folder, config.count("vocab_size"))
    parts = [struct.pack("<2i", *filters.shape), filters.astype("<f4").tobytes()]
    parts.append(struct.pack("<i", len(tokens)))
    return b"".join(parts + [struct.pack("<I", len(token)) + token for token in tokens])

"""Bark, in bark.cpp's three generations of legacy files."""

from collections.abc import Sequence
from functools import partial

from ..checkpoints.families.gpt2 import LEGACY_LAYERS
from ..checkpoints.family import Family, LegacyLoader
from ..files import legacy
from ..files.input_file import MAX_TENSORS
from ..files.legacy import Dialect, Walk, is_ftype_word
from ..model.tensor import Tags, TensorInfo
from ..qtype import QType
from .tags import legacy_tags

_EARLY_FIELDS = "n_layer n_head n_embd block_size n_in_vocab n_out_vocab n_lm_heads n_wtes ftype"
_TEN_FIELDS = _EARLY_FIELDS.replace("block_size", "block_size bias")
_CODEC_FIELDS = (
    "in_channels hidden_dim n_filters kernel_size residual_kernel_size n_bins bandwidth "
    "sample_rate ftype"
)
_CODEC = "codec"
_QUANTIZED = rf"model/(wte|lm_head)/.*|{LEGACY_LAYERS}"


def _tag(tensor: TensorInfo) -> Tags:
    tags = legacy_tags(_QUANTIZED, tensor)
    if tensor.section == _CODEC:
        return tags._replace(kept="part of the codec", locked=True)
    return tags


def _is_gpt(words: Sequence[int], ftype_at: int) -> bool:
    heads, width = words[2:4]
    ftype, first_rank, first_name_length = words[ftype_at : ftype_at + 3]
    sane = min(words[1:5]) > 0 and width % heads == 0
    return sane and is_ftype_word(ftype) and first_rank in (1, 2) and first_name_length > 0


def _starts_with_vocabulary(words: Sequence[int]) -> bool:
    """The first token's text is no small number, as other dialects' fields are."""
    count, first_length, first_text = words[1:4]
    return count > 0 and 0 <= first_length < 256 and not 0 <= first_text < 1 << 16


def _walk_one_model(fields: str, walk: Walk) -> None:
    walk.fields(fields)
    walk.records()


def _walk_bundle(walk: Walk) -> None:
    walk.vocabulary()
    if walk.finished:
        raise walk.file.error(
            "ends after its vocabulary: it is cut off, or is Bark's ggml_vocab.bin, which has no "
            "weights and needs no quantizing"
        )
    for section in ("text", "coarse", "fine"):
        count = walk.fields(_TEN_FIELDS + " n_tensors", section)["n_tensors"]
        walk.records(section, walk.cursor.bounded(count, MAX_TENSORS, "the tensor count"))
    if not walk.finished:
        if walk.take(4) != legacy.MAGIC:
            raise walk.file.error("is corrupt: what follows the third model is not a codec")
        walk.fields(_CODEC_FIELDS, _CODEC)
        walk.records(_CODEC, copied=True)


_TEN_FIELD = Dialect(
    "bark-ten-field",
    lambda words: words[5] in (0, 1) and _is_gpt(words, ftype_at=10),
    partial(_walk_one_model, _TEN_FIELDS),
)
_EARLY = Dialect(
    "bark-early", partial(_is_gpt, ftype_at=9), partial(_walk_one_model, _EARLY_FIELDS)
)
_BUNDLE = Dialect("bark", _starts_with_vocabulary, _walk_bundle, weak_signs=True)
FAMILIES = [
    Family(loader=LegacyLoader("Bark", _TEN_FIELD, newest_type=QType.Q6_K), tag=_tag),
    Family(loader=LegacyLoader("early Bark", _EARLY, newest_type=QType.Q5_1), tag=_tag),
    Family(loader=LegacyLoader("Bark", _BUNDLE, newest_type=QType.BF16), tag=_tag),
]

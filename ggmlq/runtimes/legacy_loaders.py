"""The loaders of legacy GGML files: whisper.cpp, bark.cpp, and ggml's GPT-2 and GPT-J examples."""

import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

from ..errors import BadValueError, printable, quoted
from ..files.input_file import MAX_TENSORS
from ..files.legacy import MAGIC, Dialect, Walk, is_ftype_word
from ..model.metadata import Value
from ..model.model import LazyModel, Section
from ..model.tensor import LazyTensor, Tags, TensorInfo, position_of
from ..qtype import INTEGERS, QType

# This gives the shape for each template of names. In a template, braces hold alternatives, or the
# header's field that counts the numbers which stand there. A shape's sizes are products of the
# header's fields and of numbers.
Shapes = Mapping[str, str]

_CODEC = "codec"


class LegacyLoader(NamedTuple):
    """A loader that takes one weight type, for a fixed set of tensors."""

    title: str
    dialect: Dialect
    newest_type: QType  # Its copy of ggml knows the types up to this one, in the order of ftypes.
    quantized: str  # This matches the whole name of each matrix that it takes quantized.
    needed: Shapes
    optional: Shapes = MappingProxyType({})
    # This gives the type of a tensor that is not quantized, given the weights' type.
    float_type: Callable[[TensorInfo, QType], QType] = lambda tensor, weights: tensor.qtype

    def tag(self, tensor: TensorInfo) -> Tags:
        tags = position_of(tensor.name)
        if tensor.section == _CODEC:
            return tags._replace(kept="part of the codec", locked=True)
        if len(tensor.shape) != 2 or tensor.qtype in INTEGERS:
            return tags._replace(kept="not a matrix", locked=tensor.qtype in INTEGERS)
        if not re.fullmatch(self.quantized, tensor.name, re.S):
            return tags._replace(kept="the loader needs floats")
        return tags


# Whisper.

_WHISPER_FIELDS = (
    "n_vocab n_audio_ctx n_audio_state n_audio_head n_audio_layer n_text_ctx n_text_state "
    "n_text_head n_text_layer n_mels ftype"
)


def _is_whisper(words: Sequence[int]) -> bool:
    """Tells Whisper by the count of its mel filters, which repeats n_mels."""
    return is_ftype_word(words[11]) and words[12] == words[10] > 0


def _walk_whisper(walk: Walk) -> None:
    walk.fields(_WHISPER_FIELDS)
    mels, bins = struct.unpack("<2I", walk.take(8))
    walk.take(4 * mels * bins, "the mel filters")
    walk.vocabulary()
    walk.records()


def _whisper_float_type(tensor: TensorInfo, weights: QType) -> QType:
    is_convolution = tensor.name in ("encoder.conv1.weight", "encoder.conv2.weight")
    return QType.F16 if is_convolution and weights is not QType.F32 else QType.F32


def _whisper_layers(block: str, attention: str, width: str) -> Shapes:
    return {
        f"{block}.{attention}.{{query,key,value,out}}.weight": f"{width} {width}",
        f"{block}.{attention}.{{query,value,out}}.bias": width,
        f"{block}.{attention}_ln.{{weight,bias}}": width,
        f"{block}.mlp_ln.{{weight,bias}}": width,
        f"{block}.mlp.0.weight": f"4*{width} {width}",
        f"{block}.mlp.0.bias": f"4*{width}",
        f"{block}.mlp.2.weight": f"{width} 4*{width}",
        f"{block}.mlp.2.bias": width,
    }


WHISPER = LegacyLoader(
    "Whisper",
    Dialect("whisper", _is_whisper, _walk_whisper),
    newest_type=QType.MXFP4,
    quantized=r"(?!(encoder\.conv[12]\.bias|(en|de)coder\.positional_embedding)$).*",
    needed={
        **_whisper_layers("encoder.blocks.{n_audio_layer}", "attn", "n_audio_state"),
        **_whisper_layers("decoder.blocks.{n_text_layer}", "{attn,cross_attn}", "n_text_state"),
        "encoder.positional_embedding": "n_audio_ctx n_audio_state",
        "encoder.conv1.weight": "n_audio_state n_mels 3",
        "encoder.conv2.weight": "n_audio_state n_audio_state 3",
        "encoder.conv{1,2}.bias": "n_audio_state 1",
        "encoder.ln_post.{weight,bias}": "n_audio_state",
        "decoder.positional_embedding": "n_text_ctx n_text_state",
        "decoder.token_embedding.weight": "n_vocab n_text_state",
        "decoder.ln.{weight,bias}": "n_text_state",
    },
    float_type=_whisper_float_type,
)

# GPT-2 and GPT-J.

_GPT_FIELDS = "n_vocab n_ctx n_embd n_head n_layer"
_GPT_MATRICES = r"model/h.*/(attn/c_attn|attn/c_proj|mlp/c_fc|mlp/c_proj)/w"
_GPT_WEIGHTS = {
    "model/h{n_layer}/attn/c_attn/w": "3*n_embd n_embd",
    "model/h{n_layer}/attn/c_proj/w": "n_embd n_embd",
    "model/h{n_layer}/mlp/c_fc/w": "4*n_embd n_embd",
    "model/h{n_layer}/mlp/c_proj/w": "n_embd 4*n_embd",
    "model/h{n_layer}/ln_{1,2}/g": "n_embd",
    "model/ln_f/g": "n_embd",
}
_GPT_BIASES = {
    "model/h{n_layer}/attn/c_attn/b": "3*n_embd",
    "model/h{n_layer}/mlp/c_fc/b": "4*n_embd",
    "model/h{n_layer}/{attn/c_proj,mlp/c_proj,ln_1,ln_2}/b": "n_embd",
    "model/ln_f/b": "n_embd",
}


def _gpt_dialect(name: str, sizes: str) -> Dialect:
    ftype_at = len(sizes.split()) + 1

    def has_signs(words: Sequence[int]) -> bool:
        """Tells the dialect by the count of its vocabulary, which repeats n_vocab."""
        return is_ftype_word(words[ftype_at]) and words[ftype_at + 1] == words[1] > 0

    def walk_file(walk: Walk) -> None:
        walk.fields(f"{sizes} ftype")
        walk.vocabulary()
        walk.records()

    return Dialect(name, has_signs, walk_file)


_GPT2 = LegacyLoader(
    "GPT-2",
    _gpt_dialect("gpt2", _GPT_FIELDS),
    newest_type=QType.Q2_0,
    quantized=rf"model/(wte|lm_head)|{_GPT_MATRICES}",
    needed={"model/wte": "n_vocab n_embd", "model/wpe": "n_ctx n_embd"}
    | _GPT_WEIGHTS
    | _GPT_BIASES,
    optional={"model/lm_head": "n_vocab n_embd"},
)
_GPTJ = LegacyLoader(
    "GPT-J",
    _gpt_dialect("gptj", f"{_GPT_FIELDS} n_rot"),
    newest_type=QType.Q2_0,
    quantized=r".*weight",
    needed={
        "transformer.h.{n_layer}.attn.{q,k,v,out}_proj.weight": "n_embd n_embd",
        "transformer.h.{n_layer}.ln_1.{weight,bias}": "n_embd",
        "transformer.h.{n_layer}.mlp.fc_in.weight": "4*n_embd n_embd",
        "transformer.h.{n_layer}.mlp.fc_in.bias": "4*n_embd",
        "transformer.h.{n_layer}.mlp.fc_out.weight": "n_embd 4*n_embd",
        "transformer.h.{n_layer}.mlp.fc_out.bias": "n_embd",
        "transformer.ln_f.{weight,bias}": "n_embd",
        "{transformer.wte,lm_head}.weight": "n_vocab n_embd",
        "lm_head.bias": "n_vocab",
    },
)

# Bark, in bark.cpp's three generations of files.

_BARK_MODELS = ("text", "coarse", "fine")
_EARLY_FIELDS = "n_layer n_head n_embd block_size n_in_vocab n_out_vocab n_lm_heads n_wtes ftype"
_TEN_FIELDS = _EARLY_FIELDS.replace("block_size", "block_size bias")
_CODEC_FIELDS = (
    "in_channels hidden_dim n_filters kernel_size residual_kernel_size n_bins bandwidth "
    "sample_rate ftype"
)
# Bark runs EnCodec's decoder and its first eight codebooks. They are copied, whatever their shapes.
_CODEC_TENSORS = (
    "decoder.model.{0,15}.conv.conv.{weight,bias}",
    "decoder.model.1.lstm.{weight,bias}_{ih,hh}_l{0,1}",
    "decoder.model.{3,6,9,12}.convtr.convtr.{weight,bias}",
    "decoder.model.{4,7,10,13}.{block.1,block.3,shortcut}.conv.conv.{weight,bias}",
    "quantizer.vq.layers.{0,1,2,3,4,5,6,7}._codebook.embed",
)


def _is_one_model(words: Sequence[int], ftype_at: int) -> bool:
    heads, width = words[2:4]
    ftype, first_rank, first_name_length = words[ftype_at : ftype_at + 3]
    sane = min(words[1:5]) > 0 and width % heads == 0
    return sane and is_ftype_word(ftype) and first_rank in (1, 2) and first_name_length > 0


def _has_ten_fields(words: Sequence[int]) -> bool:
    return words[5] in (0, 1) and _is_one_model(words, ftype_at=10)


def _starts_with_vocabulary(words: Sequence[int]) -> bool:
    """Tells a bundle by its first token's text, where other dialects have a small number."""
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
    for section in _BARK_MODELS:
        count = walk.fields(_TEN_FIELDS + " n_tensors", section)["n_tensors"]
        walk.records(section, walk.cursor.bounded(count, MAX_TENSORS, "the tensor count"))
    if not walk.finished:
        if walk.take(4) != MAGIC:
            raise walk.file.error("is corrupt: what follows the third model is not a codec")
        walk.fields(_CODEC_FIELDS, _CODEC)
        walk.records(_CODEC, copied=True)


def _compose_bundle(
    fields: Mapping[str, Value], vocabulary: bytes, tensors: Sequence[LazyTensor]
) -> list[Section]:
    def packed(section: str, names: str) -> bytes:
        return b"".join(fields[f"{section}.{name}"].raw for name in names.split())

    sections, start = [], MAGIC + vocabulary
    for section in _BARK_MODELS:
        start += packed(section, _TEN_FIELDS.removesuffix("ftype"))
        count = sum(tensor.section == section for tensor in tensors)
        sections.append(Section(section, start + struct.pack("<4xi", count), ftype_at=len(start)))
        start = b""
    return [*sections, Section(_CODEC, MAGIC + packed(_CODEC, _CODEC_FIELDS), ftype_at=None)]


BARK = LegacyLoader(
    "Bark",
    Dialect(
        "bark", _starts_with_vocabulary, _walk_bundle, weak_signs=True, compose=_compose_bundle
    ),
    newest_type=QType.BF16,
    quantized=rf"model/(wte|lm_head)/.*|{_GPT_MATRICES}",
    needed={
        **_GPT_WEIGHTS,
        "model/wpe": "block_size n_embd",
        "model/wte/{n_wtes}": "n_in_vocab n_embd",
        "model/lm_head/{n_lm_heads}": "n_out_vocab n_embd",
    },
    optional=_GPT_BIASES,
)
_TEN_FIELD_BARK = BARK._replace(
    dialect=Dialect("bark-ten-field", _has_ten_fields, partial(_walk_one_model, _TEN_FIELDS)),
    newest_type=QType.Q6_K,
)
_EARLY_BARK = BARK._replace(
    title="early Bark",
    dialect=Dialect(
        "bark-early", partial(_is_one_model, ftype_at=9), partial(_walk_one_model, _EARLY_FIELDS)
    ),
    newest_type=QType.Q5_1,
)

# A file is tried as each dialect, in this order.
LOADERS = {
    loader.dialect.name: loader
    for loader in (_TEN_FIELD_BARK, _EARLY_BARK, BARK, _GPT2, _GPTJ, WHISPER)
}


def refuse_wrong_tensors(model: LazyModel) -> None:
    """Refuses a file whose tensors are not those that its header announces to the loader.

    Most of these files do not count their tensors, so nothing else shows that one is cut off.
    """
    loader = LOADERS[model.format]
    for section in (section.name for section in model.sections):
        tensors = {tensor.name: tensor for tensor in model.tensors if tensor.section == section}
        prefix = f"{section}." if section else ""
        header = {key.removeprefix(prefix): model.setting(key) for key in model.metadata}
        for template in _CODEC_TENSORS if section == _CODEC else loader.needed:
            if lost := next((n for n in _expanded(template, header) if n not in tensors), None):
                raise BadValueError(
                    f"{printable(model.path)} lacks the tensor {quoted(lost)}, which its loader "
                    "needs. It may be cut off: download or convert it again."
                )
        if section != _CODEC:
            _refuse_misfits(
                model.path, tensors.values(), {**loader.needed, **loader.optional}, header
            )


def _refuse_misfits(
    path: str, tensors: Iterable[TensorInfo], shapes: Shapes, header: Mapping[str, int]
) -> None:
    expected = {
        name: tuple(
            math.prod(int(header.get(factor, factor)) for factor in size.split("*"))
            for size in sizes.split()
        )
        for template, sizes in shapes.items()
        for name in _expanded(template, header)
    }
    numberless = {re.sub("[0-9]+", "", name) for name in expected}
    for tensor in tensors:
        shape = expected.get(tensor.name)
        if shape is None and re.sub("[0-9]+", "", tensor.name) in numberless:
            problem = "is more than the header counts"
        elif shape is not None and _padded(tensor.shape) != _padded(shape):
            problem = f"has shape {tensor.shape}, but the header implies {shape}"
        else:
            continue
        raise BadValueError(
            f"{printable(path)}: {tensor.label} {problem}, so its loader would refuse the file. "
            "Convert the model again, with its own config."
        )


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Returns the shape with four axes, as the loaders compare it."""
    return (1, 1, 1, 1, *shape)[-4:]


def _expanded(template: str, header: Mapping[str, int]) -> Iterator[str]:
    match = re.fullmatch(r"(.*?)\{(.*?)\}(.*)", template)
    if match is None:
        yield template
        return
    start, inner, end = match.groups()
    for choice in inner.split(",") if "," in inner else range(header[inner]):
        yield from _expanded(f"{start}{choice}{end}", header)

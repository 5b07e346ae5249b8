"""MLX: rows of 32-bit words with scales and biases, under names and in forms partly its own."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...files.safetensors import Entry
from ...kernels.array_checks import Bytes
from ...kernels.pieces import Piece
from ...model.tensor import LazyTensor
from ...qtype import QType
from ...remarks import note
from ...settings import Settings
from .codes import split_fields
from .fp4 import fp4_tensor
from .integers import IntegerWeights
from .packed import (
    FLOAT_DTYPES,
    Entries,
    Taken,
    byte_rows,
    checked,
    companion,
    ending_in,
    number_rows,
    reshaped,
    used_up,
)
from .plain import USE_FLOATS
from .scaled_fp8 import with_scales

_BITS = (2, 3, 4, 5, 6, 8)
_FP4 = {32: QType.MXFP4, 16: QType.NVFP4}  # by the size of a group
_EXPERTS_NUMBER = re.compile(r"(?<=\.switch_mlp\.)[0-9]+\.")
_MIXTRALS = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_NEMOTRONS = {"fc1": "up_proj", "fc2": "down_proj"}
_CONVOLUTION = ("conv1d.weight", "conv.conv.weight")
_ROTATES_HALVES = ("llama", "mistral", "mixtral", "phi3", "qwen2")  # unless MLX is told otherwise
# These models add 1 to these norms as they run, and MLX stores the sums.
_ADDS_ONE = ("qwen3_5", "qwen3_next")
_MAY_HAVE_ADDED_ONE = "qwen4_exp"
_PREDICTION_HEAD = re.compile(r"(.*\.)?mtp\.")
_NORM = re.compile(r"(.*\.)?((input|post_attention)_layernorm|model\.norm|[qk]_norm)\.weight")


def with_single_experts(entries: Sequence[Entry]) -> list[Entry]:
    """Take apart the stacks that mlx-lm makes of experts, and number them as checkpoints do."""
    singles = []
    for entry in entries:
        if ".switch_mlp." not in entry.name or len(entry.shape) < 2 or entry.strides:
            singles.append(entry)
            continue
        count = checked(entry).shape[0]
        size, shape = entry.nbytes // count, entry.shape[1:]
        for n in range(count):
            name = entry.name.replace(".switch_mlp.", f".switch_mlp.{n}.")
            singles.append(
                Entry(entry.file, name, entry.dtype, shape, entry.offset + n * size, size)
            )
    return singles


def unpack_mlx(entries: Entries, settings: Settings) -> Taken:
    taken: Taken = {}
    for stem, words in ending_in(entries, "weight"):
        if words.dtype == "U32" and len(words.shape) > 1:
            module = _EXPERTS_NUMBER.sub("", stem[:-1])
            has_own = isinstance(settings.get(module), dict)
            taken |= _weight(stem, entries, settings.section(module) if has_own else settings)
    return taken


def _weight(stem: str, entries: Entries, settings: Settings) -> Taken:
    words = checked(entries[f"{stem}weight"])
    if signs := entries.get(f"{stem}signs"):
        raise signs.error(
            "is for a Hadamard rotation as the model runs, which llama.cpp would leave out; start "
            "from the model as it was before quantizing"
        )
    bits, size = settings.count("bits"), settings.count("group_size")
    scales = companion(entries, f"{stem}scales", words, "U8", *FLOAT_DTYPES)
    *rows, width = words.shape
    groups, rest = divmod(32 * width, size * bits)
    if rest or scales.shape != (*rows, groups) or bits not in _BITS:
        raise words.error(
            f"has shape {words.shape} and {scales.shape} scales, which is not {bits} bits in "
            f"groups of {size}; use the checkpoint's own config.json"
        )
    if scales.dtype == "U8":
        codes = reshaped(words, (*rows, 4 * width), "U8")
        return used_up(scales) | {words.name: _small_floats(codes, scales, bits, size)}
    biases = checked(companion(entries, f"{stem}biases", words), scales.dtype, shape=scales.shape)
    weights = IntegerWeights(
        (*rows, groups * size),
        bits,
        size,
        scales,
        lambda first, stop: split_fields(byte_rows(words, first, stop), bits),
        partial(number_rows, scales),
        biases=partial(number_rows, biases),
    )
    return used_up(scales, biases) | {words.name: weights.tensor("MLX", words.name)}


def _small_floats(codes: Entry, scales: Entry, bits: int, size: int) -> LazyTensor:
    if bits == 4 and size in _FP4:
        return fp4_tensor(codes.name, _FP4[size], codes, scales)
    if (bits, size) != (8, 32):
        raise scales.error("is for none of MXFP4, NVFP4 and MXFP8; start from float weights")
    return with_scales(replace(codes, dtype="F8_E4M3"), replace(scales, dtype="F8_E8M0"), (1, 32))


def as_in_transformers(tensors: Sequence[LazyTensor], config: Settings) -> list[LazyTensor]:
    """Undo what mlx-lm changes as it loads a model, and so saves."""
    text = config.section("text_config") if type(config.get("text_config")) is dict else config
    model_type = str(text.get("model_type") or config.get("model_type"))
    if text.get("rope_traditional") and model_type in _ROTATES_HALVES:
        raise text.wrong("rope_traditional", "false, as in transformers' checkpoints")
    # It tells by the convolutions whether it has added the 1s already.
    is_changed = any(map(_has_channels_last, tensors))
    if is_changed and model_type.startswith(_MAY_HAVE_ADDED_ONE):
        raise config.error(
            "some of MLX's converters add 1 to this model's norms and some do not, and the "
            f"checkpoint does not say which; {USE_FLOATS}"
        )
    has_sums = is_changed and model_type.startswith(_ADDS_ONE)
    if has_sums and any(_PREDICTION_HEAD.match(tensor.name) for tensor in tensors):
        note("The prediction head is left out, as in mlx-lm. MLX's tools differ on its norms.")
        tensors = [tensor for tensor in tensors if not _PREDICTION_HEAD.match(tensor.name)]

    def restored(tensor: LazyTensor) -> LazyTensor:
        if (name := _original_name(tensor.name, model_type)) != tensor.name:
            return replace(tensor, name=name, checkpoint_names=(name,))
        if _has_channels_last(tensor):
            return replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[1]))
        if has_sums and _NORM.fullmatch(tensor.name):
            return replace(tensor, qtype=QType.F32, read=partial(_less_one, tensor))
        return tensor

    return list(map(restored, tensors))


def _original_name(name: str, model_type: str) -> str:
    renamed = {"switch_mlp": "experts"}
    if ".block_sparse_moe.switch_mlp." in name or model_type == "lfm2_moe":
        renamed |= _MIXTRALS
    if ".mixer.switch_mlp." in name:
        renamed |= _NEMOTRONS
    return ".".join(renamed.get(part, part) for part in name.split("."))


def _has_channels_last(tensor: LazyTensor) -> bool:
    return tensor.name.endswith(_CONVOLUTION) and tensor.shape[2:] == (1,)


def _less_one(tensor: LazyTensor, piece: Piece) -> Bytes:
    return (tensor.read_floats(piece) - np.float32(1)).view(np.uint8)

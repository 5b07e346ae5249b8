"""The tensors named `.scale`, by which llama.cpp multiplies a matrix, or each expert of a stack."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ..kernels.array_checks import Bytes
from ..kernels.pieces import Piece
from ..model import views
from ..model.model import LazyModel
from ..model.tensor import LazyTensor, TensorInfo, Tensors
from ..qtype import QType, is_quantized
from .architectures import architecture_of

_ATTENTION, _DENSE, _ROUTED = "attn_(q|k|v|output)", "ffn_(gate|up|down)", "ffn_(gate|up|down)_exps"
_SHARED, _RECURRENT = "ffn_(gate|up|down)_shexp", "(attn_(qkv|gate)|ssm_(alpha|beta|out))"
# Older builds, such as 9222, load a scale for any architecture, but apply only these.
_APPLIED = {
    "gemma4": (_ATTENTION, _DENSE),
    "llama": (_ATTENTION, _DENSE, _ROUTED),
    "qwen3": (_ATTENTION, _DENSE),
    "qwen35": (_ATTENTION, _DENSE, _RECURRENT),
    "qwen35moe": (_ATTENTION, _ROUTED, _SHARED, _RECURRENT),
    "qwen3moe": (_ATTENTION, _ROUTED),
}


def scale_name(weight: TensorInfo) -> str:
    return f"{weight.name.removesuffix('.weight')}.scale"


def scalable_weights(model: LazyModel) -> set[str]:
    """Return the names of the weights that may have a scale. A bias could be scaled with one."""
    parts, names = _APPLIED.get(model.architecture, ()), {t.name for t in model.tensors}
    pattern = re.compile(rf"blk\.[0-9]+\.({'|'.join(parts)})\.weight")
    found = filter(pattern.fullmatch, names)
    return {name for name in found if f"{name.removesuffix('weight')}bias" not in names}


def with_scales_applied(model: LazyModel, weights: Iterable[TensorInfo]) -> LazyModel:
    """Return a GGUF file's model with these weights multiplied by their scales, which are gone."""
    if model.format != "gguf" or not architecture_of(model).for_llama_cpp:
        return model  # elsewhere, a tensor of such a name may be anything
    tensors: Tensors = {tensor.name: tensor for tensor in model.tensors}
    for weight in weights:
        is_weight = weight.name.endswith(".weight") and len(weight.shape) in (2, 3)
        if not is_weight or _is_routers_own(model, weight):
            continue
        if (scale := tensors.get(scale_name(weight))) and scale.size == weight.experts:
            tensors[weight.name] = _multiplied(tensors[weight.name], tensors.pop(scale.name))
            tensors.pop(f"{weight.name.removesuffix('.weight')}.input_scale", None)
    return replace(model, tensors=list(tensors.values()))


def _is_routers_own(model: LazyModel, weight: TensorInfo) -> bool:
    """Gemma 4's router has a parameter under this scale's name, whatever the weights' type."""
    return model.architecture == "gemma4" and weight.name.endswith(".ffn_down_exps.weight")


def _multiplied(weight: LazyTensor, scale: LazyTensor) -> LazyTensor:
    stack = replace(weight, shape=(weight.experts, *weight.shape[-2:]))

    def read_matrix(index: int, piece: Piece) -> Bytes:
        values = views.matrix_of(stack, index).read_floats(piece)
        with np.errstate(all="ignore"):  # the encoder refuses what is not finite
            values *= scale.read_floats(Piece(index, 1))
        return values.view(np.uint8)

    def matrix(index: int) -> LazyTensor:
        return LazyTensor("", weight.shape[-2:], QType.F32, lambda p: read_matrix(index, p))

    stored = weight.qtype if is_quantized(weight.qtype) else weight.decoded_from
    read = views.stack_of(weight.experts, matrix).read
    return replace(weight, qtype=QType.F32, read=read, decoded_from=stored)

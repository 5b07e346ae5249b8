"""What image and video models share. ComfyUI-GGUF, stable-diffusion.cpp and diffusers load them.

The loaders build a model from its tensors' names, so those stay. Only a linear layer's weight is
decoded by all three, so nothing else is quantized.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from ..model.model import LazyModel
from ..model.tags import Tags
from ..model.tensor import TensorInfo
from ..qtype import INTEGERS, QType, is_quantized
from .family import Family
from .naming import bare_tags

PREFIX = "model.diffusion_model."  # in a file that may also hold text encoders and a VAE
MAX_NAME_BYTES = 127  # stable-diffusion.cpp builds ggml with longer names than llama.cpp does
MAX_RANK = 5  # it folds a fifth axis into the fourth
# What diffusers and ComfyUI-GGUF decode. stable-diffusion.cpp has all of ggml's types.
_TYPE_NAMES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
TYPES = frozenset(QType[name] for name in _TYPE_NAMES.split())
ANY_TYPE_LOADER = "stable-diffusion.cpp"  # as an architecture, which it does not read

_IN_A_BLOCK = r"\.[0-9]+\."
# Lookup tables, the embedders' small networks, routers and norms, wherever they lie.
_NOT_QUANTIZED = (
    r"embed(?!ders\.)|norm[^.]*\.weight|relative_attention_bias|\.gate\.weight|shared\.weight"
)


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageFamily(Family):
    title: str
    classes: tuple[str, ...]  # as `_class_name` in config.json
    # Names that together mark the model: as its authors saved it, and as diffusers does.
    signs: tuple[str, ...]
    diffusers_signs: tuple[str, ...]
    unless: tuple[str, ...]  # names of other models that have those signs too
    keeps_prefix: bool  # diffusers finds its tensors only under PREFIX

    def has_signs(self, names: Collection[str]) -> bool:
        marked = has_all(names, self.signs) or has_all(names, self.diffusers_signs)
        return marked and not any(name in names for name in self.unless)


def has_all(names: Collection[str], signs: tuple[str, ...]) -> bool:
    return bool(signs) and all(sign in names for sign in signs)


def image_family(
    architecture: str,
    title: str,
    *,
    ends: str = "",
    classes: tuple[str, ...] = (),
    signs: tuple[str, ...] = (),
    diffusers_signs: tuple[str, ...] = (),
    unless: tuple[str, ...] = (),
    keeps_prefix: bool = False,
) -> ImageFamily:
    """`ends` has the modules at the input and the output, which are small and stay floats."""
    return ImageFamily(
        architecture=architecture,
        recognises=_has_linear_layers,
        tag=partial(_tags, tuple(f"{module}." for module in ends.split())),
        predicts_tokens=False,
        for_llama_cpp=False,
        title=title,
        classes=classes,
        signs=signs,
        diffusers_signs=diffusers_signs,
        unless=unless,
        keeps_prefix=keeps_prefix,
    )


def is_linear(tensor: TensorInfo) -> bool:
    return len(tensor.shape) == 2 and tensor.name.endswith(".weight")


def _has_linear_layers(model: LazyModel) -> bool:
    """Without one, the names are not torch's and say nothing."""
    return any(map(is_linear, model.tensors))


def _tags(ends: tuple[str, ...], tensor: TensorInfo) -> Tags:
    tags, name = bare_tags(tensor), tensor.name.removeprefix(PREFIX)
    if tags.kept:
        return tags
    if not is_linear(tensor):
        return tags._replace(kept="the loaders need floats")
    if name.startswith(ends) or re.search(_NOT_QUANTIZED, name):
        return tags._replace(kept="an input or output layer")
    return tags


def float_type(tensor: TensorInfo, weights: QType | None) -> QType:
    """For a tensor that is not quantized. Outside linear layers, the loaders misread BF16."""
    if tensor.qtype in INTEGERS or is_quantized(tensor.qtype) or tensor.qtype is QType.F16:
        return tensor.qtype
    # These are an eighth of a U-Net, and stable-diffusion.cpp runs them in F16 anyway.
    is_inner_convolution = len(tensor.shape) == 4 and re.search(_IN_A_BLOCK, tensor.name)
    if is_inner_convolution and weights not in (QType.F32, QType.BF16):
        return QType.F16
    return QType.F32

"""What image and video models share. ComfyUI-GGUF, stable-diffusion.cpp and diffusers load them.

The loaders build a model from its tensors' names, so those stay. Only a linear layer's weight is
decoded by all three, so nothing else is quantized.

Flux, and the models that ComfyUI-GGUF loads as Flux: Flux 2 and Chroma.

Stable Diffusion 3 and 3.5.

Stable Diffusion XL's U-Net.

Its convolutions keep their shapes and stay floats. ComfyUI-GGUF's own converter reshapes them to
quantize them, but then neither diffusers nor stable-diffusion.cpp can load the file.

Wan 2.1 and 2.2, which make video. The patch embedding has rank 5, and keeps it.

Qwen-Image, whose authors use diffusers' names.

ComfyUI-GGUF's other architectures. Only Lumina 2 is recognised; the rest must be named.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from ..checkpoints.family import Family
from ..model.model import LazyModel
from ..model.tensor import Tags, TensorInfo
from ..qtype import INTEGERS, QType, is_quantized
from .tags import bare_tags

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


FAMILIES = [
    image_family(
        "flux",
        "Flux",
        classes=("FluxTransformer2DModel",),
        signs=("double_blocks.0.img_attn.proj.weight", "txt_in.weight"),
        diffusers_signs=(
            "transformer_blocks.0.attn.norm_added_k.weight",
            "single_transformer_blocks.0.proj_mlp.weight",
            "x_embedder.weight",
            "proj_out.weight",
        ),
        ends="img_in txt_in time_in vector_in guidance_in final_layer distilled_guidance_layer "
        "double_stream_modulation_img double_stream_modulation_txt single_stream_modulation "
        "norm_out proj_out",
    )
]


FAMILIES += [
    image_family(
        "sd3",
        "Stable Diffusion 3",
        classes=("SD3Transformer2DModel",),
        signs=("joint_blocks.0.x_block.attn.qkv.weight",),
        diffusers_signs=(
            "transformer_blocks.0.attn.add_q_proj.weight",
            "pos_embed.proj.weight",
            "time_text_embed.text_embedder.linear_1.weight",
            "proj_out.weight",
        ),
        ends="final_layer norm_out proj_out",
    )
]


FAMILIES += [
    image_family(
        "sdxl",
        "Stable Diffusion XL",
        classes=("UNet2DConditionModel",),
        signs=("label_emb.0.0.weight", "input_blocks.0.0.weight", "out.2.weight"),
        diffusers_signs=("add_embedding.linear_1.weight", "conv_in.weight", "conv_out.weight"),
        unless=(  # Stable Video Diffusion
            "input_blocks.1.0.time_mixer.mix_factor",
            "mid_block.resnets.0.time_mixer.mix_factor",
        ),
        ends="label_emb",
        keeps_prefix=True,
    )
]


FAMILIES += [
    image_family(
        "wan",
        "Wan",
        classes=("WanModel", "VaceWanModel", "WanTransformer3DModel", "WanVACETransformer3DModel"),
        signs=("blocks.0.self_attn.norm_q.weight", "text_embedding.2.weight", "head.modulation"),
        diffusers_signs=(
            "blocks.0.scale_shift_table",
            "condition_embedder.time_proj.weight",
            "patch_embedding.weight",
        ),
        ends="time_projection img_emb head motion_encoder proj_out",
    )
]


FAMILIES += [
    image_family(
        "qwen_image",
        "Qwen-Image",
        classes=("QwenImageTransformer2DModel",),
        signs=("transformer_blocks.0.img_mod.1.weight", "txt_norm.weight", "proj_out.weight"),
        ends="img_in txt_in norm_out proj_out",
    )
]


_ENDS = "final_layer final_linear norm_out proj_out"

FAMILIES += [
    image_family(name, name, ends=_ENDS, keeps_prefix=True)
    for name in ("aura", "cosmos", "hidream", "hyvid", "ltxv", "sd1")
] + [
    image_family(
        "lumina2",
        "Lumina 2 or Z-Image",
        classes=("ZImageTransformer2DModel",),
        signs=("cap_embedder.1.weight", "context_refiner.0.attention.qkv.weight"),
        diffusers_signs=("cap_embedder.1.weight", "all_x_embedder.2-1.weight", "x_pad_token"),
        ends=f"{_ENDS} all_final_layer",
    ),
    # Under this loader's name, a model of any family may get any of ggml's types.
    image_family(
        "stable-diffusion.cpp",
        "stable-diffusion.cpp",
        ends=f"{_ENDS} all_final_layer img_in txt_in time_in vector_in guidance_in label_emb "
        "time_projection img_emb head",
    ),
]

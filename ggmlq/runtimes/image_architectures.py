"""Image and video models, which ComfyUI-GGUF, stable-diffusion.cpp and diffusers load.

The loaders build a model from its tensors' names, so those stay. Only a linear layer's weight is
decoded by all three, so nothing else is quantized.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ..model.tensor import Tags, TensorInfo
from ..qtype import INTEGERS, QType, is_quantized
from .architecture import Architecture, bare_tags

PREFIX = "model.diffusion_model."  # This marks the model in a file that also has text encoders.
MAX_NAME_BYTES = 127  # stable-diffusion.cpp builds ggml with longer names than llama.cpp does.
MAX_RANK = 5  # It folds a fifth axis into the fourth.
# diffusers and ComfyUI-GGUF decode these types. stable-diffusion.cpp has all of ggml's.
_TYPE_NAMES = "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
TYPES = frozenset(QType[name] for name in _TYPE_NAMES.split())
# With this as its architecture, which that loader does not read, a model may get any type.
ANY_TYPE_LOADER = "stable-diffusion.cpp"

_IN_A_BLOCK = r"\.[0-9]+\."
# Lookup tables, the embedders' small networks, routers and norms stay floats, wherever they lie.
_NOT_QUANTIZED = (
    r"embed(?!ders\.)|norm[^.]*\.weight|relative_attention_bias|\.gate\.weight|shared\.weight"
)
_USUAL_ENDS = "final_layer final_linear norm_out proj_out"


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageArchitecture(Architecture):
    """An image or video architecture, with the signs by which its weights are recognised."""

    for_llama_cpp: bool = False
    predicts_tokens: bool = False
    title: str
    classes: tuple[str, ...] = ()  # These are the values of `_class_name` in config.json.
    # Each of these sets of names marks the model: as its authors saved it, and as diffusers does.
    signs: tuple[str, ...] = ()
    diffusers_signs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()  # These names mark other models that have those signs too.
    keeps_prefix: bool = False  # diffusers finds its tensors only under PREFIX.

    def has_signs(self, names: Collection[str]) -> bool:
        marked = _has_all(names, self.signs) or self.has_diffusers_signs(names)
        return marked and not any(name in names for name in self.unless)

    def has_diffusers_signs(self, names: Collection[str]) -> bool:
        return _has_all(names, self.diffusers_signs)


def _has_all(names: Collection[str], signs: tuple[str, ...]) -> bool:
    return bool(signs) and all(sign in names for sign in signs)


def is_linear(tensor: TensorInfo) -> bool:
    return len(tensor.shape) == 2 and tensor.name.endswith(".weight")


def float_type(tensor: TensorInfo, weights: QType | None) -> QType:
    """Returns the type of an unquantized tensor. Outside linear layers, loaders misread BF16."""
    if tensor.qtype in INTEGERS or is_quantized(tensor.qtype) or tensor.qtype is QType.F16:
        return tensor.qtype
    # These are an eighth of a U-Net, and stable-diffusion.cpp runs them in F16 anyway.
    is_inner_convolution = len(tensor.shape) == 4 and re.search(_IN_A_BLOCK, tensor.name)
    if is_inner_convolution and weights not in (QType.F32, QType.BF16):
        return QType.F16
    return QType.F32


def _keeping_ends(modules: str) -> Callable[[TensorInfo], Tags]:
    """Returns a tagger that keeps these small modules, at the input and the output, as floats."""
    ends = tuple(f"{module}." for module in modules.split())

    def tag(tensor: TensorInfo) -> Tags:
        tags, name = bare_tags(tensor), tensor.name.removeprefix(PREFIX)
        if tags.kept:
            return tags
        if not is_linear(tensor):
            return tags._replace(kept="the loaders need floats")
        if name.startswith(ends) or re.search(_NOT_QUANTIZED, name):
            return tags._replace(kept="an input or output layer")
        return tags

    return tag


def only_by_name(title: str) -> ImageArchitecture:
    """Returns the row for an architecture of ComfyUI-GGUF's that ggmlq does not recognise."""
    return ImageArchitecture(title=title, tag=_keeping_ends(_USUAL_ENDS), keeps_prefix=True)


# ComfyUI-GGUF loads Flux 2 and Chroma as Flux too.
FLUX = ImageArchitecture(
    title="Flux",
    classes=("FluxTransformer2DModel",),
    signs=("double_blocks.0.img_attn.proj.weight", "txt_in.weight"),
    diffusers_signs=(
        "transformer_blocks.0.attn.norm_added_k.weight",
        "single_transformer_blocks.0.proj_mlp.weight",
        "x_embedder.weight",
        "proj_out.weight",
    ),
    tag=_keeping_ends(
        "img_in txt_in time_in vector_in guidance_in final_layer distilled_guidance_layer "
        "double_stream_modulation_img double_stream_modulation_txt single_stream_modulation "
        "norm_out proj_out"
    ),
)
SD3 = ImageArchitecture(
    title="Stable Diffusion 3",
    classes=("SD3Transformer2DModel",),
    signs=("joint_blocks.0.x_block.attn.qkv.weight",),
    diffusers_signs=(
        "transformer_blocks.0.attn.add_q_proj.weight",
        "pos_embed.proj.weight",
        "time_text_embed.text_embedder.linear_1.weight",
        "proj_out.weight",
    ),
    tag=_keeping_ends("final_layer norm_out proj_out"),
)
# Its convolutions keep their shapes and stay floats. ComfyUI-GGUF's own converter reshapes them to
# quantize them, but then neither diffusers nor stable-diffusion.cpp can load the file.
SDXL = ImageArchitecture(
    title="Stable Diffusion XL",
    classes=("UNet2DConditionModel",),
    signs=("label_emb.0.0.weight", "input_blocks.0.0.weight", "out.2.weight"),
    diffusers_signs=("add_embedding.linear_1.weight", "conv_in.weight", "conv_out.weight"),
    unless=(  # These are Stable Video Diffusion's.
        "input_blocks.1.0.time_mixer.mix_factor",
        "mid_block.resnets.0.time_mixer.mix_factor",
    ),
    tag=_keeping_ends("label_emb"),
    keeps_prefix=True,
)
WAN = ImageArchitecture(
    title="Wan",
    classes=("WanModel", "VaceWanModel", "WanTransformer3DModel", "WanVACETransformer3DModel"),
    signs=("blocks.0.self_attn.norm_q.weight", "text_embedding.2.weight", "head.modulation"),
    diffusers_signs=(
        "blocks.0.scale_shift_table",
        "condition_embedder.time_proj.weight",
        "patch_embedding.weight",
    ),
    tag=_keeping_ends("time_projection img_emb head motion_encoder proj_out"),
)
# Its authors use diffusers' names.
QWEN_IMAGE = ImageArchitecture(
    title="Qwen-Image",
    classes=("QwenImageTransformer2DModel",),
    signs=("transformer_blocks.0.img_mod.1.weight", "txt_norm.weight", "proj_out.weight"),
    tag=_keeping_ends("img_in txt_in norm_out proj_out"),
)
LUMINA_2 = ImageArchitecture(
    title="Lumina 2 or Z-Image",
    classes=("ZImageTransformer2DModel",),
    signs=("cap_embedder.1.weight", "context_refiner.0.attention.qkv.weight"),
    diffusers_signs=("cap_embedder.1.weight", "all_x_embedder.2-1.weight", "x_pad_token"),
    tag=_keeping_ends(f"{_USUAL_ENDS} all_final_layer"),
)
ANY_MODEL = ImageArchitecture(
    title=ANY_TYPE_LOADER,
    tag=_keeping_ends(
        f"{_USUAL_ENDS} all_final_layer img_in txt_in time_in vector_in guidance_in label_emb "
        "time_projection img_emb head"
    ),
)

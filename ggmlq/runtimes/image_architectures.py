"""Image and video models, which ComfyUI-GGUF, stable-diffusion.cpp and diffusers load.

The loaders build a model from its tensors' names, so those stay. Only a linear layer's weight is
decoded by all three, so nothing else is quantized.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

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
# These stay floats too, but with up to 2 billion weights are too large to widen to F32.
_LARGE_ENDS = r"refiner\.|connector\.|caption_projection\.[0-9]"
_OWN_PREFIX = re.compile(r"(model\.)*(diffusion_model\.|net\.)?")


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageArchitecture(Architecture):
    """An image or video architecture, with the signs by which its weights are recognised."""

    for_llama_cpp: bool = False
    predicts_tokens: bool = False
    title: str
    classes: tuple[str, ...] = ()  # These are the values of `_class_name` in config.json.
    # Each string lists names that together mark the model, in its single files and in diffusers.
    signs: tuple[str, ...] = ()
    diffusers_signs: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()  # These names mark other models that have those signs too.
    keeps_prefix: bool = False  # diffusers finds its tensors only under PREFIX.
    from_training: str | None = None  # This finds the names that no loader wants.
    has_config: bool = False  # ComfyUI reads its settings from the file's header.

    def has_signs(self, names: Collection[str]) -> bool:
        marked = _has_any_set(names, self.signs) or self.has_diffusers_signs(names)
        return marked and not any(name in names for name in self.unless)

    def has_diffusers_signs(self, names: Collection[str]) -> bool:
        return _has_any_set(names, self.diffusers_signs)


def _has_any_set(names: Collection[str], sets: tuple[str, ...]) -> bool:
    return any(all(sign in names for sign in signs.split()) for signs in sets)


def is_linear(tensor: TensorInfo) -> bool:
    return len(tensor.shape) == 2 and tensor.name.endswith(".weight")


def float_type(tensor: TensorInfo, weights: QType | None) -> QType:
    """Returns the type of an unquantized tensor. Outside linear layers, loaders misread BF16."""
    if tensor.qtype in INTEGERS or is_quantized(tensor.qtype) or tensor.qtype is QType.F16:
        return tensor.qtype
    if is_linear(tensor) and re.search(_LARGE_ENDS, tensor.name):
        return QType.F32 if weights is QType.F32 else QType.BF16
    # These are an eighth of a U-Net, and stable-diffusion.cpp runs them in F16 anyway.
    is_inner_convolution = len(tensor.shape) == 4 and re.search(_IN_A_BLOCK, tensor.name)
    if is_inner_convolution and weights not in (QType.F32, QType.BF16):
        return QType.F16
    return QType.F32


def _keeping_ends(modules: str) -> Callable[[TensorInfo], Tags]:
    """Returns a tagger that keeps these modules, at the input and the output, as floats.

    A module's name may have `*` for any text.
    """
    ends = [f"{module}.*" for module in modules.split()]

    def tag(tensor: TensorInfo) -> Tags:
        tags, name = bare_tags(tensor), _OWN_PREFIX.sub("", tensor.name, count=1)
        if tags.kept:
            return tags
        if not is_linear(tensor):
            return tags._replace(kept="the loaders need floats")
        if any(fnmatchcase(name, end) for end in ends) or re.search(_NOT_QUANTIZED, name):
            return tags._replace(kept="an input or output layer")
        return tags

    return tag


# ComfyUI-GGUF loads Flux 2 and Chroma as Flux too.
FLUX = ImageArchitecture(
    title="Flux",
    classes=("FluxTransformer2DModel",),
    signs=("double_blocks.0.img_attn.proj.weight txt_in.weight",),
    diffusers_signs=(
        "transformer_blocks.0.attn.norm_added_k.weight single_transformer_blocks.0.proj_mlp.weight "
        "x_embedder.weight proj_out.weight",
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
        "transformer_blocks.0.attn.add_q_proj.weight pos_embed.proj.weight "
        "time_text_embed.text_embedder.linear_1.weight proj_out.weight",
    ),
    tag=_keeping_ends("final_layer norm_out proj_out"),
)
# Its convolutions keep their shapes and stay floats. ComfyUI-GGUF's own converter reshapes them to
# quantize them, but then neither diffusers nor stable-diffusion.cpp can load the file.
SDXL = ImageArchitecture(
    title="Stable Diffusion XL",
    classes=("UNet2DConditionModel",),
    signs=("label_emb.0.0.weight input_blocks.0.0.weight out.2.weight",),
    diffusers_signs=("add_embedding.linear_1.weight conv_in.weight conv_out.weight",),
    unless=(  # These are Stable Video Diffusion's.
        "input_blocks.1.0.time_mixer.mix_factor",
        "mid_block.resnets.0.time_mixer.mix_factor",
    ),
    tag=_keeping_ends("label_emb"),
    keeps_prefix=True,
)
# Version 2 has the same names, and ComfyUI-GGUF the same architecture for it.
SD1 = replace(
    SDXL,
    title="Stable Diffusion 1 or 2",
    signs=("input_blocks.9.0.op.weight output_blocks.8.2.conv.weight",),
    diffusers_signs=(
        "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_k.weight conv_out.weight",
    ),
    unless=(  # These are SDXL's, and those of U-Nets for video.
        "label_emb.0.0.weight",
        "add_embedding.linear_1.weight",
        "transformer_in.proj_in.weight",
        "down_blocks.0.motion_modules.0.proj_in.weight",
    ),
)
WAN = ImageArchitecture(
    title="Wan",
    classes=("WanModel", "VaceWanModel", "WanTransformer3DModel", "WanVACETransformer3DModel"),
    signs=("blocks.0.self_attn.norm_q.weight text_embedding.2.weight head.modulation",),
    diffusers_signs=(
        "blocks.0.scale_shift_table condition_embedder.time_proj.weight patch_embedding.weight",
    ),
    tag=_keeping_ends("time_projection img_emb head motion_encoder proj_out"),
)
# Its authors use diffusers' names.
QWEN_IMAGE = ImageArchitecture(
    title="Qwen-Image",
    classes=("QwenImageTransformer2DModel",),
    signs=("transformer_blocks.0.img_mod.1.weight txt_norm.weight proj_out.weight",),
    tag=_keeping_ends("img_in txt_in norm_out proj_out"),
)
LUMINA_2 = ImageArchitecture(
    title="Lumina 2 or Z-Image",
    classes=("ZImageTransformer2DModel", "Lumina2Transformer2DModel"),
    signs=("cap_embedder.1.weight context_refiner.0.attention.qkv.weight",),
    diffusers_signs=(
        "cap_embedder.1.weight all_x_embedder.2-1.weight x_pad_token",
        "time_caption_embed.caption_embedder.1.weight layers.0.attn.to_q.weight",
    ),
    unless=("ref_image_patch_embedder.weight",),  # This is OmniGen 2's.
    tag=_keeping_ends("*final_layer *_refiner norm_out"),
)
LTX = ImageArchitecture(
    title="LTX-Video or LTX-2",
    classes=("LTXVideoTransformer3DModel", "LTX2VideoTransformer3DModel"),
    signs=("adaln_single.emb.timestep_embedder.linear_2.weight patchify_proj.weight",),
    diffusers_signs=(
        "time_embed.emb.timestep_embedder.linear_2.weight proj_in.weight "
        "transformer_blocks.0.scale_shift_table",
    ),
    tag=_keeping_ends(
        "*adaln_single *patchify_proj *caption_projection *prompt_adaln av_cross_attn_* "
        "proj_in proj_out audio_proj_*"
    ),
    has_config=True,
)
HUNYUAN_VIDEO = ImageArchitecture(
    title="HunyuanVideo",
    classes=("HunyuanVideoTransformer3DModel",),
    signs=(  # The second set is that of ComfyUI's own files.
        "double_blocks.0.img_attn_proj.weight "
        "txt_in.individual_token_refiner.blocks.1.self_attn_qkv.weight",
        "double_blocks.0.img_attn.proj.weight "
        "txt_in.individual_token_refiner.blocks.1.self_attn.qkv.weight",
    ),
    diffusers_signs=(
        "context_embedder.token_refiner.refiner_blocks.0.attn.to_q.weight "
        "time_text_embed.text_embedder.linear_1.weight",
    ),
    unless=("clean_x_embedder.proj.weight",),  # This is FramePack's.
    tag=_keeping_ends(
        "txt_in time_in time_r_in vector_in guidance_in byt5_in vision_in final_layer "
        "norm_out proj_out"
    ),
)
# Its authors use diffusers' names.
HIDREAM = ImageArchitecture(
    title="HiDream",
    classes=("HiDreamImageTransformer2DModel",),
    signs=(
        "caption_projection.0.linear.weight "
        "double_stream_blocks.0.block.ff_i.shared_experts.w3.weight",
    ),
    tag=_keeping_ends("caption_projection final_layer"),
)
# Anima is this with an adapter for its text encoder.
COSMOS = ImageArchitecture(
    title="Cosmos Predict2",
    classes=("CosmosTransformer3DModel",),
    signs=("blocks.0.mlp.layer1.weight blocks.0.adaln_modulation_cross_attn.1.weight",),
    diffusers_signs=(
        "transformer_blocks.0.norm3.linear_1.weight patch_embed.proj.weight proj_out.weight",
    ),
    tag=_keeping_ends("final_layer llm_adapter crossattn_proj norm_out proj_out"),
    from_training=r"(^|\.)accum_|\._extra_state$",
)
AURA_FLOW = ImageArchitecture(
    title="AuraFlow",
    classes=("AuraFlowTransformer2DModel",),
    signs=("double_layers.0.modX.1.weight cond_seq_linear.weight",),
    diffusers_signs=("joint_transformer_blocks.0.ff_context.out_projection.weight",),
    tag=_keeping_ends(
        "init_x_linear cond_seq_linear modF final_linear time_step_proj norm_out proj_out"
    ),
)
ANY_MODEL = ImageArchitecture(
    title=ANY_TYPE_LOADER,
    tag=_keeping_ends(
        "*final_layer final_linear norm_out proj_out img_in txt_in time_in vector_in guidance_in "
        "label_emb time_projection img_emb head *adaln_single *patchify_proj *caption_projection"
    ),
)

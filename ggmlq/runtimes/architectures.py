"""What the runtimes do with each architecture, whoever converted the file.

An architecture without a row is quantized all the same, but gets no estimated importance.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from difflib import get_close_matches
from functools import partial

from ..errors import BadValueError, printable, quoted
from ..files.legacy import Dialect
from ..inputs import MAX_LAYERS
from ..model.model import Container, LazyModel
from ..model.tensor import Role, Tags, TensorInfo
from . import image_architectures as images
from . import layer_rules
from .architecture import (
    Architecture,
    LayerPattern,
    bare_tags,
    classifier_tags,
    ggml_tags,
    gpt_oss_tags,
)
from .layer_rules import LINEAR_ATTENTION, sliding_window
from .legacy_loaders import LOADERS

_FEED_FORWARD = {"ffn_down.weight": ("ffn_up.weight", "ffn_gate.weight")}
_FEED_FORWARD_INPUTS = [
    f"ffn_{x}{kind}" for x in ("up", "gate") for kind in ("", "_exps", "_shexp")
]
_EXPERTS = _FEED_FORWARD | {
    f"ffn_down_{kind}.weight": (f"ffn_up_{kind}.weight", f"ffn_gate_{kind}.weight")
    for kind in ("exps", "shexp")
}
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"
PROJECTOR = "clip"  # the architecture of every mmproj file
_UNKNOWN = Architecture()
_BARE = Architecture(tag=bare_tags, for_llama_cpp=False)
_LEGACY = {name: Architecture(loader=loader, tag=loader.tag) for name, loader in LOADERS.items()}
LLAMA_CPP_ARCHITECTURES = frozenset(
    """
    afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bailingmoe3 beam bert bitnet
    bloom chameleon chatglm clef clip clover_moe codeshell cogvlm cohere2 cohere2moe command-r dbrx
    deci deepseek deepseek2 deepseek2-ocr deepseek32 deepseek4 deepseek41 dflash domynedge dots1
    dots3note dream eagle3 ernie4_5 ernie4_5-moe eurobert exaone exaone-moe exaone4 falcon falcon-h1
    flint gemma gemma-embedding gemma-embedding2 gemma2 gemma3 gemma3n gemma4 gemma4-assistant
    glm-dsa glm4 glm4moe glm5-next gpt-oss gpt2 gptj gptneox granite granite_swa granitehybrid
    granitemoe graniteswitch grok grovemoe hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4
    inkling2 inkling2_loop internlm2 jais jais2 jamba jina-bert-v2 jina-bert-v3 k2-horizon kimi-k3
    kimi-k31 kimi-linear kokoro kolibri1 laguna lfm2 lfm2moe lfm3 limite llada llada-moe llama
    llama-embed llama4 maincoder maion-coder mamba mamba2 maple mellum metis16 mimo2 minicpm
    minicpm3 minimax-01 minimax-m2 minimax-m3 mistral-large4 mistral3 mistral4 modern-bert moshi mpt
    muse-glimmer muse-spark nanbeige nemotron nemotron_h nemotron_h_moe neo-bert nomic-bert
    nomic-bert-moe olmo olmo2 olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo
    plamo2 plamo3 plm pockettts qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe
    qwen3next qwen3tts qwen3vl qwen3vlmoe qwen4exp refact ricursive rnd1 rwkv6 rwkv6qwen2 rwkv7
    seed_oss sensenova_u1 smallthinker smollm3 spark2_5 stablelm starcoder starcoder2 step35 t5
    t5encoder talkie tiny-voca vllm-decision2 wavtokenizer-dec xing4_0 xverse zaya1 zonos3
    """.split()
)


def _fed_by(norm: str, *matrices: str) -> dict[str, str]:
    return {f"{matrix}.weight": f"{norm}.weight" for matrix in matrices}


_PRE_NORM = {
    **_fed_by("attn_norm", "attn_q", "attn_k", "attn_v", "attn_qkv"),
    **_fed_by("ffn_norm", "ffn_up", "ffn_gate", "ffn_up_exps", "ffn_gate_exps"),
    **_fed_by("output_norm", "output"),
}


def _always(model: LazyModel) -> bool:
    return True


def _has_layers(count: int) -> Callable[[int, bool], bool]:
    return lambda layers, shared_keys: layers == count


def _windowed(period: int, *, first: bool = False) -> Architecture:
    """Returns a row with the period of full attention that llama.cpp assumes."""
    return Architecture(layer_patterns=(sliding_window(period, first=first),))


def _keeping(pattern: str) -> Architecture:
    """Returns a row whose small steering matrices stay unquantized, as in llama-quantize."""
    return Architecture(tag=partial(ggml_tags, also_kept=pattern))


def _tags_like(roles: dict[str, Role]) -> Callable[[TensorInfo], Tags]:
    """Returns a tagger under which these matrices, which have no role, count as having these."""

    def tag(tensor: TensorInfo) -> Tags:
        tags = ggml_tags(tensor)
        return tags._replace(like=roles.get(tags.part.removesuffix(".weight")))

    return tag


def _norm_before_bert_attention(tags: Tags) -> str | None:
    """BERT normalises after each block, so attention reads the layer before's last norm."""
    if tags.layer is None or tags.role not in (Role.Q, Role.K, Role.V, Role.QKV):
        return None
    if tags.layer == 0:
        return "token_embd_norm.weight"
    return f"blk.{tags.layer - 1}.layer_output_norm.weight"


def _norm_before_cross_attention(tags: Tags) -> str | None:
    reads_encoder = tags.part in ("cross_attn_k.weight", "cross_attn_v.weight")
    return "enc.output_norm.weight" if reads_encoder else None


# An ordinary decoder normalises before attention and before its feed-forward block.
DECODER = Architecture(norm_before=_PRE_NORM, matrices_before=_FEED_FORWARD)
MIXTURE_OF_EXPERTS = Architecture(
    norm_before=_PRE_NORM | _fed_by("ffn_norm", *_FEED_FORWARD_INPUTS), matrices_before=_EXPERTS
)
_POST_ATTENTION_NORM = _PRE_NORM | _fed_by("post_attention_norm", *_FEED_FORWARD_INPUTS)
_GEMMA = replace(
    DECODER,
    can_lose_heads=layer_rules.gemma_scale_ignores_heads,
    before_layer_edit=layer_rules.keep_gemma_attention_scale,
)
_STEERING = ("ssm_alpha", "ssm_beta", "ssm_beta_alpha", "ssm_ba")  # of a delta network's state
_QWEN3_5 = Architecture(
    tag=_tags_like({"attn_gate": Role.Q, "ssm_out": Role.O} | dict.fromkeys(_STEERING, Role.K)),
    norm_before=_POST_ATTENTION_NORM
    | _fed_by("attn_norm", "attn_gate", "attn_qkv_gate", *_STEERING),
    matrices_before=_EXPERTS,
    can_lose_heads=_always,
    layer_patterns=(LINEAR_ATTENTION._replace(adjustable=True),),
)
_BERT = Architecture(
    tag=classifier_tags,
    norm_before=_fed_by("attn_output_norm", "ffn_up", "ffn_gate"),
    norm_elsewhere=_norm_before_bert_attention,
    matrices_before=_FEED_FORWARD,
    predicts_tokens=False,
)
_MAMBA_HYBRID = Architecture(
    tag=_tags_like({"ssm_in": Role.QKV, "ssm_out": Role.O}),
    norm_before={**MIXTURE_OF_EXPERTS.norm_before, **_fed_by("attn_norm", "ssm_in")},
    matrices_before=_EXPERTS,
    before_layer_edit=layer_rules.keep_both_kinds,
)
# Each of its layers has one block, and so one norm.
_NEMOTRON_H = replace(
    _MAMBA_HYBRID,
    norm_before=_PRE_NORM
    | _fed_by("attn_norm", "ssm_in", "ffn_latent_down", *_FEED_FORWARD_INPUTS),
)
_LFM2 = Architecture(
    tag=_tags_like({"shortconv.in_proj": Role.QKV, "shortconv.out_proj": Role.O}),
    norm_before={
        **MIXTURE_OF_EXPERTS.norm_before,
        **_fed_by("attn_norm", "shortconv.in_proj"),
        **_fed_by("token_embd_norm", "output"),
    },
    matrices_before=_EXPERTS,
    before_layer_edit=layer_rules.keep_both_kinds,
)
_T5 = Architecture(
    tag=_tags_like({"attn_o": Role.O, "cross_attn_o": Role.O}),
    norm_before=_PRE_NORM
    | _fed_by("cross_attn_norm", "cross_attn_q")
    | _fed_by("dec.output_norm", "output"),
    norm_elsewhere=_norm_before_cross_attention,
    matrices_before=_FEED_FORWARD,
    # T5's gains mostly undo a very uneven residual stream. Taken at face value, they doubled the
    # error of some of t5-small's query and key matrices.
    damps_estimates=True,
    # In t5-small and flan-t5-small its errors cost a fifth to a quarter of all the layers'.
    embedding_sensitivity=8,
    stacks={"enc.blk": "block_count", "dec.blk": "decoder_block_count"},
    shared_from_first_layer=("attn_rel_b.weight",),
)

# The keys are the values of general.architecture.
ARCHITECTURES: dict[str, Architecture] = {
    "afmoe": _windowed(4),
    "bert": _BERT,
    "chatglm": DECODER,
    "cohere2": replace(
        DECODER,
        norm_before=_PRE_NORM | _fed_by("attn_norm", "ffn_up", "ffn_gate"),
        layer_patterns=(sliding_window(4),),
    ),
    # llama.cpp transposes Gemma 3's last matrix as it runs, which it cannot do with blocks.
    PROJECTOR: replace(_keeping(r"^mm\.input_projection"), predicts_tokens=False),
    "cohere2moe": _windowed(4, first=True),
    "deci": Architecture(is_70b=_has_layers(80)),
    "deepseek2": Architecture(
        tag=_tags_like(
            dict.fromkeys(["attn_q_a", "attn_q_b"], Role.Q)
            | {"attn_k_b": Role.K, "attn_kv_a_mqa": Role.V, "attn_v_b": Role.V}
        ),
        norm_before={
            **MIXTURE_OF_EXPERTS.norm_before,
            **_fed_by("attn_norm", "attn_q_a", "attn_kv_a_mqa"),
            **_fed_by("attn_q_a_norm", "attn_q_b"),
            **_fed_by("attn_kv_a_norm", "attn_kv_b", "attn_v_b"),
        },
        matrices_before=_EXPERTS,
        before_layer_edit=layer_rules.state_deepseek_guesses,
    ),
    "exaone-moe": _windowed(4),
    "exaone4": _windowed(4),
    "falcon": Architecture(is_falcon=True),
    "gemma-embedding": replace(
        DECODER, predicts_tokens=False, can_lose_heads=_always, layer_patterns=(sliding_window(6),)
    ),
    "gemma2": replace(_GEMMA, layer_patterns=(sliding_window(2, adjustable=True),)),
    "gemma3": replace(
        _GEMMA,
        layer_patterns=(sliding_window(6, adjustable=True, switch="attention.sliding_window"),),
    ),
    "gemma3n": _windowed(5),
    "gemma4": replace(
        DECODER,
        norm_before=_PRE_NORM | _fed_by("pre_ffw_norm_2", "ffn_gate_up_exps"),
        before_layer_edit=layer_rules.follow_gemma4_layers,
    ),
    "glm4": DECODER,
    "glm4moe": Architecture(norm_before=_POST_ATTENTION_NORM, matrices_before=_EXPERTS),
    "glm5-next": _keeping(
        rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
        r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight"
    ),
    # Its ffn_down gets no estimate, because that input has biases and an offset.
    "gpt-oss": Architecture(
        tag=gpt_oss_tags, norm_before=_POST_ATTENTION_NORM, layer_patterns=(sliding_window(2),)
    ),
    "gpt2": DECODER,
    "gptneox": DECODER,
    "granite": replace(DECODER, can_lose_heads=_always),
    "granitehybrid": _MAMBA_HYBRID,
    "granitemoe": MIXTURE_OF_EXPERTS,
    "inkling2": _keeping(_INKLING),
    "inkling2_loop": _keeping(_INKLING),
    "jais2": Architecture(is_70b=_has_layers(68)),
    "kimi-k31": _keeping(_INDEXER),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "limite": _keeping(r"attn_(ve_)?gate\.weight|mudd_"),
    "llama": replace(
        DECODER,
        matrices_before=_EXPERTS,  # Mixtral is a Llama with experts.
        can_lose_heads=_always,
        is_70b=lambda layers, shared_keys: layers == 80 and shared_keys,
    ),
    "llama4": replace(MIXTURE_OF_EXPERTS, layer_patterns=(sliding_window(4),)),
    "metis16": _keeping(r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_"),
    "minimax-m2": MIXTURE_OF_EXPERTS,
    "mistral3": replace(DECODER, can_lose_heads=_always),
    "modern-bert": replace(
        DECODER,
        tag=classifier_tags,
        predicts_tokens=False,
        layer_patterns=(sliding_window(3, first=True),),
        before_layer_edit=layer_rules.keep_first_layer_first,
    ),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "nomic-bert": _BERT,
    "olmo": Architecture(is_70b=_has_layers(80)),
    # No norm comes before its blocks, so nothing is estimated.
    "olmo2": Architecture(
        matrices_before=_FEED_FORWARD,
        layer_patterns=(sliding_window(4, switch="attention.sliding_window"),),
    ),
    "phi3": DECODER,
    "plamo3": _windowed(8),
    "qwen2": replace(DECODER, is_70b=_has_layers(80)),
    "qwen2moe": MIXTURE_OF_EXPERTS,
    "qwen2vl": DECODER,
    "qwen3": replace(DECODER, tag=classifier_tags, can_lose_heads=_always),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "qwen3moe": MIXTURE_OF_EXPERTS,
    "qwen3next": replace(_QWEN3_5, layer_patterns=(LINEAR_ATTENTION,)),
    "qwen3vl": replace(DECODER, before_layer_edit=layer_rules.keep_deepstack_layers),
    "qwen3vlmoe": replace(MIXTURE_OF_EXPERTS, before_layer_edit=layer_rules.keep_deepstack_layers),
    "qwen4exp": Architecture(
        tag=_QWEN3_5.tag,
        layer_patterns=_QWEN3_5.layer_patterns,
        before_layer_edit=layer_rules.follow_ngram_layer,
    ),
    "smallthinker": _windowed(4, first=True),
    "smollm3": replace(
        DECODER, can_lose_heads=_always, layer_patterns=(LayerPattern("no rotary positions", 4),)
    ),
    "t5": _T5,
    "t5encoder": replace(_T5, predicts_tokens=False, stacks={"enc.blk": "block_count"}),
    "vllm-decision2": _keeping(r"^decision\."),
    "xing4_0": _keeping(r"hc_"),
    "zaya1": _keeping(r"ffn_router_|cca_conv_grp"),
    # Image and video models.
    "aura": images.AURA_FLOW,
    "cosmos": images.COSMOS,
    "flux": images.FLUX,
    "hidream": images.HIDREAM,
    "hyvid": images.HUNYUAN_VIDEO,
    "ltxv": images.LTX,
    "lumina2": images.LUMINA_2,
    "qwen_image": images.QWEN_IMAGE,
    "sd1": images.SD1,
    "sd3": images.SD3,
    "sdxl": images.SDXL,
    "stable-diffusion.cpp": images.ANY_MODEL,
    "wan": images.WAN,
}


def architecture_of(model: LazyModel) -> Architecture:
    if model.container is Container.LEGACY:
        return _LEGACY[model.format]
    row = ARCHITECTURES.get(model.architecture, _UNKNOWN)
    if isinstance(row, images.ImageArchitecture):
        # Without a linear layer, the tensors' names are not torch's and say nothing.
        if any(map(images.is_linear, model.tensors)):
            return row
        row = _UNKNOWN
    return _BARE if model.bare else row


def legacy_dialects() -> list[Dialect]:
    return [loader.dialect for loader in LOADERS.values()]


def tagged(model: LazyModel) -> LazyModel:
    """Returns the model with each tensor's layer and role, and why it must be kept if it must."""
    tag = architecture_of(model).tag
    model = replace(model, tensors=[replace(t, tags=tag(t)) for t in model.tensors])
    count = max(model.layer_count, max(model.blocks, default=0) + 1)
    if count > MAX_LAYERS:
        raise BadValueError(
            f"{printable(model.path)} has {count} layers, and the limit is {MAX_LAYERS}."
        )
    return model


def predicts_tokens(model: LazyModel) -> bool:
    causal = model.setting(f"{model.architecture}.attention.causal", True)
    pooled = model.count_setting("pooling_type") > 0
    return architecture_of(model).predicts_tokens and bool(causal) and not pooled


def refuse_misspelling(name: str, known: Collection[str]) -> None:
    """Refuses a name that is nearly a known one. Any other may be a newer or another runtime's."""
    if name in known:
        return

    def digits(text: str) -> str:
        return re.sub(r"[^0-9]", "", text)

    same_version = {
        re.sub(r"[^a-z0-9]", "", other): other
        for other in sorted(known)
        if digits(other) == digits(name)
    }
    plain = re.sub(r"[^a-z0-9]", "", name.lower())
    for near in get_close_matches(plain, same_version, n=1, cutoff=0.85):
        if abs(len(near) - len(plain)) < 2:  # a longer ending marks a variant
            raise BadValueError(
                f"The runtimes know no architecture {quoted(name)} and would not load this file; "
                f"{quoted(same_version[near])} may be meant. For a runtime of your own, choose a "
                "name that is less like it."
            )

"""The family of each model type that ggmlq converts."""

from ..model.model import LazyModel
from ..runtimes.architectures import architecture_of
from .families import (  # fmt: skip
    bark,
    bert,
    cohere,
    deepseek,
    gemma,
    gemma4,
    glm,
    glm4,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    lfm2,
    llama,
    llama4,
    minimax,
    ministral,
    mixtral,
    modernbert,
    nemotron_h,
    nomic_bert,
    olmo,
    opt,
    phi,
    qwen,
    qwen3_5,
    qwen3_next,
    qwen4_exp,
    qwen_moe,
    qwen_vl,
    smollm3,
    t5,
    whisper,
)
from .family import Family

# The keys are the values of model_type in config.json.
FAMILIES: dict[str, Family] = {
    "bark": bark.Bark(),
    "bert": bert.Bert(),
    "cohere2": cohere.Cohere2(),
    "deepseek_v2": deepseek.DeepSeekV2(),
    "deepseek_v3": deepseek.DeepSeekV3(),
    "gemma2": gemma.Gemma2(),
    "gemma3_text": gemma.Gemma3(),
    "gemma4_text": gemma4.Gemma4(),
    "gemma4_unified_text": gemma4.Gemma4(),
    "glm": glm4.Glm(),
    "glm4": glm4.Glm4(),
    "glm4_moe": glm.Glm4Moe(),
    "glm4_moe_lite": glm4.Glm4MoeLite(),
    "gpt2": gpt2.Gpt2(),
    "gpt_neox": gpt_neox.GptNeoX(),
    "gpt_oss": gpt_oss.GptOss(),
    "granite": granite.Granite(),
    "granitemoe": granite.GraniteMoe(),
    "granitemoehybrid": granite.Granite4(),
    "granitemoeshared": granite.GraniteMoe(shared=True),
    "lfm2": lfm2.Lfm2(),
    "lfm2_moe": lfm2.Lfm2Moe(),
    "llama": llama.Llama(),
    "llama4_text": llama4.Llama4(),
    "minimax_m2": minimax.MiniMaxM2(),
    "ministral": llama.Mistral(),
    "ministral3": ministral.Ministral3(),
    "mistral": llama.Mistral(),
    "mixtral": mixtral.Mixtral(),
    "modernbert": modernbert.ModernBert(),
    "nemotron_h": nemotron_h.NemotronH(),
    "nomic_bert": nomic_bert.NomicBert(),
    "olmo2": olmo.Olmo2(),
    "olmo3": olmo.Olmo3(),
    "opt": opt.Opt(),
    "phi3": phi.Phi3(),
    "qwen2": qwen.Qwen2(),
    "qwen2_5_vl_text": qwen_vl.Qwen2Vl(),
    "qwen2_moe": qwen_moe.Qwen2Moe(),
    "qwen2_vl_text": qwen_vl.Qwen2Vl(),
    "qwen3": qwen.Qwen3(),
    "qwen3_5_moe_text": qwen_moe.Qwen35Moe(),
    "qwen3_5_text": qwen3_5.Qwen35(),
    "qwen3_moe": qwen_moe.Qwen3Moe(),
    "qwen3_next": qwen3_next.Qwen3Next(),
    "qwen3_vl_moe_text": qwen_vl.Qwen3VlMoe(),
    "qwen3_vl_text": qwen_vl.Qwen3Vl(),
    "qwen4_exp_text": qwen4_exp.Qwen4Exp(),
    "roberta": bert.Roberta(),
    "smollm3": smollm3.SmolLM3(),
    "t5": t5.T5(),
    "umt5": t5.Umt5(),
    "whisper": whisper.Whisper(),
    "xlm-roberta": bert.Roberta(),
}


def family_named(model_type: object) -> Family:
    """Returns the family of a model type, or one that converts nothing."""
    return FAMILIES.get(str(model_type), Family())


def family_of(model: LazyModel) -> Family:
    """Returns the family that a converted file came from, or one that converts nothing.

    Of several with its architecture, it is the one whose signs it has, or else the first.
    """
    loader = architecture_of(model).loader
    name = model.format if loader else model.architecture
    candidates = [
        form
        for family in FAMILIES.values()
        for form in (family, *family.other_forms)
        if form.architecture == name and form.loader is loader
    ]
    if model.bare or not candidates:
        return Family()
    return next(filter(None, (family.for_file(model) for family in candidates)), candidates[0])

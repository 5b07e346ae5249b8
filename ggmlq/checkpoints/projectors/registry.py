"""The encoders of each multimodal model type, and which of a checkpoint's tensors are theirs."""

from ...settings import Settings
from . import gemma3, gemma4, gemma4_unified, mistral3, qwen2_vl, qwen3_vl, smolvlm
from .encoder import Encoder

# The keys are the values of model_type in config.json.
PROJECTORS: dict[str, tuple[Encoder, ...]] = {
    "gemma3": (gemma3.Gemma3(),),
    "gemma4": (gemma4.Gemma4Vision(), gemma4.Gemma4Audio()),
    "gemma4_unified": (gemma4_unified.UnifiedVision(), gemma4_unified.UnifiedAudio()),
    "idefics3": (smolvlm.SmolVlm(),),
    "mistral3": (mistral3.Mistral3(),),
    "qwen2_5_vl": (qwen2_vl.Qwen25Vl(),),
    "qwen2_vl": (qwen2_vl.Qwen2Vl(),),
    "qwen3_5": (qwen3_vl.Qwen3Vl(has_deepstack=False),),
    "qwen3_5_moe": (qwen3_vl.Qwen3Vl(has_deepstack=False),),
    "qwen3_vl": (qwen3_vl.Qwen3Vl(),),
    "qwen3_vl_moe": (qwen3_vl.Qwen3Vl(),),
    "smolvlm": (smolvlm.SmolVlm(),),
}


def encoders_of(config: Settings) -> tuple[Encoder, ...]:
    return PROJECTORS.get(str(config.get("model_type")), ())


def encoder_name(encoders: tuple[Encoder, ...], name: str) -> str | None:
    """Returns a tensor's or a module's name in its encoder's table, or None if it has none."""
    name = name.removeprefix("model.")
    name = name.removeprefix("language_model.")  # Some versions of transformers 5 save it there.
    owners = (encoder for encoder in encoders if name.partition(".")[0] in encoder.modules)
    return next((encoder.rename(name) for encoder in owners), None)

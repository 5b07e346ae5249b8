"""The text model inside a multimodal checkpoint, as if it had been saved alone."""

from collections.abc import Iterable

from ..errors import printable
from ..remarks import note
from ..settings import Settings
from .registry import FAMILIES

# Each layout's prefix becomes a text model's own. The first that fits wins.
_TEXT_PREFIXES = {
    # Some versions of transformers 5 repeat a level as they save Qwen3.5.
    "model.language_model.language_model.language_model.": "model.",
    "model.language_model.language_model.": "model.",
    "model.language_model.model.": "model.",
    "model.language_model.lm_head.": "lm_head.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
    "language_model.": "model.",
}
# These lie beside the text model and give its results, so a table must place or refuse them.
_HEADS = ("lm_head.", "score.", "classifier.", "qa_outputs.", "mtp.", "model.mtp.")
# What the whole checkpoint says of these holds for its text model.
_SHARED_KEYS = (
    "tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id", "vision_config"
)  # fmt: skip
# These have one kind of text model, whose settings older checkpoints have in no section.
_FLAT_TYPES = ("qwen2_vl", "qwen2_5_vl")
# transformers assumes these text models where text_config names none.
_USUAL_TEXT_MODELS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "smolvlm": "llama",
}


def is_multimodal(config: Settings) -> bool:
    """Says whether the config wraps a text model's. A text model may have kept the section."""
    if not isinstance(config.get("text_config"), dict):
        return config.get("model_type") in _FLAT_TYPES
    return str(config.get("model_type")) not in FAMILIES


def text_config(config: Settings) -> Settings:
    if not is_multimodal(config):
        return config
    model_type, is_flat = str(config.get("model_type")), config.get("text_config") is None
    own = config if is_flat else config.section("text_config")
    values = {"model_type": _USUAL_TEXT_MODELS.get(model_type), **own.values}
    values |= {key: config.get(key) for key in _SHARED_KEYS if config.get(key) is not None}
    if model_type in _FLAT_TYPES:
        values["model_type"] = f"{model_type}_text"
        if own.get("tie_word_embeddings"):  # Here either of the two may say so.
            values["tie_word_embeddings"] = True
    return Settings(values, config.origin, path=own.path)


def text_names(names: Iterable[str], owner: str) -> dict[str, str]:
    """Returns the new name of each that belongs to the text model, or all if nothing wraps it."""
    names = list(names)
    if not any(name.startswith(tuple(_TEXT_PREFIXES)) for name in names):
        return {name: name for name in names}
    renamed, left_out = {}, set()
    for name in names:
        prefix = next((prefix for prefix in _TEXT_PREFIXES if name.startswith(prefix)), None)
        if prefix is not None:
            renamed[name] = _TEXT_PREFIXES[prefix] + name.removeprefix(prefix)
        elif f"{name}.".startswith(_HEADS):
            renamed[name] = name
        else:
            left_out.add(name.removeprefix("model.").partition(".")[0])
    if left_out:
        parts = printable(", ".join(sorted(left_out)))
        note(f"Only the text model of {printable(owner)} is converted. Left out: {parts}.")
    return renamed

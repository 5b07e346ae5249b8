"""Which layers have full attention, in models that alternate it with a cheaper kind."""

from ...errors import option
from ...inputs import MAX_LAYERS
from ...model.metadata import Kind, Value
from ...model.model import LazyModel
from ...remarks import note
from ...runtimes.layer_rules import WINDOW_PATTERN_KEY, period_of, warn_if_all_sliding, with_period
from ...settings import Settings

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
WINDOW_KEY = "attention.sliding_window"
_WINDOWED_UNLESS_NULL = ("mistral", "ministral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe")


def layer_count(config: Settings) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)


def full_attention(config: Settings, other_kind: str, usual_period: int) -> list[bool]:
    """Returns a flag for each layer, which is set if it has full attention."""
    count = layer_count(config)
    if config.get("layer_types") is None:
        return with_period(usual_period, count)
    kinds = config.strings("layer_types")
    if len(kinds) != count or not set(kinds) <= {FULL, other_kind}:
        raise config.wrong("layer_types", f"{FULL} or {other_kind} for each of {count} layers")
    return [kind == FULL for kind in kinds]


def full_attention_period(config: Settings, other_kind: str, usual_period: int) -> int:
    """Returns the period of full attention, for builds of llama.cpp that take no list of flags."""
    period = period_of(full_attention(config, other_kind, usual_period), usual_period)
    if period is None:
        raise config.error(
            f"{config.name('layer_types')} is irregular, but llama.cpp needs {FULL} in the last "
            "layer of every so many"
        )
    return period


def window_metadata(config: Settings, stated: int, assumed: int) -> dict[str, Value]:
    """Returns the metadata for the period of full attention, unless llama.cpp assumes it."""
    period = full_attention_period(config, SLIDING, stated)
    warn_if_all_sliding(with_period(period, layer_count(config)))
    if period == 1:
        return {WINDOW_KEY: Value.of(Kind.U32, 0)}
    return {} if period == assumed else {WINDOW_PATTERN_KEY: Value.of(Kind.U32, period)}


def require_rope_in_three_of_four(config: Settings) -> None:
    """Refuses other layers without rotary positions than llama.cpp assumes."""
    count, key = layer_count(config), "no_rope_layers"
    if config.get(key):
        unrotated = [not rotates for rotates in config.typed(key, list)[:count]]
    else:
        key = "no_rope_layer_interval"
        unrotated = with_period(4 if config.get(key) is None else config.count(key), count)
    if unrotated != with_period(4, count):
        raise config.wrong(key, "such that just every fourth layer lacks rope, for llama.cpp")


def with_context_in_window(model: LazyModel, config: Settings) -> LazyModel:
    """Ends the context at the sliding window, for architectures where llama.cpp has none."""
    window, context = _sliding_window(config), model.count_setting("context_length")
    if not 0 < window < context:
        return model
    key = f"{model.architecture}.context_length"
    note(
        f"The context ends at the sliding window of {window} tokens, which llama.cpp lacks. For "
        f"more, with results unlike the model's, set {key} with {option('override_kv')}."
    )
    return model.with_counts({"context_length": window})


def _sliding_window(config: Settings) -> int:
    """Returns the window that transformers applies in some layer, or 0."""
    model_type = config.get("model_type")
    if model_type in _WINDOWED_UNLESS_NULL and "sliding_window" not in config.values:
        config = config.changed(sliding_window=4096)
    slides = model_type in ("mistral", "ministral") or config.get("use_sliding_window", True)
    if config.get("layer_types") is not None:
        slides = slides and SLIDING in config.strings("layer_types")
    elif slides and model_type in ("qwen2", "qwen3"):
        slides = config.number("max_window_layers", 28) < config.count("num_hidden_layers")
    return config.count("sliding_window") if slides and config.get("sliding_window") else 0


def with_prediction_layers(model: LazyModel, count: int) -> LazyModel:
    """Counts the multi-token prediction layers among the others, as llama.cpp does."""
    if not count:
        return model
    counts = {"block_count": model.layer_count + count, "nextn_predict_layers": count}
    return model.with_counts(counts)

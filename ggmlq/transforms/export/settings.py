"""The values of config.json that go with a model's tensors, after layers or units were removed."""

from typing import Any

from ...families.mapping import TensorMapping
from ...families.naming import OUTPUT
from ...model.model import LazyModel
from ...parsing.settings import Settings
from ..lora_on_gguf import config_in_metadata
from .origin import CheckpointOrigin

_LAYERS, _HEADS, _HEAD_SIZE = "block_count", "attention.head_count", "attention.key_length"
_SIZE_KEYS = (
    _LAYERS, "decoder_block_count", "feed_forward_length", _HEADS, "attention.head_count_kv",
    _HEAD_SIZE,
)  # fmt: skip
# Numbers of layers that only some families state, by their keys in config.json.
_LAYER_COUNTS = {
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "first_k_dense_replace": "leading_dense_block_count",
}
_PER_LAYER_LISTS = ("layer_types", "no_rope_layers", "mlp_layer_types")


def config_of(model: LazyModel, mapping: TensorMapping) -> Settings:
    """What the mapping needs to run backwards."""
    stated = config_in_metadata(model, mapping, tied=False)
    if not isinstance(model.origin, CheckpointOrigin):
        return stated
    values = {key: value for key, value in stated.values.items() if type(value) in (int, float)}
    return model.origin.config.changed(**values)


def sizes_of(model: LazyModel, mapping: TensorMapping) -> dict[str, int]:
    """By the keys of config.json."""
    sizes = {}
    for key in _SIZE_KEYS:
        name, size = mapping.metadata.get(key, (None, None))[1], model.count_setting(key)
        if key == _LAYERS:  # config.json does not count the layers that draft tokens
            size -= model.count_setting("nextn_predict_layers")
            name = "num_hidden_layers" if name == "all_layers" else name
        if size and isinstance(name, str) and name.isidentifier():
            sizes[name] = size
    return sizes


def changed_settings(
    source: LazyModel, model: LazyModel, origin: CheckpointOrigin, layers: tuple[int, ...] | None
) -> dict[str, Any]:
    """`layers` are those that were kept, if any were not."""
    before, after = sizes_of(source, origin.mapping), sizes_of(model, origin.mapping)
    changes: dict[str, Any] = {key: size for key, size in after.items() if size != before.get(key)}
    if model.count_setting(_HEADS) != source.count_setting(_HEADS):
        changes["head_dim"] = model.count_setting(_HEAD_SIZE)  # which would follow from them
    whole = origin.config_file
    text = whole.section("text_config") if whole.get("text_config") else whole
    for key in _PER_LAYER_LISTS if layers else ():
        if isinstance(items := text.get(key), list):
            changes[key] = [items[layer] for layer in layers or () if layer < len(items)]
    for name, key in _LAYER_COUNTS.items():
        old, new = (each.setting(f"{model.architecture}.{key}") for each in (source, model))
        if new != old and type(new) is int and origin.config.get(name) is not None:
            changes[name] = new
    if text.get("vocab_size") not in (None, origin.config.get("vocab_size")):  # by an adapter
        changes["vocab_size"] = origin.config.get("vocab_size")
    if origin.config.flag("tie_word_embeddings") and any(t.name == OUTPUT for t in model.tensors):
        changes["tie_word_embeddings"] = False
    return changes


def other_changes(source: LazyModel, model: LazyModel, changes: dict[str, Any]) -> list[str]:
    """Metadata that changed, and for which no key of config.json is known."""
    prefix = f"{model.architecture}."
    known = {*_SIZE_KEYS, "attention.recurrent_layers", "nextn_predict_layers"}
    known |= {key for name, key in _LAYER_COUNTS.items() if name in changes}
    if "layer_types" in changes:
        known |= {"attention.sliding_window_pattern", "full_attention_interval"}
    widths = model.setting(f"{prefix}feed_forward_length")
    if isinstance(widths, list) and any(width % (widths[0] or 1) for width in widths):
        known.remove("feed_forward_length")  # one size no longer gives them all
    return [
        key
        for key, value in model.metadata.items()
        if key.startswith(prefix)
        and key.removeprefix(prefix) not in known
        and value != source.metadata.get(key)
    ]

"""The config.json that goes with a safetensors destination, after layers or units were removed.

It is written where that is possible. Otherwise a notice says what it must hold.
"""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..checkpoints.backwards import CheckpointOrigin, first_size, mapping_behind
from ..checkpoints.mapping import TensorMapping
from ..checkpoints.registry import family_of
from ..errors import BadValueError, GgmlqError, printable
from ..files.output_file import FileLayout
from ..inputs import parse_json, read_text
from ..model.model import LazyModel
from ..plan.plan import Inputs
from ..pruning.choices import TO_ZERO
from ..qtype import QType
from ..remarks import note
from ..runtimes.architecture import OUTPUT
from ..runtimes.layers import KeepLayers
from ..settings import Settings, shown

_LAYERS, _HEADS, _HEAD_SIZE = "block_count", "attention.head_count", "attention.key_length"
_SIZE_KEYS = (
    _LAYERS, "decoder_block_count", "feed_forward_length", _HEADS, "attention.head_count_kv",
    _HEAD_SIZE,
)  # fmt: skip
# Numbers of layers that only some families state, by their keys in config.json.
_LAYER_COUNTS = {
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "first_k_dense_replace": "leading_dense_block_count",
    "num_dense_layers": "leading_dense_block_count",
}
_PER_LAYER_LISTS = ("layer_types", "no_rope_layers", "mlp_layer_types", "layers_block_type")
_OF_QUANTIZING = ("quantization_config", "compression_config", "quantization")
_LOADED_BY_TRANSFORMERS = "model.safetensors"
_DTYPES = {QType.F32: "float32", QType.F16: "float16", QType.BF16: "bfloat16"}
_CHECK_HEADS = ("llama", "gemma2", "gemma3_text")
_WITHOUT_EFFECT = ("transformers_version", "use_cache")


def config_layouts(path: str, inputs: Inputs, qtype: QType) -> list[FileLayout]:
    """Lay out config.json for weights that must be loaded as `qtype`, unless one exists."""
    model, origin = inputs.model, inputs.model.origin
    folder, name = os.path.split(path)
    layout = FileLayout(os.path.join(folder, "config.json"))
    meets_config = name == _LOADED_BY_TRANSFORMERS and os.path.lexists(layout.path)
    if not isinstance(origin, CheckpointOrigin):
        mapping = mapping_behind(model)
        if sizes := mapping and _sizes_of(model, mapping):
            note(f"Take config.json from the model's checkpoint. It must have {_listed(sizes)}.")
            if meets_config:
                present = _present(layout.path)
                present |= present.get("text_config") or {}
                stated = {key: size for key, size in sizes.items() if present.get(key) is not None}
                _refuse_differences(layout.path, present, stated)
        return []
    layers = next((e.layers for e in inputs.spec.edits if isinstance(e, KeepLayers)), None)
    changes = _changed_settings(inputs.source, model, origin, layers)
    others = _other_changes(inputs.source, model, changes)
    if _moves_the_window(origin.config, layers or ()):
        others.append("the layers that max_window_layers gives a sliding window")
    if others:
        raise BadValueError(
            f"{printable(model.path)}: {printable(', '.join(others))} would change, and ggmlq "
            "cannot say that in config.json. Write a GGUF file, or keep other layers."
        )
    _refuse_odd_heads(model.path, origin, changes)
    config = _changed(_without_paths(origin.config_file.values), changes, _DTYPES[qtype])
    if changes:
        note(f"These values of config.json change: {_listed(changes)}.")
    if name != _LOADED_BY_TRANSFORMERS or not origin.config_file.values:
        return []
    if meets_config:
        _refuse_differences(
            layout.path, _present(layout.path), dict.fromkeys(_OF_QUANTIZING) | config
        )
        return []
    layout.add_bytes(json.dumps(config, indent=2).encode() + b"\n")
    note("config.json is written too. For a whole checkpoint, add the tokenizer's files.")
    return [layout]


def _sizes_of(model: LazyModel, mapping: TensorMapping) -> dict[str, int]:
    """Return the model's sizes under their keys in config.json."""
    sizes = {}
    for key in _SIZE_KEYS:
        name = mapping.metadata.get(key, (None, None))[1]
        size = first_size(model.setting(f"{model.architecture}.{key}"))
        if not isinstance(size, int):
            continue
        if key == _LAYERS:  # config.json does not count the layers that draft tokens
            size -= model.count_setting("nextn_predict_layers")
        if size and isinstance(name, str) and name.isidentifier():
            sizes[name] = size
    return sizes


def _changed_settings(
    source: LazyModel, model: LazyModel, origin: CheckpointOrigin, layers: tuple[int, ...] | None
) -> dict[str, Any]:
    """Return the values of config.json that change. `layers` are those kept, if any were not."""
    before, after = _sizes_of(source, origin.mapping), _sizes_of(model, origin.mapping)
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
    return family_of(model).config_changes(origin.config, changes, layers or ())


def _other_changes(source: LazyModel, model: LazyModel, changes: dict[str, Any]) -> list[str]:
    """Return the metadata keys that changed, and for which no key of config.json is known."""
    prefix = f"{model.architecture}."
    known = {*_SIZE_KEYS, "attention.recurrent_layers", "nextn_predict_layers"}
    known |= {key for name, key in _LAYER_COUNTS.items() if name in changes}
    if "layer_types" in changes:
        known |= {"attention.sliding_window_pattern", "full_attention_interval"}
    widths = model.setting(f"{prefix}feed_forward_length")
    if isinstance(widths, list) and any(width % (first_size(widths) or 1) for width in widths):
        known.remove("feed_forward_length")  # one size no longer gives them all
    return [
        key
        for key, value in model.metadata.items()
        if key.startswith(prefix)
        and key.removeprefix(prefix) not in known
        and value != source.metadata.get(key)
    ]


def _moves_the_window(config: Settings, layers: Sequence[int]) -> bool:
    """Without `layer_types`, Qwen slides its window in all layers from a number on."""
    if not config.get("use_sliding_window") or config.get("layer_types"):
        return False
    first = config.number("max_window_layers", 28)
    return any((old < first) != (new < first) for new, old in enumerate(layers))


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{printable(key)} = {shown(value)}" for key, value in values.items())


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the folder that a model was loaded from, which transformers used to record."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "_name_or_path"
    }


def _changed(config: Mapping[str, Any], changes: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """transformers loads weights in the config's type, which could round them off their grids."""
    changed = {key: value for key, value in config.items() if key not in _OF_QUANTIZING}
    changed |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    if not isinstance(config.get("text_config"), dict):
        return changed | dict(changes)
    changed["text_config"] = _changed(config["text_config"], changes, dtype)
    if "tie_word_embeddings" in changes:
        changed["tie_word_embeddings"] = changes["tie_word_embeddings"]
    return changed


def _refuse_odd_heads(path: str, origin: CheckpointOrigin, changes: Mapping[str, Any]) -> None:
    heads, width = changes.get("num_attention_heads"), origin.config.get("hidden_size")
    if heads and width % heads and origin.config.get("model_type") in _CHECK_HEADS:
        raise BadValueError(
            f"{printable(path)}: transformers would refuse the result, since {heads} heads do not "
            f"divide its width of {width}. Write a GGUF file, or zero the heads: {TO_ZERO}."
        )


def _present(path: str) -> dict[str, Any]:
    try:
        return _without_paths(parse_json(read_text(path), path))
    except (GgmlqError, OSError):
        return {}


def _refuse_differences(path: str, present: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    keys = (key for key in wanted if key not in _WITHOUT_EFFECT)
    if differing := {key: wanted[key] for key in keys if wanted[key] != present.get(key)}:
        raise BadValueError(
            f"{printable(path)} would not fit the weights, which need {_listed(differing)}. "
            "Write them to another folder, or remove that file."
        )

"""The config.json that goes with a safetensors destination: written if possible, or else said."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ..containers.layout import FileLayout
from ..errors import BadValueError, GgmlqError, printable
from ..families.mapping import mapping_of
from ..families.registry import family_of
from ..parsing.settings import shown
from ..parsing.text_files import parse_json, read_text
from ..planning.inputs import Inputs
from ..planning.pruning.loadable import TO_ZERO
from ..qtype import QType
from ..remarks import note
from ..transforms.export.origin import CheckpointOrigin
from ..transforms.export.settings import changed_settings, other_changes, sizes_of
from ..transforms.layers import KeepLayers

_LOADED_BY_TRANSFORMERS = "model.safetensors"
_DTYPES = {QType.F32: "float32", QType.F16: "float16", QType.BF16: "bfloat16"}
_CHECK_HEADS = ("llama", "gemma2", "gemma3_text")
_WITHOUT_EFFECT = ("_name_or_path", "transformers_version", "use_cache")


def config_layouts(path: str, inputs: Inputs, qtype: QType) -> list[FileLayout]:
    """A config.json that exists is never replaced. The weights must be loaded as `qtype`."""
    model, origin = inputs.model, inputs.model.origin
    folder, name = os.path.split(path)
    layout = FileLayout(os.path.join(folder, "config.json"))
    meets_config = name == _LOADED_BY_TRANSFORMERS and os.path.lexists(layout.path)
    if not isinstance(origin, CheckpointOrigin):
        mapping = None if model.bare else mapping_of(family_of(model))
        if sizes := mapping and sizes_of(model, mapping):
            note(f"Take config.json from the model's checkpoint. It must have {_listed(sizes)}.")
            if meets_config:
                present = _present(layout.path)
                present |= present.get("text_config") or {}
                stated = {key: size for key, size in sizes.items() if present.get(key) is not None}
                _refuse_differences(layout.path, present, stated)
        return []
    layers = next((e.layers for e in inputs.spec.edits if isinstance(e, KeepLayers)), None)
    changes = changed_settings(inputs.source, model, origin, layers)
    if others := other_changes(inputs.source, model, changes):
        raise BadValueError(
            f"{printable(model.path)}: {printable(', '.join(others))} would change, and ggmlq "
            "cannot say that in config.json. Write a GGUF file, or keep other layers."
        )
    _refuse_odd_heads(model.path, origin, changes)
    config = _changed(origin.config_file.values, changes, _DTYPES[qtype])
    if changes:
        note(f"These values of config.json change: {_listed(changes)}.")
    if name != _LOADED_BY_TRANSFORMERS or not origin.config_file.values:
        return []
    if meets_config:
        _refuse_differences(
            layout.path, _present(layout.path), {"quantization_config": None} | config
        )
        return []
    layout.add_bytes(json.dumps(config, indent=2).encode() + b"\n")
    note("config.json is written too. For a whole checkpoint, add the tokenizer's files.")
    return [layout]


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{printable(key)} = {shown(value)}" for key, value in values.items())


def _changed(config: Mapping[str, Any], changes: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    """transformers loads weights in the config's type, which could round them off their grids."""
    changed = {key: value for key, value in config.items() if key != "quantization_config"}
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
        return dict(parse_json(read_text(path), path))
    except (GgmlqError, OSError):
        return {}


def _refuse_differences(path: str, present: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    keys = (key for key in wanted if key not in _WITHOUT_EFFECT)
    if differing := {key: wanted[key] for key in keys if wanted[key] != present.get(key)}:
        raise BadValueError(
            f"{printable(path)} would not fit the weights, which need {_listed(differing)}. "
            "Write them to another folder, or remove that file."
        )

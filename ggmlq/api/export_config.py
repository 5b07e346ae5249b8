"""The config.json that goes with a safetensors destination: written if possible, or else said."""

import json
import os
from collections.abc import Mapping
from typing import Any

from ..containers.layout import FileLayout
from ..errors import GgmlqError, printable
from ..families.mapping import mapping_of
from ..families.registry import family_of
from ..parsing.settings import shown
from ..parsing.text_files import parse_json, read_text
from ..planning.inputs import Inputs
from ..qtype import QType
from ..remarks import note, warn
from ..transforms.export.origin import CheckpointOrigin
from ..transforms.export.settings import changed_settings, other_changes, sizes_of
from ..transforms.layers import KeepLayers

_LOADED_BY_TRANSFORMERS = "model.safetensors"
_DTYPES = {QType.F32: "float32", QType.F16: "float16", QType.BF16: "bfloat16"}
_CHECK_HEADS = ("llama", "gemma2", "gemma3_text")


def config_layouts(path: str, inputs: Inputs, qtype: QType) -> list[FileLayout]:
    """A config.json that exists is never replaced. The weights must be loaded as `qtype`."""
    model, origin = inputs.model, inputs.model.origin
    if not isinstance(origin, CheckpointOrigin):
        mapping = None if model.bare else mapping_of(family_of(model))
        if sizes := mapping and sizes_of(model, mapping):
            note(f"Take config.json from the model's checkpoint. It must have {_listed(sizes)}.")
        return []
    layers = next((e.layers for e in inputs.spec.edits if isinstance(e, KeepLayers)), None)
    changes = changed_settings(inputs.source, model, origin, layers)
    if others := other_changes(inputs.source, model, changes):
        warn(f"{printable(', '.join(others))} changed too; make config.json say the same.")
    _warn_of_odd_heads(origin, changes)
    config = _changed(origin.config_file.values, changes, _DTYPES[qtype])
    if changes:
        note(f"These values of config.json change: {_listed(changes)}.")
    folder, name = os.path.split(path)
    layout = FileLayout(os.path.join(folder, "config.json"))
    if name != _LOADED_BY_TRANSFORMERS or not origin.config_file.values:
        return []
    if os.path.lexists(layout.path):
        _warn_of_differences(layout.path, config)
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


def _warn_of_odd_heads(origin: CheckpointOrigin, changes: Mapping[str, Any]) -> None:
    heads, width = changes.get("num_attention_heads"), origin.config.get("hidden_size")
    if heads and width % heads and origin.config.get("model_type") in _CHECK_HEADS:
        warn(
            f"transformers 5 refuses this model, since its {heads} heads do not divide its width "
            f"of {width}; llama.cpp runs it. To train it, zero the heads instead."
        )


def _warn_of_differences(path: str, wanted: Mapping[str, Any]) -> None:
    try:
        present = parse_json(read_text(path), path)
    except (GgmlqError, OSError):
        present = {}
    keys = [*wanted, "quantization_config"]
    if differing := {key: wanted.get(key) for key in keys if wanted.get(key) != present.get(key)}:
        warn(f"{printable(path)} is left as it is, but the weights need {_listed(differing)}.")

"""Comparing the architecture's keys in a file with those that the source's config.json implies."""

import math
from typing import Any

from ..errors import printable
from ..model.model import LazyModel
from ..settings import shown
from .pairing import main_layers
from .report import Finding

# These change no result, or only say what the tensors' shapes say. Converters differ in them.
_IDLE = (
    "context_length", "vocab_size", "feed_forward_length", "expert_feed_forward_length",
    "expert_shared_feed_forward_length", "attention.key_length", "attention.value_length",
    "attention.head_count_kv", "block_count", "nextn_predict_layers", "full_attention_interval",
    "classifier.output_labels",
)  # fmt: skip
# Where a file lacks one of these, llama.cpp takes this value, or runs without the feature.
_ASSUMED = {
    "rope.freq_base": 10000.0, "rope.scaling.factor": 1.0, "pooling_type": 0,
    "attention.sliding_window": 0,
}  # fmt: skip
_HEAD_POOLING = 4


def _keys(model: LazyModel) -> dict[str, Any]:
    prefix = f"{model.architecture}."
    keys = {
        k.removeprefix(prefix): model.setting(k) for k in model.metadata if k.startswith(prefix)
    }
    for key, value in keys.items():
        if isinstance(value, list) and len(value) == model.layer_count:  # one for each layer
            values = value[: main_layers(model)]
            keys[key] = values[0] if len(set(values)) == 1 else values
    return keys | {"layers": main_layers(model)}


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, (int, float)):
        return math.isclose(ours, theirs, rel_tol=1e-5)
    # One converter lists each layer's kind, where another gives a period.
    return bool(ours == theirs) or isinstance(ours, list) != isinstance(theirs, list)


def compare_settings(converted: LazyModel, file: LazyModel, *, was_run: bool) -> list[Finding]:
    """`was_run` says that the computation was right, which vouches for keys that one side lacks."""
    ours, theirs = _keys(converted), _keys(file)
    problems = []
    if converted.architecture != file.architecture and not was_run:
        names = printable(file.architecture), converted.architecture
        problems.append(f"The architecture is {names[0]}, where ggmlq writes {names[1]}")
    shared = [key for key in ours if key in theirs and key not in _IDLE]
    for key in shared:
        if not _agree(ours[key], theirs[key]):
            problems.append(
                f"{printable(key)} is {shown(theirs[key])}, but the source has {shown(ours[key])}"
            )
    for key, assumed in _ASSUMED.items():
        matters = key in ours and ours[key] not in (assumed, _HEAD_POOLING)
        # A short run shows the lack of any of these but a window.
        if matters and key not in theirs and (not was_run or key == "attention.sliding_window"):
            problems.append(f"The file lacks {key}, which is {shown(ours[key])} in the source")
    factor = theirs.get("rope.scaling.factor", 0)
    if factor not in (0, 1) and "rope.scaling.factor" not in ours and not was_run:
        problems.append(f"rope.scaling.factor is {shown(factor)}, but the source has none")
    if problems:
        return [Finding("settings", "different", f"{problem}.") for problem in problems]
    detail = f"{len(shared)} settings are the source's."
    if (context := theirs.get("context_length")) != ours.get("context_length"):
        detail += (
            f" Its context is {context} tokens, where ggmlq writes {ours.get('context_length')}."
        )
    return [Finding("settings", "same", detail)]

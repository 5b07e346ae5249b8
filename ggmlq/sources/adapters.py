"""Reading PEFT adapters, and refusing those that are no plain merge."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from ..containers.folder import Folder
from ..containers.input_file import InputFile
from ..errors import BadTypeError, BadValueError, MissingPathError, printable, quoted
from ..model.model import LazyTensor
from ..parsing.paths import as_path
from ..parsing.patterns import compile_pattern
from ..parsing.settings import Settings, is_number, shown
from .dtypes import as_tensors
from .hub import HUB, folder_at
from .weights import read_file

_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_KEY = re.compile(
    r"(.+?)\.(?:(lora_A|lora_B)\.weight|(lora_B\.bias|lora_embedding_[AB])"
    r"|(lora_magnitude_vector)(?:\.weight)?|(?:token_adapter\.)?(trainable_tokens_delta)"
    r"|(?:token_adapter\.)?(?:base_layer\.|modules_to_save\.)?([^.]+))",
    re.S,
)
# The others change the base model's weights as training starts.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_PLAIN_KEYS = frozenset(
    """alpha_pattern astra_config auto_mapping base_model_name_or_path bias corda_config
    ensure_weight_tying eva_config exclude_modules fan_in_fan_out inference_mode init_lora_weights
    layers_pattern layers_to_transform loftq_config lora_alpha lora_bias lora_dropout lora_ga_config
    megatron_config megatron_core merge_weights modules_to_save modules_to_tie peft_type
    peft_version qalora_group_size r rank_pattern revision runtime_config target_modules
    target_modules_to_tie task_type trainable_token_indices use_dora use_rslora""".split()
)
_VARIANT_KEY = re.compile(
    r"use_.*|.*_config|alora_invocation_tokens|layer_replication|target_parameters|enable_lora"
)


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    path: str  # of the weights
    config: Settings
    strength: float
    modules: dict[str, dict[str, LazyTensor]]  # by module, then by role, such as lora_A or weight

    def error(self, tensor: LazyTensor, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.path)}: {tensor.label} {problem}")

    def _setting(self, module: str, table: str, key: str) -> tuple[Settings, str]:
        patterns = self.config.section(table)
        for pattern in patterns.values:
            where = f"{printable(self.config.origin)}: {table}"
            if compile_pattern(rf"(?:.*\.)?(?:{pattern})", where).fullmatch(module):
                return patterns, pattern
        return self.config, key

    def rank(self, module: str) -> float:
        holder, key = self._setting(module, "rank_pattern", "r")
        return holder.positive(key, 8)

    def scale(self, module: str) -> float:
        holder, key = self._setting(module, "alpha_pattern", "lora_alpha")
        rank = self.rank(module)
        divisor = math.sqrt(rank) if self.config.flag("use_rslora") else rank
        return self.strength * holder.number(key, 8) / divisor


def parse_adapters(value: Any) -> list[tuple[str, float]]:
    """One adapter or several; each is a path, `path:scale` or a pair."""
    if value is None:
        return []
    one = isinstance(value, (str, bytes)) or _is_pair(value) or not isinstance(value, Iterable)
    if isinstance(value, dict):
        raise BadTypeError("lora takes paths, or pairs of a path and a scale, not a dict.")
    return [_path_and_strength(item) for item in ([value] if one else value)]


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2 and isinstance(value[1], Real)


def _path_and_strength(item: Any) -> tuple[str, float]:
    path, strength = as_path(item[0] if _is_pair(item) else item, "lora"), 1.0
    if _is_pair(item):
        strength = float(item[1])
    elif not os.path.exists(path):
        before, _, after = path.rpartition(":")
        try:
            path, strength = as_path(before, "lora"), float(after)
        except ValueError:
            if len(before) > 1 and os.path.exists(before):  # and is no drive letter
                raise BadValueError(
                    f"--lora takes ADAPTER[:SCALE], and {quoted(after)} is not a number like 0.5."
                ) from None
    if not is_number(strength):
        raise BadValueError(f"The scale of the adapter {printable(path)} is not finite.")
    if not (path.startswith(HUB) or os.path.exists(path)):
        raise MissingPathError(f"The adapter {printable(path)} does not exist.")
    return path, strength


def read_adapter(
    path: str, strength: float, files: list[InputFile], warnings: list[str]
) -> Adapter:
    place, name = os.path.split(path) if os.path.isfile(path) else (path, _WEIGHTS)
    name = _WEIGHTS if name == "adapter_config.json" else name
    folder = folder_at(place, files, warnings)
    config = folder.settings("adapter_config.json", required=True)
    _refuse_variants(config, warnings)
    if not folder.find(name) and "adapter_model.bin" in folder.names():
        raise BadValueError(
            f"{printable(path)} has only adapter_model.bin, a pickle, and loading one can run its "
            "code; save the adapter with safe_serialization=True."
        )
    file = folder.open(name)
    adapter = Adapter(folder, file.path, config, strength, {})
    for tensor in as_tensors(read_file(file)[1], config, warnings):
        key = _KEY.fullmatch(tensor.name.removeprefix(_PREFIX))
        if key is None:
            raise adapter.error(tensor, "is not named as PEFT names its tensors.")
        parts = adapter.modules.setdefault(key[1], {})
        if parts.setdefault(key[key.lastindex or 0], tensor) is not tensor:
            raise adapter.error(tensor, "is stored twice, under two spellings.")
    if not adapter.modules:
        raise file.error("holds no tensors; save the adapter again")
    return adapter


def _refuse_variants(config: Settings, warnings: list[str]) -> None:
    remedy = "merge it with PEFT's merge_and_unload, and quantize the result"
    if config.get("peft_type", "LORA") != "LORA":
        raise config.error(f"peft_type is {shown(config.get('peft_type'))}, not LORA; {remedy}")
    start = config.get("init_lora_weights", True)
    if start not in _PLAIN_STARTS:
        raise config.error(
            f"init_lora_weights is {shown(start)}, which changed the base model before training; "
            f"convert the adapter to plain LoRA, or {remedy}"
        )
    for key, value in config.values.items():
        if key in _PLAIN_KEYS or not value:
            continue
        if _VARIANT_KEY.fullmatch(key):
            raise config.error(f"{printable(key)} is set, which is no plain merge; {remedy}")
        warnings.append(f"{printable(config.origin)}: the unknown key {quoted(key)} is ignored.")

"""A PEFT adapter's tensors and settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..errors import BadValueError, printable
from ..files.folder import Folder
from ..inputs import compile_pattern
from ..model.tensor import LazyTensor
from ..settings import Settings


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    path: str  # of the weights
    name: str  # its folder's, or a lone file's
    config: Settings
    strength: float
    modules: dict[str, dict[str, LazyTensor]]  # by module, then by role, such as lora_A or weight
    # A lone file's rank and alpha for each module, which win over the config.
    stated: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # The modules' names as they were saved, which the config's patterns mean.
    _saved_names: Mapping[str, str] = field(default_factory=dict)

    def renamed(self, new_names: Mapping[str, str]) -> "Adapter":
        """Modules that get no name are left out."""
        modules = {new: self.modules[old] for old, new in new_names.items()}
        saved = {new: self._saved_names.get(old, old) for old, new in new_names.items()}
        return replace(self, modules=modules, _saved_names=saved)

    def error(self, tensor: LazyTensor, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.path)}: {tensor.label} {problem}")

    def _target_name(self, module: str, parameter: str) -> str:
        """What the patterns are matched with: the module's name, or that of its parameter."""
        module = self._saved_names.get(module, module)
        name = f"{module.replace('.base_layer', '')}.{parameter}"
        targets = self.config.strings("target_parameters", [])
        is_target = any(f".{name}".endswith(f".{target}") for target in targets)
        return name if is_target or parameter != "weight" else module

    def _setting(self, name: str, table: str, key: str) -> tuple[Settings, str]:
        patterns = self.config.section(table)
        for pattern in patterns.values:
            where = f"{printable(self.config.origin)}: {table}"
            if compile_pattern(rf"(?:.*\.)?(?:{pattern})", where).fullmatch(name):
                return patterns, pattern
        return self.config, key

    def rank(self, module: str, parameter: str = "weight") -> float:
        if module in self.stated:
            return self.stated[module][0]
        holder, key = self._setting(self._target_name(module, parameter), "rank_pattern", "r")
        return holder.positive(key, 8)

    def scale(self, module: str, parameter: str = "weight") -> float:
        if module in self.stated:
            rank, alpha = self.stated[module]
            return self.strength * alpha / rank
        holder, key = self._setting(
            self._target_name(module, parameter), "alpha_pattern", "lora_alpha"
        )
        rank = self.rank(module, parameter)
        divisor = math.sqrt(rank) if self.config.flag("use_rslora") else rank
        return self.strength * holder.number(key, 8) / divisor

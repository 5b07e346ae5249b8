"""A PEFT adapter's tensors and settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..containers.folder import Folder
from ..errors import BadValueError, printable
from ..model.tensor import LazyTensor
from ..parsing.patterns import compile_pattern
from ..parsing.settings import Settings


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    path: str  # of the weights
    config: Settings
    strength: float
    modules: dict[str, dict[str, LazyTensor]]  # by module, then by role, such as lora_A or weight
    _saved_names: Mapping[str, str] = field(
        default_factory=dict
    )  # which the config's patterns mean

    def renamed(self, new_names: Mapping[str, str]) -> "Adapter":
        """Modules that get no name are left out."""
        modules = {new: self.modules[old] for old, new in new_names.items()}
        saved = {new: self._saved_names.get(old, old) for old, new in new_names.items()}
        return replace(self, modules=modules, _saved_names=saved)

    def error(self, tensor: LazyTensor, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.path)}: {tensor.label} {problem}")

    def _setting(self, module: str, table: str, key: str) -> tuple[Settings, str]:
        patterns = self.config.section(table)
        module = self._saved_names.get(module, module)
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

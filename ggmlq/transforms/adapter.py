"""A PEFT adapter's tensors and settings."""

import math
from dataclasses import dataclass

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

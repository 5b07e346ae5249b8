"""A PEFT adapter's tensors and settings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..checkpoints.family import Family
from ..checkpoints.multimodal import text_names
from ..errors import BadValueError, printable
from ..files.folder import Folder
from ..inputs import compile_pattern
from ..model.tensor import LazyTensor, Tensors
from ..qtype import INTEGERS
from ..settings import Settings

# The roles of the factors A and B, for a linear layer and for an embedding.
LINEAR_FACTORS = ("lora_A", "lora_B")
EMBEDDING_FACTORS = ("lora_embedding_A", "lora_embedding_B")


@dataclass(frozen=True)
class Adapter:
    folder: Folder
    path: str  # of the weights
    name: str  # its folder's, or a lone file's
    config: Settings
    strength: float
    modules: dict[str, Tensors]  # by module, then by role, such as lora_A or weight
    # A lone file's rank and alpha for each module, which win over the config.
    stated: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    # The modules' names as they were saved, which the config's patterns mean.
    _saved_names: Mapping[str, str] = field(default_factory=dict)

    def for_family(self, family: Family) -> "Adapter":
        """Give the modules the names in the family's table, and keep only the text model's."""
        names = text_names(self.modules, self.path)
        saved = {family.rename(name): old for old, name in names.items()}
        modules = {new: self.modules[old] for new, old in saved.items()}
        return replace(self, modules=modules, _saved_names=saved)

    def error(self, tensor: LazyTensor, problem: str) -> BadValueError:
        return BadValueError(f"{printable(self.path)}: {tensor.label} {problem}")

    def parts(self, module: str) -> Tensors:
        """Return a module's tensors by role, in a dict that the caller may change."""
        for part in self.modules[module].values():
            if part.qtype in INTEGERS or not part.size:
                raise self.error(part, "is empty or holds integers, not weights.")
        return dict(self.modules[module])

    def check_rank(self, module: str, a: LazyTensor, b: LazyTensor) -> None:
        rank = self.rank(module)
        for factor, axis in ((a, 0), (b, 1)):
            if len(factor.shape) < 2 or factor.shape[axis] != rank:
                raise self.error(
                    factor, f"has shape {factor.shape}, but adapter_config.json says r = {rank:g}."
                )

    def _target_name(self, module: str, parameter: str) -> str:
        """Return what the config's patterns are matched with: a module's or a parameter's name."""
        module = self._saved_names.get(module, module)
        name = f"{module.replace('.base_layer', '')}.{parameter}"
        targets = self.config.strings("target_parameters", [])
        is_target = any(f".{name}".endswith(f".{target}") for target in targets)
        return name if is_target or parameter != "weight" else module

    def _setting(self, name: str, table: str, key: str) -> tuple[Settings, str]:
        """Return the section and the key of a value that a table of patterns may override."""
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

"""Parse Paddle's `qat` settings, and translate them into tensor types."""

import re
from typing import NamedTuple

from ..model.model import LazyModel
from ..settings import Settings
from .translator import APPLIED, APPROXIMATED, Translator, note_setting, note_the_rest, type_for

_EMBEDDING = re.compile(r"embed|embd|(^|\.)w[tp]e($|\.)")
_DEFAULT_SKIP = "skip_quant"
_DEFAULTS = {"weight_bits": 8, "activation_bits": 8, "not_quant_pattern": [_DEFAULT_SKIP]}


class PaddleConfig(NamedTuple):
    table: Settings  # qat, or qat_configs in Fleet's form
    switch: tuple[Settings, str]  # the table and the key that enable it
    weight_bits: int
    skipped: list[str]  # substrings of the names of modules that stay unquantized

    def activation_bits(self) -> int:
        """Parse the bits of activations. They are read late, since a file does not need them."""
        return self.table.count("activation_bits", least=2, most=32)


def parse_paddle(strategy: Settings) -> PaddleConfig:
    in_fleet_form = isinstance(strategy.get("qat"), bool)
    given = strategy.section("qat_configs" if in_fleet_form else "qat")
    table = Settings(given.values, given.origin, _DEFAULTS, given.path)
    switch, key = (strategy, "qat") if in_fleet_form else (table, "enable")
    if not switch.flag(key):
        raise switch.wrong(key, "true for anything to be quantized")
    bits = table.count("weight_bits", least=2, most=32)
    return PaddleConfig(table, (switch, key), bits, table.strings("not_quant_pattern"))


class PaddleTranslator(Translator):
    def __init__(self, model: LazyModel, config: PaddleConfig) -> None:
        super().__init__(model)
        table = config.table
        note_setting(*config.switch, APPLIED, "to all matrices but embeddings, as in Paddle")
        qtype, *verdict = type_for(config.weight_bits, symmetric=True)
        note_setting(table, "weight_bits", *verdict)
        self._types = {m: qtype for m in self._modules() if not _EMBEDDING.search(m)}
        before = len(self._types)
        for text in config.skipped:
            if text != _DEFAULT_SKIP or any(text in module for module in self._types):
                search = re.compile(re.escape(text)).search
                for module in self._matching(table, "not_quant_pattern", text, search):
                    self._types.pop(module, None)
        if "not_quant_pattern" in table.values:
            skipped = before - len(self._types)
            reason = f"module names stand in for name scopes: {skipped} are skipped"
            note_setting(table, "not_quant_pattern", APPROXIMATED, reason)
        note_the_rest(table, ["enable", "weight_bits", "not_quant_pattern"])

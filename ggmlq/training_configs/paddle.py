"""Paddle's qat settings."""

import re

from ..settings import Settings
from .translator import APPLIED, APPROXIMATED, Translator, type_for

_EMBEDDING = re.compile(r"embed|embd|(^|\.)w[tp]e($|\.)")


class PaddleTranslator(Translator):
    def read(self, strategy: Settings) -> None:
        in_fleet_form = isinstance(strategy.get("qat"), bool)
        table = strategy.section("qat_configs" if in_fleet_form else "qat")
        qat = Settings(table.values, table.origin, {"weight_bits": 8}, table.path)
        switch, key = (strategy, "qat") if in_fleet_form else (qat, "enable")
        if not switch.flag(key):
            raise switch.wrong(key, "true for anything to be quantized")
        self._note(switch, key, APPLIED, "to all matrices but embeddings, as in Paddle")
        qtype, *verdict = type_for(qat.count("weight_bits", least=2, most=32), symmetric=True)
        self._note(qat, "weight_bits", *verdict)
        self._types = {m: qtype for m in self._modules() if not _EMBEDDING.search(m)}
        before = len(self._types)
        for text in qat.strings("not_quant_pattern", []):
            if text != "skip_quant" or any(text in module for module in self._types):  # the default
                search = re.compile(re.escape(text)).search
                for module in self._matching(qat, "not_quant_pattern", text, search):
                    self._types.pop(module, None)
        if "not_quant_pattern" in qat.values:
            reason = (
                f"module names stand in for name scopes: {before - len(self._types)} are skipped"
            )
            self._note(qat, "not_quant_pattern", APPROXIMATED, reason)
        self._note_the_rest(qat, ["enable", "weight_bits", "not_quant_pattern"])

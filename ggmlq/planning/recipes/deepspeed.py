"""DeepSpeed's compression_training."""

import re

from ...errors import printable, quoted
from ...model.model import Container
from ...parsing.patterns import compile_pattern
from ...parsing.settings import Settings
from ...transforms.layers import layers_to_keep
from .translator import APPLIED, APPROXIMATED, IGNORED, Translator, type_for

_PRUNING = ("sparse_pruning", "row_pruning", "head_pruning", "channel_pruning")


class DeepSpeedTranslator(Translator):
    def read(self, compression: Settings) -> None:
        for name in _PRUNING:
            section = compression.section(name)
            if section.section("shared_parameters").flag("enabled") or section.flag("enabled"):
                raise compression.error(
                    f"{name} is enabled, and ggmlq does not prune. Disable it; if training already "
                    "pruned the checkpoint, nothing is lost"
                )
            if name in compression.values:
                self._note(compression, name, IGNORED, "it is not enabled")
        steps = {"layer_reduction": self._reduce_layers, "weight_quantization": self._quantize}
        for name, step in steps.items():
            section = compression.section(name)
            switch = section if name == "layer_reduction" else section.section("shared_parameters")
            if switch.flag("enabled"):
                self._note(switch, "enabled", APPLIED, "by the settings that follow")
                step(section)
            elif name in compression.values:
                self._note(compression, name, IGNORED, "it is not enabled")
        self._note_the_rest(compression, [*_PRUNING, *steps])

    def _reduce_layers(self, section: Settings) -> None:
        prefix = section.typed("module_name_prefix", str)
        in_a_layer = re.compile(rf"{re.escape(prefix)}\.[0-9]+\.")
        self._matching(section, "module_name_prefix", prefix, in_a_layer.match)
        if self._model.container is Container.LEGACY or self._model.bare:
            raise section.error("layer_reduction needs a GGUF model whose layers are known")
        self._layers = section.indices("teacher_layer")
        if edit := layers_to_keep(self._model, self._layers):
            self._model = edit.apply(self._model)
        self._note(section, "module_name_prefix", APPLIED, "it names the model's layers")
        self._note(section, "teacher_layer", APPLIED, "these layers are copied, not distilled")
        self._note_the_rest(section, ["enabled", "module_name_prefix", "teacher_layer"])

    def _quantize(self, section: Settings) -> None:
        shared, groups = section.section("shared_parameters"), section.section("different_groups")
        kind, rounding = shared.get("quantization_type", "symmetric"), shared.get("rounding")
        if kind not in ("symmetric", "asymmetric"):
            raise shared.wrong("quantization_type", "symmetric or asymmetric")
        if rounding not in (None, "nearest", "stochastic"):
            raise shared.wrong("rounding", "nearest or stochastic")
        if "quantization_type" in shared.values:
            self._note(shared, "quantization_type", APPLIED, "in the choice of each group's type")
        if rounding:
            verdict = APPLIED if rounding == "nearest" else APPROXIMATED
            self._note(shared, "rounding", verdict, "weights go to the nearest level")
        self._note_the_rest(shared, ["enabled", "quantization_type", "rounding"])
        if not groups.values:
            raise section.wrong("different_groups", "an object with at least one group")
        claims: dict[str, str] = {}
        for name in groups.values:
            self._quantize_group(groups.section(name), kind == "symmetric", claims)
        self._note_the_rest(section, ["shared_parameters", "different_groups"])

    def _quantize_group(self, group: Settings, symmetric: bool, claims: dict[str, str]) -> None:
        params = group.section("params")
        bits = params.count("target_bits", most=32)
        if bits <= 2 and not symmetric:
            raise params.wrong("target_bits", "at least 3 with asymmetric quantization")
        qtype, *verdict = type_for(bits, symmetric)
        before, where = len(claims), f"{printable(group.origin)}: {group.name('modules')}"
        for pattern in group.strings("modules", ["*"]):
            compiled = compile_pattern("" if pattern == "*" else pattern, where)
            for module in self._matching(group, "modules", pattern, compiled.search):
                if module in claims:
                    raise group.error(
                        f"{quoted(module)} is matched by both {quoted(claims[module])} and "
                        f"{quoted(pattern)}, which DeepSpeed refuses too; narrow one of them"
                    )
                claims[module], self._types[module] = pattern, qtype
        self._note(group, "modules", APPLIED, f"to {len(claims) - before} modules")
        self._note(params, "target_bits", *verdict)
        self._note_the_rest(params, ["target_bits"])
        self._note_the_rest(group, ["params", "modules"])

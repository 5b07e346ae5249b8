"""DeepSpeed's compression_training."""

import re

from ...model.model import Container
from ...parsing.settings import Settings
from ...transforms.layers import layers_to_keep
from .compression import PruningKind, WeightGroup, pruning, weight_quantization
from .deepspeed_pruning import PruningTranslator
from .translator import APPLIED, APPROXIMATED, IGNORED, type_for

_ACTIVATIONS = "activation_quantization"


class DeepSpeedTranslator(PruningTranslator):
    def read(self, compression: Settings) -> None:
        reduction = compression.section("layer_reduction")
        if self._is_enabled(compression, "layer_reduction", reduction):
            self._reduce_layers(reduction)
        if self._is_enabled(compression, "weight_quantization"):
            self._quantize(compression)
        for kind in PruningKind:
            settings = pruning(compression, kind)
            if self._is_enabled(compression, kind.value) and settings:
                self._is_for_training |= settings.snip is not None
                self._prune(settings)
        handled = ["layer_reduction", "weight_quantization", *(kind.value for kind in PruningKind)]
        if compression.section(_ACTIVATIONS).section("shared_parameters").flag("enabled"):
            self._is_for_training = True
        elif not self._is_enabled(compression, _ACTIVATIONS):
            handled.append(_ACTIVATIONS)
        self._note_the_rest(compression, handled)

    def _is_enabled(self, compression: Settings, name: str, switch: Settings | None = None) -> bool:
        switch = switch or compression.section(name).section("shared_parameters")
        if switch.flag("enabled"):
            self._note(switch, "enabled", APPLIED, "by the settings that follow")
        elif name in compression.values:
            self._note(compression, name, IGNORED, "it is not enabled")
        return switch.flag("enabled")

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

    def _quantize(self, compression: Settings) -> None:
        settings = weight_quantization(compression)
        assert settings is not None
        section = compression.section("weight_quantization")
        shared = section.section("shared_parameters")
        if "quantization_type" in shared.values:
            self._note(shared, "quantization_type", APPLIED, "in the choice of each group's type")
        if settings.stochastic:
            reason = "it acts in ggmlq.training, and a file's weights go to the nearest level"
            self._note(shared, "rounding", APPROXIMATED, reason)
        elif shared.get("rounding"):
            self._note(shared, "rounding", APPLIED, "weights go to the nearest level")
        self._note_the_rest(shared, ["enabled", "quantization_type", "rounding"])
        claims: dict[str, str] = {}
        for group in settings.groups:
            self._quantize_group(group, settings.symmetric, claims)
        self._note_the_rest(section, ["shared_parameters", "different_groups"])

    def _quantize_group(self, group: WeightGroup, symmetric: bool, claims: dict[str, str]) -> None:
        qtype, *verdict = type_for(group.target_bits, symmetric)
        modules = [m for pattern in group.modules for m in self._claim(group, pattern, claims)]
        self._types |= dict.fromkeys(modules, qtype)
        params = group.table.section("params")
        self._note(group.table, "modules", APPLIED, f"to {len(modules)} modules")
        self._note(params, "target_bits", *verdict)
        self._note_the_rest(params, ["target_bits"])
        self._note_the_rest(group.table, ["params", "modules"])

"""DeepSpeed's four kinds of pruning, as a recipe's prunings.

DeepSpeed's compression_training.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..errors import quoted
from ..inputs import format_layers
from ..model.model import Container
from ..model.tensor import LazyTensor
from ..plan.recipes import Prune, Score
from ..plan.rules import exact_pattern, pattern_in_any_layer
from ..pruning.blocks import Unit, feed_forward_blocks
from ..runtimes.architectures import architecture_of
from ..runtimes.layers import layers_to_keep
from ..settings import Settings
from .compression import (
    Pruning,
    PruningGroup,
    PruningKind,
    WeightGroup,
    pruning,
    weight_quantization,
)
from .translator import APPLIED, APPROXIMATED, IGNORED, IN_TRAINING, Translator, module_of, type_for

_UNITS = {
    PruningKind.SPARSE: Unit.WEIGHTS,
    PruningKind.ROW: Unit.ROWS,
    PruningKind.HEAD: Unit.HEADS,
    PruningKind.CHANNEL: Unit.CHANNELS,
}
_LEARNED = "training learns these scores, and importance from the imatrix stands in for them"
_SNIP_KEYS = (
    "method", "block_pattern", "dense_ratio", "schedule_offset_stride", "schedule_offset_end",
    "excluded_modules",
)  # fmt: skip


class PruningTranslator(Translator):
    def _prune(self, pruning: Pruning) -> None:
        shared, handled = pruning.table.section("shared_parameters"), ["enabled", "method"]
        if pruning.snip:
            reason = "it needs gradients, and the zeros that training leaves are kept"
            for key in (key for key in _SNIP_KEYS if key in shared.values):
                self._note(shared, key, IN_TRAINING, reason)
            handled += _SNIP_KEYS
        elif pruning.method == "topk":
            self._note(shared, "method", APPROXIMATED, f"topk: {_LEARNED}")
        else:
            self._note(shared, "method", APPLIED, "the smallest sums of magnitudes go")
        if pruning.heads:
            self._note(shared, "num_heads", APPLIED, "dense_ratio is a share of these")
            handled.append("num_heads")
        self._note_the_rest(shared, handled)
        claims: dict[str, str] = {}
        for group in pruning.groups:
            self._prune_group(pruning, group, claims)
        self._note_the_rest(pruning.table, ["shared_parameters", "different_groups"])

    def _prune_group(self, pruning: Pruning, group: PruningGroup, claims: dict[str, str]) -> None:
        score = Score.L1 if pruning.method == "l1" else Score.IMPORTANCE
        prune = Prune(_UNITS[pruning.kind], group.dense_ratio, score, heads=pruning.heads)
        by_pattern = [self._claim(group, pattern, claims) for pattern in group.modules]
        modules = {module for found in by_pattern for module in found}
        tensors, table, shrinks = self._tensors_of(modules), group.table, any(group.related)
        verdict = APPLIED, "all tensors that share them lose them, and the model shrinks"
        is_removed = shrinks and prune.unit is Unit.ROWS
        if prune.unit is Unit.ROWS:
            self._prune_rows(prune, table, modules, shrinks)
        elif prune.unit is Unit.HEADS:
            is_removed = shrinks and architecture_of(self._model).can_lose_heads(self._model)
            if not is_removed:
                verdict = APPROXIMATED, "the runtime needs all heads, and zeroed ones add nothing"
            self._add(replace(prune, shrink=is_removed), tensors)
        elif prune.unit is Unit.CHANNELS and shrinks:
            verdict = APPROXIMATED, "their inputs are zeroed, since runtimes fix such shapes"
            self._prune_related_channels(prune, group, by_pattern)
        elif prune.unit is Unit.CHANNELS:
            self._add(prune, tensors)
        else:
            self._add_by_part(prune, tensors, modules)
        params, handled = table.section("params"), ["params", "modules"]
        self._note(table, "modules", APPLIED, f"to {len(modules)} modules")
        fate = "removed" if is_removed else "zeroed"
        self._note(params, "dense_ratio", APPLIED, f"the other {prune.unit} are {fate}")
        if shrinks and prune.unit is not Unit.WEIGHTS:
            self._note(table, "related_modules", *verdict)
            handled.append("related_modules")
        self._note_the_rest(params, ["dense_ratio"])
        self._note_the_rest(table, handled)

    def _tensors_of(self, modules: set[str]) -> list[LazyTensor]:
        return [t for t in self._matrices() if not modules.isdisjoint(self._modules_of(t))]

    def _prune_rows(self, prune: Prune, table: Settings, modules: set[str], shrinks: bool) -> None:
        """The rows of a gate or an up projection are neurons, which both must lose together."""
        is_dense = not self._model.count_setting("expert_count")
        blocks = feed_forward_blocks(self._model) if is_dense else []
        producers = {tensor for block in blocks for tensor in block.producers}
        tensors = self._tensors_of(modules)
        others = [tensor for tensor in tensors if tensor not in producers]
        neurons = replace(prune, unit=Unit.NEURONS, shrink=shrinks)
        if shrinks and not blocks:
            self._add(neurons, tensors)  # planning says why this model cannot lose any
            return
        if shrinks and others:
            raise table.error(
                f"{table.name('modules')} matches {quoted(self._modules_of(others[0])[0])}, and "
                "the runtime takes fewer rows only in a feed-forward block's gate and up. Name "
                "just those, or leave out related_modules to zero the rows instead"
            )
        self._add(neurons, [tensor for tensor in tensors if tensor in producers])
        self._add_by_part(prune, others, modules)

    def _prune_related_channels(
        self, prune: Prune, group: PruningGroup, by_pattern: Sequence[list[str]]
    ) -> None:
        """The nth hit of a related pattern takes the mask of the nth convolution."""
        weights = [t for t in self._model.tensors if module_of(t.name) != t.name]
        for number, modules in enumerate(by_pattern):
            convolutions = _in_order(self._tensors_of(set(modules)))
            related: list[list[LazyTensor]] = []
            for pattern in group.related[number] if number < len(group.related) else ():
                search = group.compiled(pattern).search
                hits = [t for t in weights if any(map(search, self._modules_of(t)))]
                if len(hits) != len(convolutions):
                    raise group.table.error(
                        f"{quoted(pattern)} in {group.table.name('related_modules')} matches "
                        f"{len(hits)} modules, and must match one for each of {len(convolutions)}"
                    )
                related.append(_in_order(hits))
            for convolution, *tied in zip(convolutions, *related, strict=True):
                names = "|".join(exact_pattern(tensor.name) for tensor in tied)
                self._add(replace(prune, related=names or None), [convolution])

    def _add_by_part(self, prune: Prune, tensors: Sequence[LazyTensor], modules: set[str]) -> None:
        """Of modules that are fused into one tensor, only those that were named."""
        by_parts: dict[str | None, list[LazyTensor]] = {}
        for tensor in tensors:
            own = self._modules_of(tensor)
            parts = [number for number, module in enumerate(own) if module in modules]
            key = format_layers(parts) if len(parts) < len(own) else None
            by_parts.setdefault(key, []).append(tensor)
        for key, alike in by_parts.items():
            self._add(replace(prune, parts=key), alike)

    def _add(self, prune: Prune, tensors: Sequence[LazyTensor]) -> None:
        """One pruning serves all layers where it can, so --prune-layers still works."""
        chosen, by_pattern = set(tensors), dict[str, list[LazyTensor]]()
        for tensor in self._model.tensors:
            by_pattern.setdefault(pattern_in_any_layer(tensor), []).append(tensor)
        by_layers: dict[str | None, list[str]] = {}
        for pattern, alike in by_pattern.items():
            if layers := sorted(tensor.tags.block or 0 for tensor in alike if tensor in chosen):
                key = format_layers(layers) if len(layers) < len(alike) else None
                by_layers.setdefault(key, []).append(pattern)
        for key, patterns in by_layers.items():
            self._prunes.append(replace(prune, pattern="|".join(patterns), layers=key))


def _in_order(tensors: list[LazyTensor]) -> list[LazyTensor]:
    """Files do not keep the model's order, but its names count up."""

    def numbered(tensor: LazyTensor) -> list[str]:
        return [word.zfill(9) if word.isdigit() else word for word in tensor.name.split(".")]

    return sorted(tensors, key=numbered)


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

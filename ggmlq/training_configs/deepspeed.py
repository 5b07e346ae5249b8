"""Translate DeepSpeed's parsed settings into a recipe's layers, tensor types and prunings."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..errors import quoted
from ..inputs import format_layers
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor
from ..plan.recipes import Prune, Score, Unit
from ..plan.rules import exact_pattern, pattern_in_any_layer
from ..pruning.edits import feed_forward_blocks
from ..runtimes.architectures import architecture_of
from ..runtimes.layers import layers_to_keep
from ..settings import Settings
from .deepspeed_config import (
    PRUNING_SECTIONS,
    DeepSpeedConfig,
    LayerReduction,
    ModuleGroup,
    PruningGroup,
    PruningSection,
    WeightQuantization,
)
from .translator import (
    APPLIED,
    APPROXIMATED,
    IGNORED,
    IN_TRAINING,
    Translator,
    module_of,
    note_setting,
    note_the_rest,
    type_for,
)

_ENABLED = APPLIED, "by the settings that follow"
_LEARNED = "training learns these scores, and importance from the imatrix stands in for them"
_SNIP_KEYS = (
    "method", "block_pattern", "dense_ratio", "schedule_offset_stride", "schedule_offset_end",
    "excluded_modules",
)  # fmt: skip


class DeepSpeedTranslator(Translator):
    def __init__(self, model: LazyModel, config: DeepSpeedConfig) -> None:
        super().__init__(model)
        if config.layer_reduction:
            self._reduce_layers(config.layer_reduction)
        if config.weights:
            self._quantize(config.weights)
        for pruning in config.prunings:
            self._prune(pruning)
        self._is_for_training = config.quantizes_activations or any(p.snip for p in config.prunings)
        for key in config.disabled:
            note_setting(config.table, key, IGNORED, "it is not enabled")
        handled = ["layer_reduction", "weight_quantization", *PRUNING_SECTIONS, *config.disabled]
        note_the_rest(config.table, handled)

    def _reduce_layers(self, reduction: LayerReduction) -> None:
        table, prefix, self._layers = reduction
        note_setting(table, "enabled", *_ENABLED)
        in_a_layer = re.compile(rf"{re.escape(prefix)}\.[0-9]+\.")
        self._matching(table, "module_name_prefix", prefix, in_a_layer.match)
        if self._model.container is Container.LEGACY or self._model.bare:
            raise table.error("layer_reduction needs a GGUF model whose layers are known")
        if edit := layers_to_keep(self._model, self._layers):
            self._model = edit.apply(self._model)
        note_setting(table, "module_name_prefix", APPLIED, "it names the model's layers")
        note_setting(table, "teacher_layer", APPLIED, "these layers are copied, not distilled")
        note_the_rest(table, ["enabled", "module_name_prefix", "teacher_layer"])

    def _quantize(self, weights: WeightQuantization) -> None:
        shared = weights.table.section("shared_parameters")
        note_setting(shared, "enabled", *_ENABLED)
        if "quantization_type" in shared.values:
            note_setting(shared, "quantization_type", APPLIED, "in the choice of each group's type")
        if weights.stochastic:
            reason = "it acts in ggmlq.training, and a file's weights go to the nearest level"
            note_setting(shared, "rounding", APPROXIMATED, reason)
        elif shared.get("rounding"):
            note_setting(shared, "rounding", APPLIED, "weights go to the nearest level")
        note_the_rest(shared, ["enabled", "quantization_type", "rounding"])
        claims: dict[str, str] = {}
        for group in weights.groups:
            qtype, *verdict = type_for(group.target_bits, weights.symmetric)
            modules = [module for found in self._claim(group, claims) for module in found]
            self._types |= dict.fromkeys(modules, qtype)
            params = group.table.section("params")
            note_setting(group.table, "modules", APPLIED, f"to {len(modules)} modules")
            note_setting(params, "target_bits", *verdict)
            note_the_rest(params, ["target_bits"])
            note_the_rest(group.table, ["params", "modules"])
        note_the_rest(weights.table, ["shared_parameters", "different_groups"])

    def _claim(self, group: ModuleGroup, claims: dict[str, str]) -> list[list[str]]:
        """Return the modules that each of the group's patterns matches."""
        by_pattern = []
        for pattern in group.patterns:
            found = self._matching(group.table, "modules", pattern, group.compiled(pattern).search)
            group.claim(pattern, found, claims)
            by_pattern.append(found)
        return by_pattern

    def _prune(self, pruning: PruningSection) -> None:
        shared, handled = pruning.table.section("shared_parameters"), ["enabled", "method"]
        note_setting(shared, "enabled", *_ENABLED)
        if pruning.snip:
            reason = "it needs gradients, and the zeros that training leaves are kept"
            for key in (key for key in _SNIP_KEYS if key in shared.values):
                note_setting(shared, key, IN_TRAINING, reason)
            handled += _SNIP_KEYS
        elif pruning.method == "topk":
            note_setting(shared, "method", APPROXIMATED, f"topk: {_LEARNED}")
        else:
            note_setting(shared, "method", APPLIED, "the smallest sums of magnitudes go")
        if pruning.heads:
            note_setting(shared, "num_heads", APPLIED, "dense_ratio is a share of these")
            handled.append("num_heads")
        note_the_rest(shared, handled)
        claims: dict[str, str] = {}
        for group in pruning.groups:
            self._prune_group(pruning, group, claims)
        note_the_rest(pruning.table, ["shared_parameters", "different_groups"])

    def _prune_group(
        self, pruning: PruningSection, group: PruningGroup, claims: dict[str, str]
    ) -> None:
        score = Score.L1 if pruning.method == "l1" else Score.IMPORTANCE
        prune = Prune(pruning.unit, group.dense_ratio, score, heads=pruning.heads)
        by_pattern = self._claim(group, claims)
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
        note_setting(table, "modules", APPLIED, f"to {len(modules)} modules")
        fate = "removed" if is_removed else "zeroed"
        note_setting(params, "dense_ratio", APPLIED, f"the other {prune.unit} are {fate}")
        if shrinks and prune.unit is not Unit.WEIGHTS:
            note_setting(table, "related_modules", *verdict)
            handled.append("related_modules")
        note_the_rest(params, ["dense_ratio"])
        note_the_rest(table, handled)

    def _tensors_of(self, modules: set[str]) -> list[LazyTensor]:
        return [t for t in self._matrices() if not modules.isdisjoint(self._modules_of(t))]

    def _prune_rows(self, prune: Prune, table: Settings, modules: set[str], shrinks: bool) -> None:
        """Prune rows. Those of a gate or up projection are neurons, which both lose together."""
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
        """Prune channels, giving the nth hit of a related pattern the nth convolution's mask."""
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
        """Add the pruning. In a tensor of fused modules, it applies only to the named ones."""
        by_parts: dict[str | None, list[LazyTensor]] = {}
        for tensor in tensors:
            own = self._modules_of(tensor)
            parts = [number for number, module in enumerate(own) if module in modules]
            key = format_layers(parts) if len(parts) < len(own) else None
            by_parts.setdefault(key, []).append(tensor)
        for key, alike in by_parts.items():
            self._add(replace(prune, parts=key), alike)

    def _add(self, prune: Prune, tensors: Sequence[LazyTensor]) -> None:
        """Add the pruning for the tensors, in all layers if it can, so --prune-layers works."""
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
    """Sort tensors by the numbers in their names, since files do not keep the model's order."""

    def numbered(tensor: LazyTensor) -> list[str]:
        return [word.zfill(9) if word.isdigit() else word for word in tensor.name.split(".")]

    return sorted(tensors, key=numbered)

"""DeepSpeed's four kinds of pruning, as a recipe's prunings."""

from collections.abc import Sequence
from dataclasses import replace

from ...errors import quoted
from ...families.registry import family_of
from ...model.tensor import LazyTensor
from ...parsing.layer_lists import format_layers
from ...parsing.settings import Settings
from ...transforms.pruning.blocks import Unit, feed_forward_blocks
from .compression import Pruning, PruningGroup, PruningKind
from .prune import Prune, Score
from .rules import exact_pattern, pattern_in_any_layer
from .translator import APPLIED, APPROXIMATED, IN_TRAINING, Translator, module_of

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
            is_removed = shrinks and family_of(self._model).can_lose_heads(self._model)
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

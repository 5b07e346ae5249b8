"""Keeping some of a model's layers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..containers.input_file import MAX_TENSORS
from ..errors import BadValueError, option, printable
from ..families.family import Family
from ..families.layer_metadata import metadata_for_layers
from ..families.registry import family_of
from ..model.metadata import Kind, Value
from ..model.model import LazyModel
from ..model.tensor import LazyTensor


class KeepLayers(NamedTuple):
    layers: tuple[int, ...]  # in the model's numbering, in their new order

    def apply(self, model: LazyModel) -> LazyModel:
        """An encoder and a decoder each keep those of the layers that they have."""
        family, counts = family_of(model), _layer_counts(model)
        kept = {stack: [n for n in self.layers if n < count] for stack, count in counts.items()}
        first_stack, *other_stacks = kept
        if family.before_layer_edit:
            model = family.before_layer_edit(model, kept[first_stack])
        metadata = metadata_for_layers(model, family, kept[first_stack])
        for stack in other_stacks:
            key = f"{model.architecture}.{family.stacks[stack]}"
            metadata[key] = Value.of(Kind.U32, len(kept[stack]))

        new_numbers: dict[tuple[str, int | None], list[int]] = {}
        for stack, layers in kept.items():
            for new, old in enumerate(layers):
                new_numbers.setdefault((stack, old), []).append(new)
        tensors = []
        for tensor in model.tensors:
            tags = tensor.tags
            if tags.stack not in kept or _serves_all_layers(tensor, model, family):
                tensors.append(tensor)
                continue
            numbers = new_numbers.get((tags.stack, tags.layer), ())
            tensors += [_in_layer(tensor, new) for new in numbers]
            if len(tensors) > MAX_TENSORS:
                raise BadValueError(f"keep_layers would make more than {MAX_TENSORS} tensors.")
        return replace(model, tensors=tensors, metadata=metadata)


def _layer_counts(model: LazyModel) -> dict[str, int]:
    stacks = family_of(model).stacks
    return {stack: model.count_setting(key, model.layer_count) for stack, key in stacks.items()}


def _serves_all_layers(tensor: LazyTensor, model: LazyModel, family: Family) -> bool:
    """Then it stays in layer 0, whichever layer comes to stand there."""
    tags = tensor.tags
    if tags.layer != 0 or tags.part not in family.shared_from_first_layer:
        return False
    return sum(t.tags._replace(layer=0) == tags for t in model.tensors) == 1


def _in_layer(tensor: LazyTensor, layer: int) -> LazyTensor:
    tags = tensor.tags._replace(layer=layer)
    name = f"{tags.stack}.{layer}.{tags.part}"
    return replace(tensor, name=name, tags=tags, former_name=tensor.name)


def layers_to_keep(
    model: LazyModel, kept: Sequence[int] | None, pruned: Iterable[int] = ()
) -> KeepLayers | None:
    """None if nothing changes."""
    dropped = set(pruned)
    if kept is None and not dropped:
        return None
    counts = _layer_counts(model)
    count = max(counts.values())
    has = f"{printable(model.path)} has {count} layers, numbered from 0"
    stacked = [tensor.tags for tensor in model.tensors if tensor.tags.stack in counts]
    if not stacked or any((tags.layer or 0) >= counts[tags.stack] for tags in stacked):
        raise BadValueError(
            f"{printable(model.path)}: layers can be chosen only where tensors are named blk.N., "
            f"with N below the model's block_count ({count})."
        )
    if unknown := [layer for layer in kept or () if layer >= count]:
        raise BadValueError(f"The layers to keep include {unknown[0]}, but {has}.")
    if absent := sorted(layer for layer in dropped if layer >= count):
        raise BadValueError(f"{option('prune_layers')}: there is no layer {absent[0]}; {has}.")
    layers = [layer for layer in (range(count) if kept is None else kept) if layer not in dropped]
    if not layers:
        raise BadValueError(f"No layer would be left: {has}.")
    for stack, its_count in counts.items():
        if min(layers) >= its_count:
            raise BadValueError(f"No layer would be left of the {its_count} that are {stack}.N.")
    return KeepLayers(tuple(layers))

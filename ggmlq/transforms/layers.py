"""Keeping some of a model's layers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..containers.input_file import MAX_TENSORS
from ..errors import BadValueError, option, printable
from ..families.layer_metadata import metadata_for_layers
from ..families.registry import family_of
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..remarks import warn


class KeepLayers(NamedTuple):
    layers: tuple[int, ...]  # in the model's numbering, in their new order

    def apply(self, model: LazyModel) -> LazyModel:
        metadata = metadata_for_layers(model, family_of(model), self.layers)
        new_numbers: dict[int, list[int]] = {}
        for new, old in enumerate(self.layers):
            new_numbers.setdefault(old, []).append(new)
        tensors = []
        for tensor in model.tensors:
            if tensor.tags.block is None:
                tensors.append(tensor)
                continue
            tensors += [_in_layer(tensor, new) for new in new_numbers.get(tensor.tags.block, ())]
            if len(tensors) > MAX_TENSORS:
                raise BadValueError(f"keep_layers would make more than {MAX_TENSORS} tensors.")
        return replace(model, tensors=tensors, metadata=metadata)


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
    count = model.layer_count
    has = f"{printable(model.path)} has {count} layers, numbered from 0"
    if not model.blocks or max(model.blocks) >= count:
        raise BadValueError(
            f"{printable(model.path)}: layers can be chosen only where tensors are named blk.N., "
            f"with N below the model's block_count ({count})."
        )
    if unknown := [layer for layer in kept or () if layer >= count]:
        raise BadValueError(f"The layers to keep include {unknown[0]}, but {has}.")
    if absent := sorted(layer for layer in dropped if layer >= count):
        warn(f"{option('prune_layers')}: there is no layer {absent[0]}; {has}.")
    layers = [layer for layer in (range(count) if kept is None else kept) if layer not in dropped]
    if not layers:
        raise BadValueError(f"No layer would be left: {has}.")
    return KeepLayers(tuple(layers))

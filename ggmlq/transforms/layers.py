"""Keeping some of a model's layers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..containers.input_file import MAX_TENSORS
from ..errors import BadValueError, printable
from ..model.metadata import Kind, Value, set_last
from ..model.model import LazyModel, block_number
from ..parsing.layer_lists import MAX_LAYERS
from ..planning.presets.mixtures import count_setting, layer_count

# Arrays whose length may equal the layer count by chance.
_NOT_PER_LAYER = ("rope.dimension_sections", "classifier.output_labels")


def layers_to_keep(
    model: LazyModel, kept: Sequence[int] | None, pruned: Iterable[int], warnings: list[str]
) -> list[int] | None:
    """In the source's numbering, in their new order. None if nothing changes."""
    dropped = set(pruned)
    if kept is None and not dropped:
        return None
    count = layer_count(model)
    has = f"{printable(model.path)} has {count} layers, numbered from 0"
    blocks = {block_number(tensor.name) for tensor in model.tensors}
    if not max((n for n in blocks if n is not None), default=count) < count <= MAX_LAYERS:
        raise BadValueError(
            f"{printable(model.path)}: layers can be chosen only where tensors are named blk.N., "
            f"with N below the model's block_count ({count})."
        )
    if unknown := [layer for layer in kept or () if layer >= count]:
        raise BadValueError(f"The layers to keep include {unknown[0]}, but {has}.")
    if absent := sorted(layer for layer in dropped if layer >= count):
        warnings.append(f"--prune-layers: there is no layer {absent[0]}; {has}.")
    layers = [layer for layer in (range(count) if kept is None else kept) if layer not in dropped]
    if not layers:
        raise BadValueError(f"No layer would be left: {has}.")
    return layers


def keep_layers(model: LazyModel, layers: Sequence[int]) -> LazyModel:
    new_numbers: dict[int, list[int]] = {}
    for new, old in enumerate(layers):
        new_numbers.setdefault(old, []).append(new)
    tensors = []
    for tensor in model.tensors:
        if (block := block_number(tensor.name)) is None:
            tensors.append(tensor)
            continue
        rest = tensor.name.split(".", 2)[2]
        tensors += [
            replace(tensor, name=f"blk.{new}.{rest}", former_name=tensor.name)
            for new in new_numbers.get(block, ())
        ]
        if len(tensors) > MAX_TENSORS:
            raise BadValueError(f"keep_layers would make more than {MAX_TENSORS} tensors.")
    return replace(model, tensors=tensors, metadata=_shortened(model, layers))


def _shortened(model: LazyModel, layers: Sequence[int]) -> dict[str, Value]:
    prefix, count = f"{model.architecture}.", layer_count(model)
    metadata = dict(model.metadata)
    for key, value in model.metadata.items():
        is_array = key.startswith(prefix) and value.kind is Kind.ARRAY
        if is_array and value.array_head[1] == count and not key.endswith(_NOT_PER_LAYER):
            metadata[key] = value.pick(layers)
    if dense := count_setting(model, "leading_dense_block_count", 0):
        kept_dense = sum(layer < dense for layer in layers)
        metadata[f"{prefix}leading_dense_block_count"] = Value.of(Kind.U32, kept_dense)
    set_last(metadata, f"{prefix}block_count", Value.of(Kind.U32, len(layers)))
    return metadata

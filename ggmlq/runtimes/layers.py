"""Dropping or reordering layers. The metadata follows, and where it cannot, they are refused."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..errors import BadValueError, option, printable
from ..files.input_file import MAX_TENSORS
from ..model.metadata import Kind, Value, set_last
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from .architecture import Architecture, LayerPattern
from .architectures import architecture_of
from .layer_rules import (
    LINEAR_ATTENTION,
    SHARED_KEYS_KEY,
    layer_refusal,
    period_of,
    sliding_window,
    warn_if_all_sliding,
)

# The length of these arrays may equal the number of layers by chance.
_NOT_PER_LAYER = (
    "rope.dimension_sections", "classifier.output_labels", "ple.layer_multipliers",
    "ple.head_offsets", "ple.head_vocab_sizes",
)  # fmt: skip
# By these keys the layers depend on one another, or on a tensor outside them.
_ENTANGLED = (SHARED_KEYS_KEY, "embedding_length_per_layer_input")
# These hold for any architecture, where a file has their keys.
_STATED_PATTERNS = (
    sliding_window(0),
    LINEAR_ATTENTION._replace(period=0),
    LayerPattern("experts", 0, "interleave_moe_layer_step"),
)


class KeepLayers(NamedTuple):
    """An edit that keeps the layers with these numbers, in this order."""

    layers: tuple[int, ...]

    def apply(self, model: LazyModel) -> LazyModel:
        """Returns the edited model. An encoder and a decoder each keep those that they have."""
        architecture, counts = architecture_of(model), _layer_counts(model)
        kept = {stack: [n for n in self.layers if n < count] for stack, count in counts.items()}
        first_stack, *other_stacks = kept
        if architecture.before_layer_edit:
            model = architecture.before_layer_edit(model, kept[first_stack])
        metadata = _metadata_for_layers(model, architecture, kept[first_stack])
        for stack in other_stacks:
            key = f"{model.architecture}.{architecture.stacks[stack]}"
            metadata[key] = Value.of(Kind.U32, len(kept[stack]))

        new_numbers: dict[tuple[str, int | None], list[int]] = {}
        for stack, layers in kept.items():
            for new, old in enumerate(layers):
                new_numbers.setdefault((stack, old), []).append(new)
        tensors = []
        for tensor in model.tensors:
            tags = tensor.tags
            if tags.stack not in kept or _serves_all_layers(tensor, model, architecture):
                tensors.append(tensor)
                continue
            numbers = new_numbers.get((tags.stack, tags.layer), ())
            tensors += [_in_layer(tensor, new) for new in numbers]
            if len(tensors) > MAX_TENSORS:
                raise BadValueError(f"keep_layers would make more than {MAX_TENSORS} tensors.")
        return replace(model, tensors=tensors, metadata=metadata)


def layers_to_keep(
    model: LazyModel, kept: Sequence[int] | None, pruned: Iterable[int] = ()
) -> KeepLayers | None:
    """Returns the edit that these options ask for, or None if neither is given."""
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


def _layer_counts(model: LazyModel) -> dict[str, int]:
    stacks = architecture_of(model).stacks
    return {stack: model.count_setting(key, model.layer_count) for stack, key in stacks.items()}


def _serves_all_layers(tensor: LazyTensor, model: LazyModel, architecture: Architecture) -> bool:
    """Says whether the tensor must stay in layer 0, whichever layer comes to stand there."""
    tags = tensor.tags
    if tags.layer != 0 or tags.part not in architecture.shared_from_first_layer:
        return False
    return sum(t.tags._replace(layer=0) == tags for t in model.tensors) == 1


def _in_layer(tensor: LazyTensor, layer: int) -> LazyTensor:
    tags = tensor.tags._replace(layer=layer)
    name = f"{tags.stack}.{layer}.{tags.part}"
    return replace(tensor, name=name, tags=tags, former_name=tensor.name)


def _metadata_for_layers(
    model: LazyModel, architecture: Architecture, layers: Sequence[int]
) -> dict[str, Value]:
    """Returns the metadata of a model with just these layers, in this order."""
    prefix, count = f"{model.architecture}.", model.layer_count
    for key in () if architecture.before_layer_edit else _ENTANGLED:
        if model.count_setting(key) and list(layers) != list(range(count)):
            raise layer_refusal(model, f"its layers depend on their places, through {prefix}{key}")
    patterns = {
        pattern.key: pattern for pattern in (*_STATED_PATTERNS, *architecture.layer_patterns)
    }
    metadata = dict(model.metadata)
    for pattern in patterns.values():
        if period := _new_period(model, pattern, layers):
            metadata[prefix + pattern.key] = Value.of(Kind.U32, period)
    for key, value in model.metadata.items():
        is_array = key.startswith(prefix) and value.kind is Kind.ARRAY
        if is_array and value.array_head[1] == count and not key.endswith(_NOT_PER_LAYER):
            metadata[key] = value.pick(layers)
    if dense := model.count_setting("leading_dense_block_count"):
        kept = _count_at_start(model, [n < dense for n in layers], "dense layers first")
        metadata[f"{prefix}leading_dense_block_count"] = Value.of(Kind.U32, kept)
    if extra := model.count_setting("nextn_predict_layers"):
        from_end = [n >= count - extra for n in reversed(layers)]
        kept = _count_at_start(model, from_end, "multi-token prediction layers last")
        if kept == len(layers):
            raise layer_refusal(model, "its multi-token prediction layers only draft for others")
        metadata[f"{prefix}nextn_predict_layers"] = Value.of(Kind.U32, kept)
    set_last(metadata, f"{prefix}block_count", Value.of(Kind.U32, len(layers)))
    return metadata


def _count_at_start(model: LazyModel, flags: list[bool], order: str) -> int:
    if not all(flags[: sum(flags)]):
        raise layer_refusal(model, f"llama.cpp expects its {order}. Keep that order")
    return sum(flags)


def _new_period(model: LazyModel, pattern: LayerPattern, layers: Sequence[int]) -> int | None:
    """Returns the period that these layers need, or None if the present one still fits."""
    stated = model.metadata.get(f"{model.architecture}.{pattern.key}")
    is_array = stated is not None and stated.kind is Kind.ARRAY
    period = model.count_setting(pattern.key, pattern.period)
    if is_array or period <= 1 or model.count_setting(pattern.switch, 1) == 0:
        return None
    special = 0 if pattern.first else period - 1
    patterned = model.layer_count - model.count_setting("nextn_predict_layers")
    flags = [old % period == special for old in layers if old < patterned]
    if pattern.must_occur and not any(flags):
        raise layer_refusal(model, f"llama.cpp needs one with {pattern.what}, such as {special}")
    if pattern.adjustable:
        warn_if_all_sliding(flags)
        fitting = period_of(flags, period)
        if fitting and fitting > 1:  # llama.cpp aborts if all layers are of the rarer kind.
            return None if fitting == period else fitting
    for new, old in enumerate(layers):
        if (new % period == special) != (old % period == special):
            alike = ", or as many from each run" if pattern.adjustable else ""
            raise layer_refusal(
                model,
                f"llama.cpp gives one layer in {period} {pattern.what}, by its number, so layer "
                f"{old} would run wrongly as layer {new}. Drop runs of {period} layers, or the "
                f"last ones{alike}",
            )
    return None

"""Running a mapping backwards: from a converted model to its checkpoint's names and tensors.

Merging an adapter into a GGUF file, writing a safetensors file, and matching a training config's
module names all start here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..files.folder import Folder
from ..model import views
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..settings import Settings
from .mapper import Mapper, Placement
from .mapping import TensorMapping, captures_of, mapping_of
from .registry import family_of


class CheckpointOrigin(NamedTuple):
    """What opening a checkpoint leaves in `LazyModel.origin`, so that one can be written again."""

    folder: Folder
    config_file: Settings  # as it is
    config: Settings  # as the mapping saw it
    mapping: TensorMapping
    is_built_in: bool
    stored: list[LazyTensor]  # as they are, but that adapters are merged into the encoders
    prepared: list[LazyTensor]  # as the mapping saw them; `checkpoint_names` has the stored one


class Unmapped(NamedTuple):
    """A checkpoint's tensor, as it is recovered from a converted model."""

    tensor: LazyTensor
    sources: tuple[int, ...]  # the indices of the model's tensors that it is made from


def mapping_behind(model: LazyModel) -> TensorMapping | None:
    """Return the mapping that made the model, or else the one that its family would use."""
    if isinstance(model.origin, CheckpointOrigin):
        return model.origin.mapping
    return None if model.bare else mapping_of(family_of(model))


def first_size(stated: Any) -> Any:
    """Return a setting, or of one that varies by layer, that of the first layer which has it."""
    return next(filter(None, stated), 0) if isinstance(stated, list) else stated


def backward_mapper(model: LazyModel, mapping: TensorMapping, *, tied: bool = False) -> Mapper:
    """Return a Mapper with the sizes in the model's metadata, which pruning may have changed."""
    stated = {
        formula: first_size(model.setting(mapping.full_key(key)))
        for key, (_, formula) in mapping.metadata.items()
        if isinstance(formula, str) and formula.isidentifier()
    }
    if isinstance(model.origin, CheckpointOrigin):
        numbers = {key: value for key, value in stated.items() if type(value) in (int, float)}
        config = model.origin.config.changed(**numbers)
    else:
        config = Settings({"tie_word_embeddings": tied} | stated, model.path, mapping.defaults)
    return Mapper(mapping, config, model.path)


def placement_of(name: str, mapping: TensorMapping) -> Placement | None:
    """Find the rule that makes the converted tensor of this name."""
    for rule in mapping.rules:
        for pattern in rule.targets:
            if captures := captures_of(pattern, name):
                return Placement(rule, captures)
    return None


def unmapped(tensors: Sequence[LazyTensor], mapper: Mapper) -> dict[str, Unmapped]:
    """Recover the checkpoint's tensors, named as in the model's class.

    A tensor that no rule makes is skipped. Each result's `former_name` is the name that it had
    before layers were renumbered.
    """
    recovered: dict[str, Unmapped] = {}
    seen: set[Placement] = set()
    for index, tensor in enumerate(tensors):
        placement = placement_of(tensor.name, mapper.mapping)
        if placement is None or placement in seen:  # one source may have several targets
            continue
        seen.add(placement)
        former = placement_of(tensor.former_name or tensor.name, mapper.mapping) or placement
        if tensor.name.endswith("bias") and tensor.shape[1:] == (1,):  # it was made a column
            tensor = replace(tensor, shape=tensor.shape[:1])
        parts = mapper.unbuild(placement, tensor)
        for (name, part), former_name in zip(parts.items(), former.sources, strict=True):
            sources: tuple[int, ...] = (index,)
            if earlier := recovered.get(name):  # each gives its own rows, and zeros for the others
                part, sources = views.added(earlier.tensor, part), (*earlier.sources, index)
            recovered[name] = Unmapped(replace(part, former_name=former_name), sources)
    return recovered


def with_checkpoint_names(model: LazyModel) -> LazyModel:
    """Fill in each tensor's `checkpoint_names`. Without a mapping, its own name stands in."""
    mapping = mapping_behind(model)

    def named(tensor: LazyTensor) -> LazyTensor:
        placement = mapping and placement_of(tensor.name, mapping)
        return replace(tensor, checkpoint_names=placement.sources if placement else (tensor.name,))

    return replace(model, tensors=[t if t.checkpoint_names else named(t) for t in model.tensors])

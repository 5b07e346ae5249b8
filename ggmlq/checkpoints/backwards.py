"""What opening a checkpoint leaves in `LazyModel.origin`, so that one can be written again.

The checkpoint's names for the tensors of a file that was converted earlier.
"""

from dataclasses import replace
from typing import NamedTuple

from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..settings import Settings
from .mapper import Placement
from .mapping import TensorMapping, captures_of, mapping_of
from .registry import family_of


class CheckpointOrigin(NamedTuple):
    config_file: Settings  # as it is
    config: Settings  # as the mapping saw it
    mapping: TensorMapping
    is_built_in: bool
    stored: list[LazyTensor]  # as they are
    prepared: list[LazyTensor]  # as the mapping saw them; `checkpoint_names` has the stored one


def placement_of(name: str, mapping: TensorMapping) -> Placement | None:
    for rule in mapping.rules:
        for pattern in rule.targets:
            if captures := captures_of(pattern, name):
                return Placement(rule, captures)
    return None


def with_checkpoint_names(model: LazyModel) -> LazyModel:
    """Where no mapping is known, a tensor's own name stands in."""
    mapping = mapping_of(family_of(model))

    def named(tensor: LazyTensor) -> LazyTensor:
        placement = mapping and placement_of(tensor.name, mapping)
        return replace(tensor, checkpoint_names=placement.sources if placement else (tensor.name,))

    return replace(model, tensors=[t if t.checkpoint_names else named(t) for t in model.tensors])

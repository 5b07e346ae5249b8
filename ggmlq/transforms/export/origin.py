"""What opening a checkpoint leaves in `LazyModel.origin`, so that one can be written again."""

from typing import NamedTuple

from ...families.mapping import TensorMapping
from ...model.tensor import LazyTensor
from ...parsing.settings import Settings


class CheckpointOrigin(NamedTuple):
    config_file: Settings  # as it is
    config: Settings  # as the mapping saw it
    mapping: TensorMapping
    is_built_in: bool
    stored: list[LazyTensor]  # as they are
    prepared: list[LazyTensor]  # as the mapping saw them; `checkpoint_names` has the stored one

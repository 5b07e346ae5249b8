"""The form of a row in `architectures.py`: what a runtime does with one architecture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..model.model import LazyModel
from ..model.tensor import MAIN_STACK, Tags, TensorInfo
from .legacy_loaders import LegacyLoader
from .tags import ggml_tags


class LayerPattern(NamedTuple):
    """The runtime treats one layer in each `period` differently, and goes by its number."""

    what: str
    period: int  # The file may give another under `key`, or a flag for each layer.
    key: str = ""
    first: bool = False  # That layer starts each period; otherwise it ends it.
    adjustable: bool = False  # Every llama.cpp that runs it takes any period from `key`.
    must_occur: bool = False  # llama.cpp aborts on a model that has no such layer.
    switch: str = ""  # If this key is 0, all layers are alike.


@dataclass(frozen=True, kw_only=True, eq=False)
class Architecture:
    """The defaults suit a model of llama.cpp's about which nothing more is known."""

    loader: LegacyLoader | None = None  # Only a legacy file has one.
    # Without this, presets give their base type throughout and the tensors keep their order.
    for_llama_cpp: bool = True
    predicts_tokens: bool = True
    tag: Callable[[TensorInfo], Tags] = ggml_tags

    # Importance is estimated from the norm or the matrices of a layer that feed each matrix.
    norm_before: Mapping[str, str] = field(default_factory=dict)
    matrices_before: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # This gives the whole name of that norm, where it lies outside the matrix's layer.
    norm_elsewhere: Callable[[Tags], str | None] = lambda tags: None
    damps_estimates: bool = False  # Set it where the norms' gains say little about the inputs.
    embedding_sensitivity: float = 1  # Size targets weigh the input embedding's errors by this.

    layer_patterns: tuple[LayerPattern, ...] = ()
    # Given the layers to keep, this adapts whatever else depends on their places or their number.
    before_layer_edit: Callable[[LazyModel, Sequence[int]], LazyModel] | None = None
    # These stacks lose layers together, and these keys count their layers.
    stacks: Mapping[str, str] = field(default_factory=lambda: {MAIN_STACK: "block_count"})
    shared_from_first_layer: tuple[str, ...] = ()  # A layer that lacks these takes layer 0's.
    # This says whether llama.cpp runs it with fewer heads. For many it assumes the model's width.
    can_lose_heads: Callable[[LazyModel], bool] = lambda model: False

    # llama-quantize's mixtures ask these. `is_70b` gets the layers, and whether heads share keys.
    is_falcon: bool = False
    is_70b: Callable[[int, bool], bool] = lambda layers, shared_keys: False

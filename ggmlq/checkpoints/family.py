"""All that ggmlq knows about a family of models. `docs/architecture.md` shows how to add one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..files.folder import Folder
from ..files.legacy import Dialect
from ..model.metadata import Value
from ..model.model import LazyModel
from ..model.tensor import MAIN_STACK, LazyTensor, Tags, TensorInfo
from ..qtype import QType
from ..runtimes.tags import ggml_tags
from ..settings import Settings
from .tokenizers.vocabulary import TokenizerQuirks

# In the form of a user's mapping. A rule may also have `steps`, a list of Step; `when`, a flag of
# the config without which it does not exist; and `in_layers`, a function of the config and a
# layer's number that says whether it exists there.
Table = dict[str, Any]

# Says which family made a GGUF file, where its architecture does not.
MODEL_TYPE_KEY = "ggmlq.model_type"


class Checkpoint(NamedTuple):
    folder: Folder
    config: Settings


class Step(NamedTuple):
    """A lazy change to a tensor. `undo` lets an adapter be merged into a converted file."""

    apply: Callable[[LazyTensor, Settings], LazyTensor]
    undo: Callable[[LazyTensor, Settings], LazyTensor]


class Extras(NamedTuple):
    """What follows from config.json alone, beyond a table's formulas."""

    values: dict[str, Value]  # without the architecture's prefix; these win over the table's
    tensors: list[LazyTensor]


class LegacyLoader(NamedTuple):
    """A loader that takes one weight type, for a fixed set of tensors."""

    title: str
    dialect: Dialect
    newest_type: QType  # that its ggml knows, in the order of ftypes
    # For a tensor that is not quantized, given the weights' type.
    float_type: Callable[[TensorInfo, QType], QType] = lambda tensor, weights: tensor.qtype
    # Of a checkpoint: what follows the sizes and the ftype.
    header: Callable[[Checkpoint], bytes] = lambda checkpoint: b""


class LayerPattern(NamedTuple):
    """The runtime treats one layer in each `period` differently, and goes by its number."""

    what: str
    period: int  # unless `key` gives another, or a flag for each layer
    key: str = ""
    first: bool = False  # that layer starts each period; otherwise it ends it
    adjustable: bool = False  # every llama.cpp that runs it takes any period from `key`
    must_occur: bool = False  # llama.cpp aborts on a model that has no such layer
    switch: str = ""  # a key whose value 0 makes all layers alike


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    architecture: str = ""  # general.architecture
    loader: LegacyLoader | None = None  # instead, for a legacy file
    # Where families share an architecture: whether a GGUF file is of this one.
    recognises: Callable[[LazyModel], bool] | None = None
    tag: Callable[[TensorInfo], Tags] = ggml_tags

    # Converting a checkpoint. The hooks run in this order.
    model_types: tuple[str, ...] = ()  # as config.json names it
    # Where one model type has several layouts: the family whose hooks and table apply instead.
    variant: Callable[[Checkpoint], "Family | None"] = lambda checkpoint: None
    configure: Callable[[Checkpoint], Settings] = lambda checkpoint: checkpoint.config
    # Raises if no GGUF file would compute what the model does. It may still become safetensors.
    check_runnable: Callable[[Checkpoint], None] = lambda checkpoint: None
    extras: Callable[[Settings], Extras] = lambda config: Extras({}, [])
    tokenizer: TokenizerQuirks = field(default_factory=TokenizerQuirks)
    # For the names of the checkpoint's tensors, and of an adapter's modules.
    rename: Callable[[str], str] = lambda name: name
    # The way back, for writing a GGUF file's tensors as a checkpoint.
    stored_name: Callable[[str, LazyModel], str] = lambda name, model: name
    # Changes or drops the stored tensors, before adapters and the table see them.
    prepare: Callable[[list[LazyTensor], Checkpoint], list[LazyTensor]] = lambda stored, _: stored
    # For settings that only the tensors reveal.
    reconfigure: Callable[[Settings, list[LazyTensor]], Settings] = lambda config, stored: config
    # In the fused stack that an adapter knows, gate and up alternate, and inputs come first.
    experts_alternate: bool = False
    table: Table | None = None
    finish: Callable[[LazyModel, Checkpoint], LazyModel] = lambda model, checkpoint: model
    # Raises if the runtime cannot take the result, whether of converting or of merging an adapter.
    check: Callable[[LazyModel], None] = lambda model: None

    # What each matrix's input comes from, by their parts in one layer. Importance follows from it.
    norm_before: Mapping[str, str] = field(default_factory=dict)
    matrices_before: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The whole name of that norm, where it lies outside the matrix's layer.
    norm_elsewhere: Callable[[Tags], str | None] = lambda tags: None
    damps_estimates: bool = False  # where the layers' gains say little about their inputs
    embedding_sensitivity: float = 1  # as an input, relative to the usual; for size targets
    predicts_tokens: bool = True  # an encoder does not
    layer_patterns: tuple[LayerPattern, ...] = ()
    # Given the layers to keep, adapts whatever else depends on their places or their number.
    before_layer_edit: Callable[[LazyModel, Sequence[int]], LazyModel] | None = None
    # The stacks that lose layers together, with the keys that count their layers.
    stacks: Mapping[str, str] = field(default_factory=lambda: {MAIN_STACK: "block_count"})
    shared_from_first_layer: tuple[str, ...] = ()  # parts that a layer without its own takes there
    # Whether llama.cpp runs it right with fewer heads of the same size. Many assume the width.
    can_lose_heads: Callable[[LazyModel], bool] = lambda model: False

    # Without this, presets give their base type throughout and the tensors keep their order.
    for_llama_cpp: bool = True
    # What llama-quantize's mixtures ask. `is_70b` gets the layers, and whether heads share keys.
    is_falcon: bool = False
    is_70b: Callable[[int, bool], bool] = lambda layers, shared_keys: False

    @property
    def name(self) -> str:
        return self.model_types[0]

"""How one family's checkpoints become a runtime's model. `docs/architecture.md` adds one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from ..files.folder import Folder
from ..model.metadata import Value
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..runtimes.legacy_loaders import LegacyLoader
from ..settings import Settings
from .tokenizers.vocabulary import TokenizerQuirks

# A table has the form of a user's mapping. A rule may also have `steps`, a list of Step; `when`, a
# flag of the config without which it does not exist; and `in_layers`, a function of the config and
# a layer's number that says whether it exists there.
Table = dict[str, Any]

# This key says which family made a GGUF file, where its architecture does not.
MODEL_TYPE_KEY = "ggmlq.model_type"


class Checkpoint(NamedTuple):
    folder: Folder
    config: Settings


class Step(NamedTuple):
    """A lazy change to a tensor. `undo` lets an adapter be merged into a converted file."""

    apply: Callable[[LazyTensor, Settings], LazyTensor]
    undo: Callable[[LazyTensor, Settings], LazyTensor]


class Extras(NamedTuple):
    """The metadata and tensors that follow from config.json, beyond a table's formulas."""

    values: dict[str, Value]  # The keys lack the architecture's prefix, and win over the table's.
    tensors: list[LazyTensor]


@dataclass(frozen=True)
class Family:
    """A subclass gives an architecture and a table, and overrides only what a table cannot say.

    If its table depends on something that no key of config.json states, that is a field, which
    `for_checkpoint`, `for_tensors` or `for_file` sets. This class itself converts nothing.
    """

    architecture: ClassVar[str] = ""
    loader: ClassVar[LegacyLoader | None] = None  # With one, the result is a legacy file.
    tokenizer: ClassVar[TokenizerQuirks] = TokenizerQuirks()
    lacks_window: ClassVar[bool] = False  # llama.cpp ignores its sliding window, if it has one.
    # In the fused stack that an adapter knows, gate and up alternate, and inputs come first.
    experts_alternate: ClassVar[bool] = False
    # In that stack inputs come first, but PEFT is not told so.
    experts_transposed: ClassVar[bool] = False
    # From a module of the table to the equal parts of it that an adapter may name instead.
    fused_modules: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    @property
    def one_way_part(self) -> str:
        """What ggmlq cannot put back as checkpoints store it, if there is such a part."""
        return "experts" if self.experts_alternate or self.experts_transposed else ""

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def table(self) -> Table | None:
        return None

    @property
    def other_forms(self) -> "tuple[Family, ...]":
        """The families of other architectures that only `for_checkpoint` leads to."""
        return ()

    # Converting a checkpoint calls these, in this order.

    def for_checkpoint(self, checkpoint: Checkpoint) -> "Family":
        """Returns the family that suits this checkpoint, where a model type has several forms."""
        return self

    def configure(self, checkpoint: Checkpoint) -> Settings:
        """Returns the config as transformers reads it, with old names and omissions resolved."""
        return checkpoint.config

    def extras(self, config: Settings) -> Extras:
        """Returns what follows from the config beyond the table, and refuses what cannot run."""
        return Extras({}, [])

    def check_runnable(self, checkpoint: Checkpoint) -> None:
        """Raises if no GGUF file would compute what the model does, though safetensors could."""

    def legacy_header(self, checkpoint: Checkpoint) -> bytes:
        """Returns what a legacy file's header holds beside its numbers, such as the vocabulary."""
        return b""

    def rename(self, name: str) -> str:
        """Returns the table's name for a checkpoint's tensor, or for an adapter's module."""
        return name

    def prepare(self, stored: list[LazyTensor], checkpoint: Checkpoint) -> list[LazyTensor]:
        """Changes or drops the stored tensors, before adapters and the table see them."""
        return stored

    def for_tensors(self, prepared: list[LazyTensor], config: Settings) -> "Family":
        """Returns the family with the fields set that only the tensors reveal."""
        return self

    def finish(self, model: LazyModel, checkpoint: Checkpoint) -> LazyModel:
        return model

    def check(self, model: LazyModel) -> None:
        """Raises if the runtime cannot take the result of converting, or of merging an adapter."""

    # The way back from a converted file calls these.

    def for_file(self, model: LazyModel) -> "Family | None":
        """Returns the family that suits a file of this architecture, if it has this one's signs."""
        return None

    def stored_name(self, name: str, model: LazyModel) -> str:
        """Returns the name that checkpoints use for one of the table's. It undoes `rename`."""
        return name

    def config_changes(
        self, config: Settings, changes: dict[str, Any], layers: Sequence[int]
    ) -> dict[str, Any]:
        """Completes the changes to config.json for a pruned model, which has these layers."""
        return changes

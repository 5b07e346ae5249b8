"""What the steps of converting one checkpoint share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from ..errors import BadValueError, GgmlqError, option, printable
from ..files.folder import Folder
from ..files.hub import HUB
from ..files.input_file import InputFiles
from ..model.tensor import LazyTensor, Tensors
from ..settings import Settings
from .family import Checkpoint, Family
from .leftovers import without_averages, without_wrappers
from .mapper import Mapper
from .unpack import unpacked
from .weights import read_weights, weights_name

KEYWORDS = ("lora", "arch", "pre_tokenizer", "mapping")


class Merger(Protocol):
    """Merges adapters into the tensors, while those still have the checkpoint's names."""

    def folders(self) -> list[Folder]:
        """Read the adapters' headers, and return the folders that they lie in."""

    def into_mapped(
        self, tensors: Tensors, mapper: Mapper, family: Family
    ) -> tuple[Tensors, Settings]:
        """Return all the tensors, and the config with the vocabulary's new size."""

    def into_encoders(
        self, stored: list[LazyTensor], name_of: Callable[[str], str | None]
    ) -> tuple[list[LazyTensor], "Merger"]:
        """Return all the tensors, and a merger of what is left for the text model."""

    def into_bare(self, tensors: Tensors, *, is_image_model: bool) -> Tensors:
        """Return all the tensors."""


@dataclass(frozen=True)
class Stored:
    """A checkpoint's weights under their own names, and what their file says about itself."""

    tensors: list[LazyTensor]
    format: str
    notes: dict[str, str]


@dataclass
class OpenCheckpoint:
    """One opening of a checkpoint. Whoever made `files` closes them if it fails."""

    path: str
    files: InputFiles
    lora: Merger | None = None
    arch: str | None = None
    pre_tokenizer: str | None = None
    mapping: dict[str, Any] | str | None = None
    file_alone: bool = False  # the file is only looked at, so nothing in it is left out
    weights: Stored | None = None  # once they have been read

    def stored(self, checkpoint: Checkpoint, name: str | None) -> Stored:
        """Read the headers of the file `name`, or else of the folder's weights, only once."""
        if self.weights is None:
            folder, config = checkpoint
            weights = read_weights(folder, name or weights_name(folder), config)
            tensors = unpacked(weights.entries, config, folder)
            is_local = all(entry.file.is_local for entry in weights.entries)
            if self.files.headers_only and not is_local:
                tensors = [replace(tensor, remote=True) for tensor in tensors]
            if self.mapping is None:  # whose rules may spell the wrappers out
                tensors = without_wrappers(
                    tensors if self.file_alone else without_averages(tensors)
                )
            self.weights = Stored(tensors, weights.format, weights.notes)
        return self.weights

    def refuse(self, keywords: Sequence[str], because: str) -> None:
        """Refuse any of these options that was given, since it would do nothing."""
        for keyword in keywords:
            if getattr(self, keyword) is not None:
                flag = option(keyword)
                raise BadValueError(f"{flag} does not apply: {printable(self.path)} {because}.")

    def deferred(self, refusal: GgmlqError) -> GgmlqError:
        """Return the refusal for `LazyModel.refusal`, so that the model can still be looked at.

        It is raised at once if going on means a download, or if options ask for a conversion.
        """
        downloads = self.path.startswith(HUB) and not self.files.headers_only
        if downloads or any(getattr(self, keyword) is not None for keyword in KEYWORDS):
            raise refusal
        return refusal

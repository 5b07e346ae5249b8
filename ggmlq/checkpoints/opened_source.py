"""What the steps of converting one source share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..adapters.adapter import Adapter
from ..adapters.reading import read_adapter
from ..errors import BadValueError, GgmlqError, option, printable
from ..files.hub import HUB
from ..files.input_file import InputFiles
from ..model.tensor import LazyTensor
from .family import Checkpoint
from .leftovers import adapter_beside, without_averages, without_wrappers
from .options import ConversionOptions
from .unpack.stage import unpacked
from .weights import Weights, read_weights, weights_name


@dataclass
class OpenedSource:
    """One opening of a source. Whoever made `files` closes them if it fails."""

    path: str
    files: InputFiles
    options: ConversionOptions
    _weights: tuple[Weights, list[LazyTensor]] | None = None
    flaw: GgmlqError | None = None  # of its folder, which leaves the tensors readable

    def refuse(self, keywords: Sequence[str], because: str) -> None:
        for keyword in self.options.given():
            if keyword in keywords:
                flag = option(keyword)
                raise BadValueError(f"{flag} does not apply: {printable(self.path)} {because}.")

    def adapters(self) -> list[Adapter]:
        return [read_adapter(*item, self.files) for item in self.options.lora or ()]

    def stored(self, checkpoint: Checkpoint, name: str | None) -> tuple[Weights, list[LazyTensor]]:
        """What the files say, and the tensors under their own names."""
        if self._weights is None:
            folder = checkpoint.folder
            if self.options.lora is not False:
                merged = [path for path, _ in self.options.lora or ()]
                if refusal := adapter_beside(folder, merged):
                    self.flaw = self.deferred(refusal)
            weights = read_weights(folder, name or weights_name(folder))
            tensors = unpacked(weights.entries, checkpoint.config)
            is_local = all(entry.file.is_local for entry in weights.entries)
            if self.files.headers_only and not is_local:
                tensors = [replace(tensor, remote=True) for tensor in tensors]
            if self.options.mapping is None:  # whose rules may spell the wrappers out
                tensors = without_wrappers(without_averages(tensors))
            self._weights = weights, tensors
        return self._weights

    def deferred(self, refusal: GgmlqError) -> GgmlqError:
        """Reading a model is worth a delay; a download, or a conversion with options, is not."""
        downloads = self.path.startswith(HUB) and not self.files.headers_only
        if downloads or self.options.given():
            raise refusal
        return refusal

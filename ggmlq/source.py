"""A source as plain data, and opening it. Its kind is recognised from its bytes."""

from contextlib import closing
from dataclasses import dataclass, field, replace

from .checkpoints.options import ConversionOptions
from .errors import option
from .files import gguf, legacy
from .files.folder import refuse_impostors, starts_like_torch
from .files.hub import HUB, as_location, folder_at, is_folder, refuse_mistaken_path, split_location
from .files.input_file import InputFiles
from .model.model import LazyModel
from .model.tensor import LazyTensor
from .remarks import warn
from .runtimes.architectures import legacy_dialects, tagged


@dataclass(frozen=True)
class SourceSpec:
    """All that is needed to open a source again, in any process."""

    path: str
    conversion: ConversionOptions = field(default_factory=ConversionOptions)
    stream: bool = False  # from the Hub
    commits: tuple[tuple[str, str], ...] = ()  # that revisions on the Hub are pinned to

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", as_location(self.path))

    def open(self, *, headers_only: bool = False) -> LazyModel:
        """With `headers_only`, weights on the Hub are not downloaded, and are slow to read."""
        refuse_mistaken_path(self.path)
        adapters = [path for path, _ in self.conversion.lora or ()]
        if self.stream and not any(path.startswith(HUB) for path in (self.path, *adapters)):
            warn(f"{option('stream', True)} does nothing, since the source is not on the Hub.")
        files = InputFiles(headers_only=headers_only, stream=self.stream)
        files.commits.update(self.commits)
        try:
            return tagged(self._read(files))
        except BaseException:
            files.close()
            raise

    def pinned(self, opened: LazyModel) -> "SourceSpec":
        """It opens the same files again, though a branch on the Hub has moved."""
        assert isinstance(opened.files, InputFiles)
        return replace(self, commits=tuple(opened.files.commits.items()))

    def _read(self, files: InputFiles) -> LazyModel:
        model = None if is_folder(self.path) else _read_ggml(self.path, files)
        if model is not None and not self.conversion.given():
            return model
        from .checkpoints.opening import Converter  # late, so that other sources start quickly

        converter = Converter(self.path, files, self.conversion)
        if model is not None:
            return converter.of_converted_file(model)
        return converter.of_folder() if is_folder(self.path) else converter.of_weights_file()


def open_with_tensors(path: str, tensors: list[LazyTensor]) -> LazyModel:
    """Open the folder or weights file at `path` as if `tensors` were its weights."""
    from .checkpoints.opening import Converter
    from .checkpoints.weights import Weights

    with closing(InputFiles()) as files:
        stored = Weights("safetensors", {}, []), tensors
        converter = Converter(path, files, ConversionOptions(), stored)
        return tagged(converter.of_folder() if is_folder(path) else converter.of_weights_file())


def _read_ggml(path: str, files: InputFiles) -> LazyModel | None:
    """None for a checkpoint's weights, or an index of them."""
    place, name = split_location(path)
    folder = folder_at(place, files)
    file = folder.open(name) if path.startswith(HUB) else files.open(path)
    magic = file.head(4)
    if magic == gguf.MAGIC:
        return replace(gguf.read_gguf(file, folder, name), path=path)
    if magic == legacy.MAGIC:
        return replace(legacy.read_legacy(file, files, legacy_dialects()), path=path)
    from .files.safetensors import INDEX_ENDING, starts_like_safetensors  # late, as above

    if starts_like_safetensors(file) or starts_like_torch(file):
        files.forget(file)
        return None
    refuse_impostors(file)
    file.require(8, "any model's header")
    if file.path.endswith((".safetensors", INDEX_ENDING)):
        files.forget(file)
        return None
    hint = "; for a checkpoint, give its folder" if file.path.endswith(".json") else ""
    raise file.error(f"is not a GGUF, legacy GGML, safetensors or PyTorch file{hint}")

"""A source as plain data, and opening it. Its kind is recognised from its bytes."""

import os
from dataclasses import dataclass, field

from ..containers import gguf_reader, legacy
from ..containers.input_file import InputFile, InputFiles
from ..containers.recognise import refuse_impostors
from ..containers.safetensors import INDEX_ENDING, starts_like_safetensors
from ..families.registry import legacy_dialects, tagged
from ..model.model import LazyModel
from .conversion_options import ConversionOptions
from .hub import HUB


@dataclass(frozen=True)
class SourceSpec:
    """All that is needed to open a source again, in any process."""

    path: str
    conversion: ConversionOptions = field(default_factory=ConversionOptions)

    def open(self) -> LazyModel:
        files = InputFiles()
        try:
            return tagged(self._read(files))
        except BaseException:
            files.close()
            raise

    def _read(self, files: InputFiles) -> LazyModel:
        is_folder = self.path.startswith(HUB) or os.path.isdir(self.path)
        model = None if is_folder else _read_ggml(files.open(self.path), files)
        if model is not None and not self.conversion.given():
            return model
        from .checkpoint import Converter  # late, so that other sources start quickly

        converter = Converter(self.path, files, self.conversion)
        if model is not None:
            return converter.of_converted_file(model)
        return converter.of_folder() if is_folder else converter.of_weights_file()


def _read_ggml(file: InputFile, files: InputFiles) -> LazyModel | None:
    """None for safetensors, or an index of them."""
    magic = file.head(4)
    if magic == gguf_reader.MAGIC:
        return gguf_reader.read_gguf(file, files)
    if magic == legacy.MAGIC:
        return legacy.read_legacy(file, files, legacy_dialects())
    if starts_like_safetensors(file):
        files.forget(file)
        return None
    refuse_impostors(file)
    file.require(8, "any model's header")
    if file.path.endswith((".safetensors", INDEX_ENDING)):
        files.forget(file)
        return None
    hint = "; for a checkpoint, give its folder" if file.path.endswith(".json") else ""
    raise file.error(f"is not a GGUF, legacy GGML or safetensors file{hint}")

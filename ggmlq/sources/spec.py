"""Opening a model of any kind, recognised from its bytes."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..containers import gguf_reader, legacy
from ..containers.input_file import InputFile
from ..containers.recognise import refuse_impostors
from ..containers.safetensors import INDEX_ENDING, starts_like_safetensors
from ..model.model import LazyModel
from ..parsing.paths import StrPath

if TYPE_CHECKING:
    from .checkpoint import Conversion

Adapter = StrPath | tuple[StrPath, float]
Adapters = Adapter | Iterable[Adapter] | None


def open_source(
    path: StrPath,
    *,
    lora: Adapters = None,
    arch: str | None = None,
    pre_tokenizer: str | None = None,
    mapping: Mapping[str, Any] | StrPath | None = None,
) -> LazyModel:
    location, files = os.fspath(path), list[InputFile]()

    def conversion() -> "Conversion":
        from .checkpoint import Conversion

        return Conversion(location, files, lora, arch, pre_tokenizer, mapping)

    try:
        if location.startswith("hf://") or os.path.isdir(location):
            return conversion().of_folder()
        files.append(InputFile(location))
        model = _read_ggml(files[0])
        if model is None:
            files.pop().close()
            return conversion().of_weights_file()
        files[:] = model.files
        if all(option is None for option in (lora, arch, pre_tokenizer, mapping)):
            return model
        return conversion().of_converted_file(model)
    except BaseException:
        for file in files:
            file.close()
        raise


def _read_ggml(file: InputFile) -> LazyModel | None:
    """None for safetensors, or an index of them."""
    magic = file.head(4)
    if magic == gguf_reader.MAGIC:
        return gguf_reader.read_gguf(file)
    if magic == legacy.MAGIC:
        return legacy.read_legacy(file)
    if starts_like_safetensors(file):
        return None
    refuse_impostors(file)
    file.require(8, "any model's header")
    if file.path.endswith((".safetensors", INDEX_ENDING)):
        return None
    hint = "; for a checkpoint, give its folder" if file.path.endswith(".json") else ""
    raise file.error(f"is not a GGUF, legacy GGML or safetensors file{hint}")

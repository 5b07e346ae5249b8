"""Opening a model of any kind, recognised from its bytes."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

from .containers import gguf_reader, legacy
from .containers.input_file import InputFile
from .containers.recognise import refuse_impostors
from .model import LazyModel
from .text import StrPath

Adapter = StrPath | tuple[StrPath, float]
Adapters = StrPath | Iterable[Adapter] | None


def open_source(
    path: StrPath,
    *,
    lora: Adapters = None,
    arch: str | None = None,
    pre_tokenizer: str | None = None,
    mapping: Mapping[str, Any] | StrPath | None = None,
) -> LazyModel:
    with ExitStack() as on_failure:
        file = InputFile(path)
        on_failure.callback(file.close)
        model = _read_container(file)
        on_failure.pop_all()
    return model


def _read_container(file: InputFile) -> LazyModel:
    magic = file.head(4)
    if magic == gguf_reader.MAGIC:
        return gguf_reader.read_gguf(file)
    if magic == legacy.MAGIC:
        return legacy.read_legacy(file)
    refuse_impostors(file)
    file.require(8, "any model's header")
    raise file.error("is not a GGUF, legacy GGML or safetensors file")

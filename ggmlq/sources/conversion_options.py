"""The keywords that say how a checkpoint is converted, as plain data."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..parsing.paths import StrPath, as_path
from .adapter_list import Adapters, parse_adapters


class ConversionOptions(NamedTuple):
    lora: tuple[tuple[str, float], ...] | None = None  # paths and strengths
    arch: str | None = None
    pre_tokenizer: str | None = None
    mapping: dict[str, Any] | str | None = None  # its data, or its file

    def given(self) -> list[str]:
        return [name for name, value in self._asdict().items() if value is not None]


def conversion_options(
    lora: Adapters,
    arch: str | None,
    pre_tokenizer: str | None,
    mapping: Mapping[str, Any] | StrPath | None,
) -> ConversionOptions:
    options = ConversionOptions(arch=arch, pre_tokenizer=pre_tokenizer)
    if lora is not None:
        options = options._replace(lora=tuple(parse_adapters(lora)))
    if isinstance(mapping, Mapping):
        return options._replace(mapping=dict(mapping))
    return options if mapping is None else options._replace(mapping=as_path(mapping, "mapping"))

"""The keywords that say how a checkpoint is converted, as plain data."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ..parsing.paths import StrPath, as_path
from .adapter_list import Adapters, parse_adapters


class ConversionOptions(NamedTuple):
    # Paths and strengths. False leaves out an adapter that lies beside the weights.
    lora: tuple[tuple[str, float], ...] | Literal[False] | None = None
    arch: str | None = None
    pre_tokenizer: str | None = None
    mapping: dict[str, Any] | str | None = None  # its data, or its file

    def given(self) -> list[str]:
        """The keywords that ask for a change to the source."""
        return [name for name, value in self._asdict().items() if value not in (None, False)]


def conversion_options(
    lora: Adapters,
    arch: str | None,
    pre_tokenizer: str | None,
    mapping: Mapping[str, Any] | StrPath | None,
) -> ConversionOptions:
    options = ConversionOptions(arch=arch, pre_tokenizer=pre_tokenizer)
    if lora is not None:
        options = options._replace(lora=False if lora is False else tuple(parse_adapters(lora)))
    if isinstance(mapping, Mapping):
        return options._replace(mapping=dict(mapping))
    return options if mapping is None else options._replace(mapping=as_path(mapping, "mapping"))

"""The keywords that say how a checkpoint is converted, as plain data."""

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

from ..errors import BadTypeError, BadValueError, MissingPathError, option, printable, quoted
from ..files.hub import HUB, as_location, refuse_mistaken_path
from ..inputs import StrPath, as_path
from ..settings import is_number

_PathOrPair = StrPath | tuple[StrPath, float]
Adapters = _PathOrPair | Iterable[_PathOrPair] | Literal[False] | None


class ConversionOptions(NamedTuple):
    # Paths and strengths. False leaves out an adapter that lies beside the weights.
    lora: tuple[tuple[str, float], ...] | Literal[False] | None = None
    arch: str | None = None
    pre_tokenizer: str | None = None
    mapping: dict[str, Any] | str | None = None  # its data, or its file

    def given(self) -> list[str]:
        """Return the keywords that ask for a change to the source."""
        return [name for name, value in self._asdict().items() if value not in (None, False)]


def conversion_options(
    lora: Adapters,
    arch: str | None,
    pre_tokenizer: str | None,
    mapping: Mapping[str, Any] | StrPath | None,
) -> ConversionOptions:
    options = ConversionOptions(arch=arch, pre_tokenizer=pre_tokenizer)
    if lora is not None:
        options = options._replace(lora=False if lora is False else tuple(_parse_adapters(lora)))
    if isinstance(mapping, Mapping):
        return options._replace(mapping=dict(mapping))
    return options if mapping is None else options._replace(mapping=as_path(mapping, "mapping"))


def _parse_adapters(value: Any) -> list[tuple[str, float]]:
    """Read `lora`: one adapter or several, each a path, `path:scale` or a pair."""
    one = isinstance(value, (str, bytes)) or _is_pair(value) or not isinstance(value, Iterable)
    if isinstance(value, dict):
        raise BadTypeError("lora takes paths, or pairs of a path and a scale, not a dict.")
    return [_path_and_strength(item) for item in ([value] if one else value)]


def _is_pair(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2 and isinstance(value[1], Real)


def _path_and_strength(item: Any) -> tuple[str, float]:
    path, strength = as_path(item[0] if _is_pair(item) else item, "lora"), 1.0
    if _is_pair(item):
        strength = float(item[1])
    elif not os.path.exists(path):
        before, _, after = path.rpartition(":")
        try:
            path, strength = as_path(before, "lora"), float(after)
        except ValueError:
            if len(before) > 1 and os.path.exists(before):  # and is no drive letter
                raise BadValueError(
                    f"{option('lora')} takes ADAPTER[:SCALE], and {quoted(after)} is not a number "
                    "like 0.5."
                ) from None
    if not is_number(strength):
        raise BadValueError(f"The scale of the adapter {printable(path)} is not finite.")
    path = as_location(path)
    refuse_mistaken_path(path)
    if not (path.startswith(HUB) or os.path.exists(path)):
        raise MissingPathError(f"The adapter {printable(path)} does not exist.")
    return path, strength

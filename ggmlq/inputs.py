"""Paths as arguments.

Sizes such as 3.8GB.

Lists of layers, such as "0-3,7".

Regular expressions that users write.

Text and JSON files, however an editor saved them.
"""

import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from numbers import Integral
from typing import Any

from .errors import BadTypeError, BadValueError, printable, quoted

StrPath = str | os.PathLike[str]


def as_path(value: object, what: str) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise BadTypeError(f"{what} must be a path, not {type(value).__name__}.")
    path = os.fsdecode(value)
    with suppress(UnicodeEncodeError):
        if path and b"\0" not in os.fsencode(path):
            return path
    raise BadValueError(f"{what} is not a usable path: {quoted(path)}.")


_BYTE_SIZE = re.compile(
    r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18}) *(?:([kmgt])(i?)b?|b)", re.I
)


def parse_byte_size(text: str) -> int | None:
    """`3.8GB` and `500M` count in thousands, `3.5GiB` in 1024s."""
    match = _BYTE_SIZE.fullmatch(text.strip())
    if not match:
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power)


def size_text(count: float) -> str:
    """In thousands, as size targets and the Hub count."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95 or unit == "GB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


MAX_LAYERS = 1 << 16

_LAYER_SPAN = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def layer_spans(value: object, what: str) -> list[range]:
    spans, count = [], 0
    for item in value.split(",") if isinstance(value, str) else _items(value):
        ends = _LAYER_SPAN.fullmatch(str(item)) if isinstance(item, (str, Integral)) else None
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        count += len(span)
        if not span or max(span.stop, count) > MAX_LAYERS:
            raise BadValueError(f'{what} takes layer numbers such as "0-3,7", not {quoted(value)}.')
        spans.append(span)
    return spans


def parse_layers(value: object, what: str) -> list[int]:
    return [layer for span in layer_spans(value, what) for layer in span]


def _items(value: object) -> Iterable[object]:
    return value if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]


def format_layers(layers: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for layer in layers:
        if spans and spans[-1][1] == layer - 1:
            spans[-1][1] = layer
        else:
            spans.append([layer, layer])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


_ATOM = r"(?:\\.|\[[^]]{1,99}\]|[^\\()[])"
_REPEATED_REPEAT = re.compile(
    rf"(?<!\\)\((?:\?:)?{_ATOM}[*+]\??(?>(?:{_ATOM}[*?])*)\)[*+]"
)  # as (.*)+


def compile_pattern(pattern: str, origin: str, flags: int = 0) -> re.Pattern[str]:
    if nested := _REPEATED_REPEAT.search(pattern):
        raise BadValueError(
            f"{origin}: {quoted(nested[0])} repeats a repetition, which can take years to match "
            "against one name; drop the outer one."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(pattern, flags)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        raise BadValueError(
            f"{origin}: {quoted(pattern)} is not a regular expression: {printable(error)}. "
            "For any text, write .* rather than *."
        ) from None


MAX_TEXT_BYTES = 16 << 20


def read_text(path: StrPath, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark, with any line endings."""
    with open(path, "rb") as file:
        data = file.read(min(limit, os.fstat(file.fileno()).st_size or limit) + 1)
    if len(data) > limit:
        raise BadValueError(f"{printable(path)} is over {limit >> 20} MiB, too large for its kind.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise BadValueError(f"{printable(path)} is not text; save it as UTF-8.") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_words(path: StrPath) -> list[str]:
    """A word that starts with # begins a comment, and white space around = is dropped."""
    text = re.sub(r"(?<!\S)#.*", "", read_text(path))
    return re.sub(" ?= ?", "=", " ".join(text.split())).split()


def parse_json(text: str, origin: object, *, unique_keys: bool = False) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, value in pairs:
            if key in members:
                raise ValueError(f"the key {quoted(key)} appears twice")
            members[key] = value
        return members

    try:
        document = json.loads(text, object_pairs_hook=without_repeats if unique_keys else None)
    except (ValueError, RecursionError) as error:
        raise BadValueError(f"{printable(origin)} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise BadValueError(f"{printable(origin)} must hold a JSON object.")
    return document

"""Checking and parsing what users give: arguments, sizes, layers, patterns and text files."""

import codecs
import json
import os
import re
import tomllib
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from numbers import Integral
from typing import Any

from .errors import BadTypeError, BadValueError, printable, quoted

StrPath = str | os.PathLike[str]
Paths = StrPath | Iterable[StrPath]

MAX_LAYERS = 1 << 16
MAX_TEXT_BYTES = 16 << 20
_LAYER_SPAN = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_BYTE_SIZE = re.compile(
    r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18}) *(?:([kmgt])(i?)b?|b)", re.I
)


def as_path(value: object, what: str) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise BadTypeError(f"{what} must be a path, not {type(value).__name__}.")
    path = os.fsdecode(value)
    with suppress(UnicodeEncodeError):
        if path and b"\0" not in os.fsencode(path):
            return path
    raise BadValueError(f"{what} is not a usable path: {quoted(path)}.")


def as_list(value: object) -> list[Any]:
    """Return the items of an iterable. Anything else, or a string, stands for a list of one."""
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        return list(value)
    return [value]


def as_paths(value: Paths, what: str) -> list[str]:
    return [as_path(item, what) for item in as_list(value)]


def as_strings(value: str | Iterable[str] | None, keyword: str) -> list[str]:
    items = [] if value is None else as_list(value)
    if not all(isinstance(item, str) for item in items):
        raise BadTypeError(f"{keyword} takes a string or a list of strings, not {value!r}.")
    return items


def as_pairs(
    value: Mapping[str, Any] | Iterable[str], flag: str, form: str
) -> list[tuple[str, Any]]:
    """Return the items of a mapping, or of strings of the form `left=right`."""
    if isinstance(value, Mapping):
        return list(zip(as_strings(value.keys(), flag), value.values(), strict=True))
    pairs: list[tuple[str, Any]] = []
    for item in as_strings(value, flag):
        left, _, right = item.partition("=")
        if not (left and right):
            raise BadValueError(f"{flag} takes {form}, not {quoted(item)}.")
        pairs.append((left, right))
    return pairs


def check_whole_number(value: object, what: str, least: int, most: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise BadTypeError(f"{what} must be a whole number, not {value!r}.")
    if not least <= int(value) <= most:
        raise BadValueError(f"{what} must be from {least} to {most}, not {value}.")


def parse_byte_size(text: str) -> int | None:
    """Return the bytes in a size: `3.8GB` and `500M` count in thousands, `3.5GiB` in 1024s."""
    match = _BYTE_SIZE.fullmatch(text.strip())
    if not match:
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power)


def size_text(count: float) -> str:
    """Return a size such as `3.8 GB`, counted in thousands as size targets and the Hub do."""
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95 or unit == "GB":
            break
        count /= 1000
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def memory_text(count: int) -> str:
    """Return a size such as `3.54 GiB`, counted as memory is sold and as llama.cpp logs it."""
    mebibytes = -(-count >> 20)
    return f"{mebibytes} MiB" if mebibytes < 1000 else f"{-(-100 * count >> 30) / 100:.2f} GiB"


def layer_spans(value: object, what: str) -> list[range]:
    """Return the ranges in a list of layers, which may be written as "0-3,7"."""
    items = [value] if isinstance(value, Mapping) else as_list(value)
    spans, count = [], 0
    for item in value.split(",") if isinstance(value, str) else items:
        ends = _LAYER_SPAN.fullmatch(str(item)) if isinstance(item, (str, Integral)) else None
        span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
        count += len(span)
        if not span or max(span.stop, count) > MAX_LAYERS:
            raise BadValueError(f'{what} takes layer numbers such as "0-3,7", not {quoted(value)}.')
        spans.append(span)
    return spans


def parse_layers(value: object, what: str) -> list[int]:
    return [layer for span in layer_spans(value, what) for layer in span]


def format_layers(layers: Iterable[int]) -> str:
    spans: list[list[int]] = []
    for layer in layers:
        if spans and spans[-1][1] == layer - 1:
            spans[-1][1] = layer
        else:
            spans.append([layer, layer])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)


def compile_pattern(pattern: str, origin: str, flags: int = 0) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(pattern, flags)
    except (re.error, RecursionError, OverflowError, ValueError) as error:
        raise BadValueError(
            f"{origin}: {quoted(pattern)} is not a regular expression: {printable(error)}. "
            "For any text, write .* rather than *."
        ) from None


def decode_text(data: bytes, origin: object, *, may_be_cut: bool = False) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and unify line endings.

    If the data `may_be_cut`, a last character that is incomplete is left out.
    """
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
    try:
        text = decoder.decode(data, final=not may_be_cut)
    except UnicodeDecodeError as error:
        place = len(data) - len(error.object) + error.start  # the codec may have dropped the mark
        raise BadValueError(
            f"{printable(origin)} is not text: byte {place} is not Unicode. Save it as UTF-8."
        ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: StrPath, limit: int = MAX_TEXT_BYTES) -> str:
    """Return a file's text. The limit stops a model that was given in a text's place."""
    with open(path, "rb") as file:
        data = file.read(min(limit, os.fstat(file.fileno()).st_size or limit) + 1)
    if len(data) > limit:
        raise BadValueError(f"{printable(path)} is over {limit >> 20} MiB, too large for its kind.")
    return decode_text(data, path)


def read_document(path: StrPath) -> dict[str, Any]:
    """Return the table that a TOML or JSON file holds. A key that appears twice is refused."""
    text = read_text(path)
    if os.fspath(path).lower().endswith(".json") or text.lstrip().startswith("{"):
        return parse_json(text, path, unique_keys=True)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = " Write patterns in single quotes." if "\\" in str(error) else ""
        raise BadValueError(
            f"{printable(path)} is not valid TOML: {printable(error)}.{hint}"
        ) from None


def read_words(path: StrPath) -> list[str]:
    """Return a file's words, without # comments and without white space around =."""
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

"""Reading what people type or save from an editor: text files, JSON, sizes and patterns."""

import json
import os
import re
import warnings
from contextlib import suppress
from fractions import Fraction
from typing import Any

from .errors import BadTypeError, BadValueError, printable, quoted

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 16 << 20
_BYTE_SIZE = re.compile(
    r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18}) *(?:([kmgt])(i?)b?|b)", re.I
)
_ATOM = r"(?:\\.|\[[^]]{1,99}\]|[^\\()[])"
_REPEATED_REPEAT = re.compile(
    rf"(?<!\\)\((?:\?:)?{_ATOM}[*+]\??(?:{_ATOM}[*?])*+\)[*+]"
)  # as (.*)+


def as_path(value: object, what: str) -> str:
    if not isinstance(value, (str, bytes, os.PathLike)):
        raise BadTypeError(f"{what} must be a path, not {type(value).__name__}.")
    path = os.fsdecode(value)
    with suppress(UnicodeEncodeError):
        if path and b"\0" not in os.fsencode(path):
            return path
    raise BadValueError(f"{what} is not a usable path: {quoted(path)}.")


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


def parse_byte_size(text: str) -> int | None:
    """`3.8GB` and `500M` count in thousands, `3.5GiB` in 1024s."""
    match = _BYTE_SIZE.fullmatch(text.strip())
    if not match:
        return None
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power)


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

"""Text and JSON files, however an editor saved them."""

import json
import os
import re
from typing import Any

from ..errors import BadValueError, printable, quoted
from .paths import StrPath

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

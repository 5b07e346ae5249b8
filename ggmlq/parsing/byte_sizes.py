"""Sizes such as 3.8GB."""

import re
from fractions import Fraction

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

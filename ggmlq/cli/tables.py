"""Text for terminals: tables of at most 80 columns, sizes and histograms."""

import json
import sys
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any
from unicodedata import east_asian_width

from ..api.report import JSON_VERSION, plain_data
from ..errors import printable
from ..parsing.byte_sizes import size_text as size_text

WIDTH = 80


def print_json(data: Any) -> None:
    print(json.dumps({"version": JSON_VERSION, **plain_data(data)}, indent=1, allow_nan=False))


def print_wrapped(text: str, indent: int = 0) -> None:
    """A long path stays on one line, so that it can be copied."""
    lines = textwrap.wrap(
        printable(text), WIDTH, subsequent_indent=" " * indent, break_long_words=False,
        break_on_hyphens=False,
    )  # fmt: skip
    print("\n".join(lines))


def print_fields(title: str, fields: Mapping[str, str]) -> None:
    print_wrapped(title, 2)
    width = max(map(len, fields)) + 2
    for label, text in fields.items():
        print_wrapped(f"  {label:<{width}}{text}", width + 2)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def sparkline(counts: Sequence[int]) -> str:
    unicode = "utf" in (getattr(sys.stdout, "encoding", None) or "").lower()
    bars = " ▁▂▃▄▅▆▇█" if unicode else " .:-=+*#@"
    return "".join(bars[-(-8 * count // max(*counts, 1))] for count in counts)


def _width(text: str) -> int:
    """In a terminal's columns, of which a CJK character takes two."""
    if text.isascii():
        return len(text)
    return sum(1 + (east_asian_width(character) in "WF") for character in text)


def _fitted(text: str, width: int, right: bool) -> str:
    """Padded, or else shortened in the middle, since names differ at both ends."""
    shown, kept = text, width - 2
    while _width(shown) > width:
        shown, kept = f"{text[: kept // 2]}..{text[kept // 2 - kept :]}", kept - 1
    padding = " " * (width - _width(shown))
    return padding + shown if right else shown + padding


def print_table(
    heads: Sequence[str], rows: Sequence[Sequence[str]], *, right: str = "", wrap_last: bool = False
) -> None:
    """Empty columns are left out, and the widest are shortened to fit. `right` names, separated by
    commas, those to align right."""
    cells = [list(heads), *([printable(cell) for cell in row] for row in rows)]
    shown = [i for i in range(len(heads)) if any(row[i] for row in cells[1:])]
    widths = {i: min(max(_width(row[i]) for row in cells), WIDTH) for i in shown}
    while sum(widths.values()) + 2 * (len(shown) - 1) > WIDTH:
        widths[max(widths, key=widths.__getitem__)] -= 1
    for *start, last in cells if shown else []:
        for part in textwrap.wrap(last, widths[shown[-1]]) if wrap_last and last else [last]:
            row, start = [*start, part], [""] * len(start)
            fitted = (_fitted(row[i], widths[i], heads[i] in right.split(",")) for i in shown)
            print("  ".join(fitted).rstrip())

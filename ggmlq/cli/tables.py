"""Text for terminals: tables of at most 100 columns, sizes and histograms."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from ..errors import printable
from ..report import JSON_VERSION, plain_data

WIDTH = 100
_NARROWEST = 16


def print_json(data: Any) -> None:
    print(json.dumps({"version": JSON_VERSION, **plain_data(data)}, indent=1, allow_nan=False))


def size_text(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def sparkline(counts: Sequence[int]) -> str:
    unicode = "utf" in (getattr(sys.stdout, "encoding", None) or "").lower()
    bars = " ▁▂▃▄▅▆▇█" if unicode else " .:-=+*#@"
    return "".join(bars[-(-8 * count // max(*counts, 1))] for count in counts)


def shortened(text: str, width: int) -> str:
    """The middle goes, since names differ at both ends."""
    if len(text) <= width:
        return text
    head = (width - 2) // 2
    return f"{text[:head]}..{text[head + 2 - width :]}"


def print_table(heads: Sequence[str], rows: Sequence[Sequence[str]], *, right: str = "") -> None:
    """Empty columns are left out, and the widest are shortened to fit. `right` names, separated by
    commas, those to align right."""
    cells = [list(heads), *([printable(cell) for cell in row] for row in rows)]
    shown = [i for i in range(len(heads)) if any(row[i] for row in cells[1:])]
    widths = {i: max(len(row[i]) for row in cells) for i in shown}
    while sum(widths.values()) + 2 * (len(shown) - 1) > WIDTH and max(widths.values()) > _NARROWEST:
        widths[max(widths, key=widths.__getitem__)] -= 1
    for row in cells if shown else []:
        aligned = (
            (str.rjust if heads[i] in right.split(",") else str.ljust)(
                shortened(row[i], width), width
            )
            for i, width in widths.items()
        )
        print("  ".join(aligned).rstrip())

"""Markdown tables, which read well in a terminal and paste into the docs."""

from collections.abc import Sequence


def print_table(title: str, heads: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    columns = [i for i in range(len(heads)) if any(row[i] for row in rows)]
    widths = {i: max(len(row[i]) for row in (heads, *rows)) for i in columns}
    rule = [
        "-" * widths.get(i, 0) if i == 0 else "-" * (widths.get(i, 0) - 1) + ":"
        for i in range(len(heads))
    ]
    print(f"\n{title}\n")
    for row in (heads, rule, *rows):
        cells = (row[i].rjust(width) if i else row[i].ljust(width) for i, width in widths.items())
        print(f"| {' | '.join(cells)} |", flush=True)

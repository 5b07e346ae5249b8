"""`ggmlq bench`."""

import argparse
from collections.abc import Mapping

from ..benchmarking.peers import PEERS
from ..benchmarking.quick import Speeds, TypeSpeed, measure_speeds
from ..benchmarking.timing import OURS, times
from .terminal import counted, print_fields, print_json, print_table, print_wrapped, progress_bars

_AGAINST = [f"vs {'NumPy' if name == 'reference' else name}" for name in PEERS]


def run(arguments: argparse.Namespace) -> None:
    with progress_bars(arguments.quiet):
        speeds = measure_speeds()
    if arguments.json:
        print_json(speeds)
    else:
        _print_speeds(speeds)


def _print_speeds(speeds: Speeds) -> None:
    fields = {
        "CPU": f"{speeds.cpu}, {counted(speeds.threads, 'thread')}",
        "back end": speeds.backend,
        "software": ", ".join([speeds.system, *map(" ".join, speeds.versions.items())]),
    }
    print_fields("Million weights a second on one thread, and how many times a peer's", fields)
    _print_table(
        ["encoding", "M/s", *_AGAINST, "all threads", "error", "ggml's"],
        [_encoding_row(row) for row in speeds.types],
    )
    _print_table(
        ["decoding", "M/s", *_AGAINST],
        [[row.qtype.name, *_beside_peers(row.decoding)] for row in speeds.types],
    )
    print()
    text = "* With importance. The error is the relative RMSE on normally distributed weights."
    if not any("ggml" in row.encoding for row in speeds.types):
        text += " To compare with ggml, put llama-quantize on PATH or install the `llama` extra."
    print_wrapped(text)


def _encoding_row(row: TypeSpeed) -> list[str]:
    errors = (row.relative_rmse.get(name) for name in (OURS, "ggml"))
    return [
        row.qtype.name + "*" * row.importance,
        *_beside_peers(row.encoding),
        _speed(row.encoding_on_all_threads),
        *("" if error is None else f"{error:.2%}" for error in errors),
    ]


def _beside_peers(rates: Mapping[str, float]) -> list[str]:
    return [_speed(rates[OURS]), *(times(rates, name) for name in PEERS)]


def _speed(rate: float) -> str:
    return f"{rate:,.{int(rate < 10)}f}"


def _print_table(heads: list[str], rows: list[list[str]]) -> None:
    print()
    print_table(heads, rows, right=",".join(heads[1:]))

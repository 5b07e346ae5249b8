"""The terminal: streams that may be closed, progress, and tables of at most 80 columns."""

import errno
import json
import os
import re
import stat
import sys
import textwrap
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from time import monotonic
from typing import Any, Generic, NamedTuple, TextIO
from unicodedata import east_asian_width

from ..errors import printable
from ..inputs import format_layers
from ..remarks import listening, watching
from ..run.report import JSON_VERSION, Item, full_name, plain_data

WIDTH = 80
_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt} of {total_fmt}, ETA {remaining}"
_NUMBER = re.compile(r"(?:(?<=[./])|(?<=/h))[0-9]{1,5}(?=[./])")
_LONGEST_LIST = 9
_QUICK_SECONDS, _SECONDS_BETWEEN_LINES = 5, 60


def prepare_streams() -> None:
    """Reopen closed streams, whose numbers a model's file would otherwise get, with text in it."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _point_at_nothing(number)
            setattr(sys, name, open(number, "r" if number == 0 else "w", closefd=False))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")


def _point_at_nothing(number: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    if nothing != number:
        os.dup2(nothing, number)
        os.close(nothing)


def is_closed_pipe(error: Exception) -> bool:
    """Say whether the reader of the output has gone, which Windows calls an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None and stat.S_ISFIFO(os.fstat(1).st_mode)
    return isinstance(error, BrokenPipeError)


def give_up_on(stream: TextIO) -> None:
    """Discard what a stream still holds, so that it raises no second error at exit."""
    with suppress(OSError):
        _point_at_nothing(stream.fileno())


def say(kind: str, text: str = "") -> None:
    """Print a message on stderr: in short lines on a terminal, and in one line in a log."""
    line = printable(f"ggmlq: {kind}: {text}" if text else f"ggmlq: {kind}")
    if sys.stderr.isatty():
        line = textwrap.fill(
            line, 80, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    try:
        print(line, file=sys.stderr, flush=True)
    except OSError:
        give_up_on(sys.stderr)


def print_remarks(notices: Iterable[str], warnings: Iterable[str]) -> None:
    with suppress(OSError):  # the last flush reports it
        sys.stdout.flush()
    for notice in notices:
        say("note", notice)
    for warning in warnings:
        say("warning", warning)


class _Bars:
    """A terminal's progress: one bar at a time, for the stage that is under way."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._stage = ""

    def show(self, stage: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if stage != self._stage:
            self.clear()
            self._stage = stage
            self._bar = tqdm(
                desc=stage,
                total=total,
                initial=done,
                unit_scale=total > 9999,
                bar_format=_LAYOUT,
                leave=False,
            )
        self._bar.update(done - self._bar.n)

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._stage = None, ""


class _Lines:
    """A log's progress: a line for each stage, and then at most one for each percent and minute."""

    def __init__(self, silent_seconds: float) -> None:
        self._silent_until = monotonic() + silent_seconds
        self._stage, self._percent, self._time = "", 0, 0.0

    def show(self, stage: str, done: int, total: int) -> None:
        now, percent = monotonic(), 100 * done // max(total, 1)
        is_due = percent != self._percent and now >= self._time + _SECONDS_BETWEEN_LINES
        if now >= self._silent_until and (stage != self._stage or is_due):
            self._stage, self._percent, self._time = stage, percent, now
            say(stage, f"{percent}%" if percent else "")


@contextmanager
def progress_bars(quiet: bool, *, may_be_quick: bool = False) -> Iterator[None]:
    """Show the block's announcements and progress: as bars on a terminal, and else as lines.

    A command that `may_be_quick` writes no line of progress in its first seconds.
    """
    bars, lines = _Bars(), _Lines(_QUICK_SECONDS if may_be_quick else 0)

    def tell(sentence: str) -> None:
        bars.clear()
        say("note", sentence)

    with ExitStack() as stack:
        if not quiet:
            stack.callback(bars.clear)
            stack.enter_context(listening(tell))
            stack.enter_context(watching(bars.show if sys.stderr.isatty() else lines.show))
        yield


def print_json(data: Any) -> None:
    print(json.dumps({"version": JSON_VERSION, **plain_data(data)}, indent=1, allow_nan=False))


def print_wrapped(text: str, indent: int = 0) -> None:
    """Print a paragraph. A long path stays on one line, so that it can be copied."""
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
    """Count a text's columns on a terminal, where a CJK character takes two."""
    if text.isascii():
        return len(text)
    return sum(1 + (east_asian_width(character) in "WF") for character in text)


def _fitted(text: str, width: int, right: bool) -> str:
    """Pad a text, or else shorten it in the middle, since names differ at both ends."""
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


class Group(NamedTuple, Generic[Item]):
    name: str  # with N for each number in which they may differ
    layers: str
    members: list[Item]


def grouped(tensors: Iterable[Item], alike: Callable[[Item], Hashable]) -> list[Group[Item]]:
    """Group tensors of one name for which `alike` agrees, in the order of their first members."""
    families: dict[str, dict[Hashable, list[Item]]] = {}
    for tensor in tensors:
        name = full_name(_NUMBER.sub("N", tensor.name), tensor.section)
        families.setdefault(name, {}).setdefault(alike(tensor), []).append(tensor)
    groups = []
    for name, family in families.items():
        everywhere = _layers(tensor for members in family.values() for tensor in members)
        for members in family.values():
            if len(members) == 1:
                groups += ungrouped(members)
                continue
            layers = _layers(members)
            text = format_layers(layers)
            if len(text) > _LONGEST_LIST:
                text = f"{len(layers)} of {len(everywhere)}"
            groups.append(Group(name, text, members))
    return groups


def ungrouped(tensors: Iterable[Item]) -> list[Group[Item]]:
    return [Group(full_name(tensor.name, tensor.section), "", [tensor]) for tensor in tensors]


def _layers(tensors: Iterable[Item]) -> list[int]:
    numbers = (_NUMBER.search(tensor.name) for tensor in tensors)
    return sorted({int(number[0]) for number in numbers if number})

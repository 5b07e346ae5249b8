"""Standard streams that may be closed, or whose reader may have left."""

import os
import sys
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from typing import TextIO

from ..errors import printable


def prepare_streams() -> None:
    """A closed stream's number would otherwise go to a model's file, and text into that."""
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


def give_up_on(stream: TextIO) -> None:
    """So that what it still holds raises no second error when Python exits."""
    with suppress(OSError):
        _point_at_nothing(stream.fileno())


def say(kind: str, text: str = "") -> None:
    """On stderr. A terminal gets short lines, and a log one line for each message."""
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

"""Naming a run's hidden files, and removing those that a killed run left."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

KEPT_CHARACTERS = 40  # of the destination's name, which may be as long as a name can be
# After the name come eight digits for the run, and four for the file.
_TEMPORARY = re.compile(r"\.(.+)\.([0-9a-f]{8})[0-9a-f]{4}\.tmp", re.S)
_SHARD_ENDING = "-00000-of-00000.gguf"


def temporary_names(paths: Sequence[str]) -> list[str]:
    run = os.urandom(4).hex()
    return [
        os.path.join(folder, f".{name[:KEPT_CHARACTERS]}.{run}{number % 0x10000:04x}.tmp")
        for number, (folder, name) in enumerate(map(os.path.split, paths))
    ]


@contextmanager
def marked_as_live(temporary: str) -> Iterator[None]:
    """One file in a folder speaks for its run. The mark goes when the process does."""
    with ExitStack() as stack:
        if sys.platform != "win32":  # where being open is the mark
            with suppress(OSError):
                _lock(stack.enter_context(open(temporary, "r+b")))
        yield


def _lock(file: IO[bytes]) -> None:
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _may_be_live(temporary: str) -> bool:
    try:
        if sys.platform == "win32":
            os.rename(temporary, temporary)  # which fails while it is open
        else:
            with open(temporary, "r+b") as file:
                _lock(file)
    except OSError:
        return True
    return False


def remove_leftovers(path: str) -> None:
    """Those of this destination, and of its shards."""
    folder, name = os.path.split(os.path.realpath(path))
    by_run: dict[str, list[re.Match[str]]] = {}
    with suppress(OSError):
        for match in filter(None, map(_TEMPORARY.fullmatch, os.listdir(folder))):
            by_run.setdefault(match[2], []).append(match)
    for matches in by_run.values():
        if not any(_belongs_to(name, match[1]) for match in matches):
            continue
        leftovers = [os.path.join(folder, match[0]) for match in matches]
        if all(os.path.isfile(found) and not _may_be_live(found) for found in leftovers):
            for leftover in leftovers:
                with suppress(OSError):
                    os.unlink(leftover)


def _belongs_to(destination: str, shortened: str) -> bool:
    stem = destination.removesuffix(".gguf")
    as_shard = shortened[: len(stem)] + re.sub("[0-9]", "0", shortened[len(stem) :])
    whole, shard = destination[:KEPT_CHARACTERS], (stem + _SHARD_ENDING)[:KEPT_CHARACTERS]
    return shortened == whole or as_shard == shard

"""Making a release's folder ready, and the command that uploads it."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from ..containers.destinations import try_folder
from ..containers.kept_folder import space_held
from ..containers.output_file import writing
from ..errors import BadValueError, MissingPathError, NoSpaceError, printable
from ..model.model import Container
from ..parsing.byte_sizes import size_text
from .identity import Identity
from .record import NAME, Record
from .rungs import Rung
from .tags import SHARD, label_in_name

_LOCK = ".ggmlq-release.lock"


def check_release_folder(folder: str, source: str) -> None:
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise BadValueError(f"{printable(folder)} is a file; name a folder for the release.")
    if not os.path.isdir(os.path.dirname(os.path.abspath(folder))):
        raise MissingPathError(
            f"The folder of {printable(folder)} does not exist; create it first."
        )
    _refuse_sources_folder(folder, source)
    try_folder(os.path.join(folder, NAME) if os.path.isdir(folder) else os.path.abspath(folder))


def _refuse_sources_folder(folder: str, source: str) -> None:
    """The card would become the checkpoint's own."""
    if os.path.isdir(folder) and os.path.isdir(source) and os.path.samefile(folder, source):
        raise BadValueError(f"{printable(folder)} is the source's own folder; choose another.")


@contextmanager
def opened_folder(folder: str, inputs: Sequence[str], *, force: bool) -> Iterator[Record]:
    """Yields its record. A new folder goes again if nothing was finished in it."""
    for place, name in map(os.path.split, inputs):
        if name == "config.json":  # the source may have been named by a file beside it
            _refuse_sources_folder(folder, place or os.curdir)
    is_new = not os.path.isdir(folder)
    with writing([]):  # which makes SIGTERM unwind
        os.makedirs(folder, exist_ok=True)
        try:
            with _alone_in(folder):
                record = Record(folder, inputs, force=force)
                _tidy(record)  # after a killed run
                os.makedirs(record.work, exist_ok=True)
                try:
                    yield record
                finally:
                    _tidy(record)
        finally:
            if is_new:
                with suppress(OSError):
                    os.rmdir(folder)


def _tidy(record: Record) -> None:
    """Removes all that is unfinished from the work folder, and the folder if that empties it."""
    finished = {name for product in record.waiting.values() for name in product.stamps}
    if not finished:
        shutil.rmtree(record.work, ignore_errors=True)
        return
    for name in set(os.listdir(record.work)) - finished:
        with suppress(OSError):
            os.unlink(os.path.join(record.work, name))


@contextmanager
def _alone_in(folder: str) -> Iterator[None]:
    lock = FileLock(os.path.join(folder, _LOCK))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BadValueError(
            f"Another release is being written to {printable(folder)}; wait for it."
        ) from None
    try:
        yield
    finally:
        with suppress(OSError):  # on Windows, releasing the lock removes its file
            os.unlink(lock.lock_file)
        lock.release()


def check_names(record: Record, identity: Identity, rungs: Sequence[Rung]) -> None:
    """A file's tag and its shards may not be known yet, so any of them counts."""
    labels = (
        re.escape(rung.label)
        if rung.is_preset
        else re.escape(label_in_name(rung.label)) + r"(-\w+)?"
        for rung in rungs
    )
    start, end = map(re.escape, identity.file_name("*").split("*"))
    pattern = re.compile(f"{start}(?:{'|'.join(labels)}){end}", re.I)
    names = os.listdir(record.folder)
    record.check_replaceable(name for name in names if pattern.fullmatch(SHARD.sub("", name)))


def check_room(folder: str, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    room = usage.free + space_held(folder)
    if usage.total and room < needed:  # some network drives report zeros
        raise NoSpaceError(
            f"The release needs about {size_text(needed)} of space in {printable(folder)}, and its "
            f"disk has {size_text(usage.free)} free; make room, or give fewer targets."
        )


def upload_command(folder: str, identity: Identity, names: Iterable[str]) -> str:
    """A repository without an owner is the account's that is logged in.

    Each file is named in full: `hf` takes one pattern to a flag, and on Windows expands wildcards.
    """
    form = "GGML" if identity.container is Container.LEGACY else "GGUF"
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", identity.stem)[:90].strip("-.") or "model"
    place = os.path.join(os.curdir, folder) if folder.startswith("-") else folder
    words = ["hf", "upload", f"{name}-{form}", place, "."]
    words += [word for file in names for word in ("--include", file)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

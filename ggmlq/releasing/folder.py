"""Making a release's folder ready, and the command that uploads it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ..containers.destinations import try_folder
from ..containers.kept_folder import space_held
from ..containers.output_file import writing
from ..containers.temporary_files import remove_leftovers
from ..errors import BadValueError, MissingPathError, NoSpaceError, printable
from ..model.model import Container
from ..parsing.byte_sizes import size_text
from .identity import Identity
from .record import NAME, Record
from .rungs import Rung

_SCRATCH = ".ggmlq-work"
_SHARD = re.compile(r"-[0-9]{5}-of-[0-9]{5}(?=\.gguf$)")


def check_release_folder(folder: str, source: str) -> None:
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise BadValueError(f"{printable(folder)} is a file; name a folder for the release.")
    if not os.path.isdir(os.path.dirname(os.path.abspath(folder))):
        raise MissingPathError(
            f"The folder of {printable(folder)} does not exist; create it first."
        )
    if os.path.isdir(folder) and os.path.isdir(source) and os.path.samefile(folder, source):
        raise BadValueError(f"{printable(folder)} is the source's own folder; choose another.")
    try_folder(os.path.join(folder, NAME) if os.path.isdir(folder) else os.path.abspath(folder))


@contextmanager
def opened_folder(folder: str) -> Iterator[tuple[Record, str]]:
    """Its record, and a scratch folder. A new folder goes again if nothing was finished in it."""
    is_new, scratch = not os.path.isdir(folder), os.path.join(folder, _SCRATCH)
    with writing([]):  # which makes SIGTERM unwind
        os.makedirs(folder, exist_ok=True)
        with _alone_in(folder):
            record = Record(folder)
            try:
                shutil.rmtree(scratch, ignore_errors=True)  # a killed run's
                os.mkdir(scratch)
                for name in record.claimed:
                    remove_leftovers(record.path(name))
                record.forget_missing()
                yield record, scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
                with suppress(OSError):
                    record.close()
                    if is_new:
                        os.rmdir(folder)


@contextmanager
def _alone_in(folder: str) -> Iterator[None]:
    """Windows, and some file systems, cannot lock a folder."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise BadValueError(
                    f"Another release is being written to {printable(folder)}; wait for it."
                ) from None
            except OSError:
                pass
        yield


def check_names(record: Record, identity: Identity, rungs: Sequence[Rung]) -> None:
    """A file's type and its shards may not be known yet, so any of them counts."""
    labels = (re.escape(rung.label) + ("" if rung.is_preset else r"-\w+") for rung in rungs)
    start, end = map(re.escape, identity.file_name("*").split("*"))
    pattern = re.compile(f"{start}(?:{'|'.join(labels)}){end}", re.I)
    names = os.listdir(record.folder)
    record.refuse_foreign(name for name in names if pattern.fullmatch(_SHARD.sub("", name)))


def check_room(folder: str, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    room = usage.free + space_held(folder)
    if usage.total and room < needed:  # some network drives report zeros
        raise NoSpaceError(
            f"The release needs about {size_text(needed)} of space in {printable(folder)}, and its "
            f"disk has {size_text(usage.free)} free; make room, or give fewer targets."
        )


def upload_command(folder: str, identity: Identity) -> str:
    """A repository without an owner is the account's that is logged in."""
    form = "GGML" if identity.container is Container.LEGACY else "GGUF"
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", identity.stem)[:90].strip("-.") or "model"
    place = os.path.join(os.curdir, folder) if folder.startswith("-") else folder
    words = ["hf", "upload", f"{name}-{form}", place, ".", "--exclude", ".*"]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

"""Making a release's folder ready, and the command that uploads it.

Telling whether a folder's earlier release is of this model, wherever either has been copied.
"""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np
from filelock import FileLock, Timeout

from ..errors import (
    BadValueError,
    ExistsError,
    GgmlqError,
    MissingPathError,
    NoSpaceError,
    option,
    printable,
)
from ..files.destinations import try_folder
from ..files.output_file import writing
from ..files.scratch import space_held
from ..inputs import size_text
from ..kernels.pieces import PIECE_WEIGHTS, Piece
from ..model.model import Container, LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType
from ..source import SourceSpec
from .files import SHARD, label_in_name
from .identity import Identity
from .record import NAME, Product, Record, digest
from .targets import Rung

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


_LEAST_COSINE = 0.8  # between a model's weights and their coarsest quantization


def claim_for_model(record: Record, model: LazyModel, identity: Identity) -> None:
    """With `force`, another model's files are no longer the release's, and so are not deleted."""
    fingerprint = digest(sorted(t.read(_first_row(t)).tobytes() for t in model.tensors if t.size))
    earlier = [*record.products.values(), *record.waiting.values()]
    if record.model:
        is_same = record.model == fingerprint
    else:
        files = [product for product in earlier if "target" in product.facts]
        is_same = any(identity.stem in product.name for product in earlier) and (
            not files or any(_was_made_from(file, model) for file in files)
        )
    if earlier and not is_same and not record.force:
        raise ExistsError(
            f"{printable(record.folder)} holds the release of another model, or of other weights "
            f"({printable(earlier[-1].name)}). Choose another folder, or pass "
            f"{option('force', True)} to replace what is in the way."
        )
    if not is_same:
        record.products, record.waiting = {}, {}
    record.model = fingerprint


def _first_row(tensor: LazyTensor) -> Piece:
    return Piece(0, min(tensor.columns, PIECE_WEIGHTS))


def _was_made_from(product: Product, model: LazyModel) -> bool:
    """ggmlq 0.1.0 recorded no fingerprint, so its files themselves are compared with the model."""
    originals = {(t.section, t.name, t.shape): t for t in model.tensors if t.size}
    cosines = []
    with suppress(GgmlqError, OSError), closing(SourceSpec(product.paths[0]).open()) as file:
        for tensor in file.tensors:
            if original := originals.get((tensor.section, tensor.name, tensor.shape)):
                a, b = (t.read_floats(_first_row(t)).astype(np.float64) for t in (tensor, original))
                if tensor.qtype is QType.F32 and not np.allclose(a, b):
                    return False
                if tensor.qtype is not QType.F32 and a.any() and b.any():
                    cosines.append(a @ b / np.sqrt((a @ a) * (b @ b)))
        return not cosines or bool(np.median(cosines) > _LEAST_COSINE)
    return False

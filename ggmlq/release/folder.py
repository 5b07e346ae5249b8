"""A release's folder: whose it is, what may be written in it, and the command that uploads it."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np

from ..checkpoints.description import CARD
from ..errors import BadValueError, ExistsError, GgmlqError, NoSpaceError, option, printable
from ..files.destinations import try_folder
from ..files.output_file import save_bytes
from ..files.scratch import locked, space_held, unwinding_on_termination
from ..inputs import size_text
from ..kernels.pieces import PIECE_WEIGHTS, Piece
from ..measuring.divergence import cosine
from ..model.model import LazyModel
from ..model.tensor import LazyTensor
from ..qtype import QType
from ..remarks import warn
from ..source import SourceSpec
from .identity import SHARD, Identity, label_in_name
from .record import NAME, Artifact, Record, digest
from .targets import ReleaseTarget

_LOCK = ".ggmlq-release.lock"
_LEAST_COSINE = 0.8  # between a model's weights and their coarsest quantization
_SECOND_CARD = "README.ggmlq.md"
_SEAL = b"\n<!-- ggmlq release rewrites this card until it is edited. %s -->\n"
_MOST_CARD_BYTES = 1 << 20


def check_release_folder(folder: str, source: str) -> None:
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise BadValueError(f"{printable(folder)} is a file; name a folder for the release.")
    _refuse_sources_folder(folder, source)
    try_folder(os.path.join(folder, NAME) if os.path.isdir(folder) else os.path.normpath(folder))


def _refuse_sources_folder(folder: str, source: str) -> None:
    """Refuse the checkpoint's folder, where the card would become the checkpoint's own."""
    if os.path.isdir(folder) and os.path.isdir(source) and os.path.samefile(folder, source):
        raise BadValueError(f"{printable(folder)} is the source's own folder; choose another.")


@contextmanager
def opened_folder(folder: str, inputs: Sequence[str], *, force: bool) -> Iterator[Record]:
    """Lock the folder, and yield its record. A new one goes again if nothing was finished in it."""
    for place, name in map(os.path.split, inputs):
        if name == "config.json":  # the source may have been named by a file beside it
            _refuse_sources_folder(folder, place or os.curdir)
    is_new = not os.path.isdir(folder)
    busy = f"Another release is being written to {printable(folder)}; wait for it."
    with unwinding_on_termination():
        os.makedirs(folder, exist_ok=True)
        try:
            with locked(os.path.join(folder, _LOCK), busy):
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
    """Remove all that is unfinished from the work folder, and the folder if that empties it."""
    finished = {name for artifact in record.waiting.values() for name in artifact.stamps}
    if not finished:
        shutil.rmtree(record.work, ignore_errors=True)
        return
    for name in set(os.listdir(record.work)) - finished:
        with suppress(OSError):
            os.unlink(os.path.join(record.work, name))


def check_names(record: Record, identity: Identity, targets: Sequence[ReleaseTarget]) -> None:
    """Refuse files in the targets' way. Tags and shards are not yet known, so any count."""
    labels = (
        re.escape(t.label) if t.is_preset else re.escape(label_in_name(t.label)) + r"(-\w+)?"
        for t in targets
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
    """Return the command. A repository with no owner is the logged-in account's.

    Each file is named in full: `hf` takes one pattern to a flag, and on Windows expands wildcards.
    """
    place = os.path.join(os.curdir, folder) if folder.startswith("-") else folder
    words = ["hf", "upload", identity.published_as or identity.repository_name, place, "."]
    words += [word for file in names for word in ("--include", file)]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def claim_for_model(record: Record, model: LazyModel, identity: Identity) -> None:
    """Refuse another model's folder. With `force`, its files are only forgotten, not deleted."""
    fingerprint = digest(sorted(t.read(_first_row(t)).tobytes() for t in model.tensors if t.size))
    earlier = [*record.published.values(), *record.waiting.values()]
    if record.model:
        is_same = record.model == fingerprint
    else:
        files = [artifact for artifact in earlier if artifact.is_model]
        is_same = any(identity.stem in artifact.name for artifact in earlier) and (
            not files or any(_was_made_from(file, model) for file in files)
        )
    if earlier and not is_same and not record.force:
        raise ExistsError(
            f"{printable(record.folder)} holds the release of another model, or of other weights "
            f"({printable(earlier[-1].name)}). Choose another folder, or pass "
            f"{option('force', True)} to replace what is in the way."
        )
    if not is_same:
        record.published, record.waiting = {}, {}
    record.model = fingerprint


def _first_row(tensor: LazyTensor) -> Piece:
    return Piece(0, min(tensor.columns, PIECE_WEIGHTS))


def _was_made_from(artifact: Artifact, model: LazyModel) -> bool:
    """Compare a file itself with the model, since ggmlq 0.1.0 recorded no fingerprint."""
    originals = {(t.section, t.name, t.shape): t for t in model.tensors if t.size}
    cosines = []
    with suppress(GgmlqError, OSError), closing(SourceSpec(artifact.paths[0]).open()) as file:
        for tensor in file.tensors:
            if original := originals.get((tensor.section, tensor.name, tensor.shape)):
                a, b = (t.read_floats(_first_row(t)) for t in (tensor, original))
                if tensor.qtype is QType.F32 and not np.allclose(a, b):
                    return False
                if tensor.qtype is not QType.F32 and a.any() and b.any():
                    cosines.append(cosine(a, b))
        return not cosines or bool(np.median(cosines) > _LEAST_COSINE)
    return False


def _sealed(card: bytes) -> bytes:
    return card + _SEAL % hashlib.sha256(card).hexdigest()[:16].encode()


def _is_unedited(path: str) -> bool:
    """Return whether it is a card as a release left it, but for line endings, which git changes."""
    if not os.path.isfile(path) or os.path.islink(path):
        return False
    with open(path, "rb") as file:
        data = file.read(_MOST_CARD_BYTES).replace(b"\r\n", b"\n")
    return data == _sealed(data[: -len(_sealed(b""))])


def card_name(record: Record, *, continues: bool) -> str:
    """Return the card's name. An earlier card is this model's only if the release `continues`."""
    for name in (CARD, _SECOND_CARD):
        path = record.path(name)
        if record.is_input(name) or os.path.isdir(path):
            continue
        if record.force or not os.path.lexists(path) or (continues and _is_unedited(path)):
            return name
    record.check_replaceable([_SECOND_CARD])
    return _SECOND_CARD


def write_card(record: Record, text: str, *, continues: bool) -> str:
    """Write the card without harming one that is somebody else's, and return its name."""
    name = card_name(record, continues=continues)
    path, second = record.path(name), record.path(_SECOND_CARD)
    if os.path.islink(path):  # what it leads to is not in the way
        os.unlink(path)
    save_bytes(path, _sealed(text.encode()), force=True)
    if name != CARD:
        warn(
            f"{printable(record.path(CARD))} is your own, or was edited, and is left as it is and "
            f"out of the upload. The new card is {printable(path)}. The Hub shows only a {CARD}: "
            f"to publish yours, add `--include {CARD}` to the upload command."
        )
    elif continues and _is_unedited(second) and not record.is_input(_SECOND_CARD):
        os.unlink(second)
    return name

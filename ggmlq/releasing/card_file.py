"""Writing a card without harming one that is somebody else's, and the files that go with it."""

import hashlib
import os
import re
from collections.abc import Sequence
from importlib.util import find_spec

from ..containers.input_file import InputFiles
from ..containers.output_file import save_bytes
from ..errors import GgmlqError, printable
from ..measuring.chart import divergence_chart
from ..remarks import note, warn
from ..sources.description import CARD
from ..sources.hub import folder_at
from ..sources.hub_address import is_folder
from .files import ReleasedFile, relative_loss
from .identity import Identity
from .record import Record, digest

_CHART = "chart"  # its key in the record
_SECOND_CARD = "README.ggmlq.md"
_SEAL = b"\n<!-- ggmlq release rewrites this card until it is edited. %s -->\n"
_LICENCE = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY)[\w.-]{0,40}", re.I)
_MOST_BYTES = 1 << 20


def _sealed(card: bytes) -> bytes:
    return card + _SEAL % hashlib.sha256(card).hexdigest()[:16].encode()


def _is_free(path: str) -> bool:
    """Whether nothing is there, or a card exactly as a release left it."""
    if not os.path.isfile(path) or os.path.islink(path):
        return not os.path.lexists(path)
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES)
    return data == _sealed(data[: -len(_sealed(b""))])


def write_card(folder: str, text: str) -> str | None:
    """Returns where it went."""
    usual, second = (os.path.join(folder, name) for name in (CARD, _SECOND_CARD))
    path = next(filter(_is_free, (usual, second)), None)
    if path is not None:
        save_bytes(path, _sealed(text.encode()))
    if path == usual and os.path.exists(second) and _is_free(second):
        os.unlink(second)
    if path != usual:
        instead = f"The new card is {printable(path)}." if path else f"So is {_SECOND_CARD}."
        warn(f"{printable(usual)} is your own, or was edited, and is left as it is. {instead}")
    return path


def write_chart(record: Record, identity: Identity, files: Sequence[ReleasedFile]) -> str | None:
    """Returns its name."""
    name = identity.chart_name
    inputs = digest(name, [(f.target, f.nbytes, f.mean_kld, f.mean_cosine) for f in files])
    if record.finished(_CHART, inputs):
        return name
    record.remove(_CHART)
    points = [(file.target, file) for file in files if relative_loss(file) is not None]
    if not points:
        return None
    if find_spec("matplotlib") is None:
        note("The card's chart needs ggmlq's `plot` extra: pip install matplotlib")
        return None
    if os.path.lexists(record.path(name)) and name not in record.claimed:
        warn(f"The card has no chart, since {printable(record.path(name))} is your own.")
        return None
    record.claim([name])
    save_bytes(record.path(name), divergence_chart(points, identity.stem, "png"))
    record.add(_CHART, inputs, "", [name])
    return name


def copy_licences(source: str, destination: str) -> None:
    """Many licences ask that they go with every copy of the model."""
    if not is_folder(source):
        return
    try:
        folder = folder_at(source, InputFiles())
        for name in filter(_LICENCE.fullmatch, folder.names()):
            path, copy = folder.find(name), os.path.join(destination, name)
            is_small = path and os.path.isfile(path) and os.path.getsize(path) <= _MOST_BYTES
            if path and is_small and not os.path.lexists(copy):
                with open(path, "rb") as file:
                    save_bytes(copy, file.read())
    except GgmlqError as error:
        warn(f"The licence's files were not copied: {error}")

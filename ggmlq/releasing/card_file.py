"""Writing a card without harming one that is somebody else's, and the chart that goes with it."""

import hashlib
import os
from collections.abc import Sequence
from importlib.util import find_spec

from ..containers.output_file import save_bytes
from ..errors import printable
from ..measuring.chart import divergence_chart
from ..remarks import note, warn
from ..sources.description import CARD
from .files import ReleasedFile, relative_loss
from .identity import Identity
from .record import Record

CHART = "chart"  # its key in the record
_SECOND_CARD = "README.ggmlq.md"
_SEAL = b"\n<!-- ggmlq release rewrites this card until it is edited. %s -->\n"
_MOST_BYTES = 1 << 20


def _sealed(card: bytes) -> bytes:
    return card + _SEAL % hashlib.sha256(card).hexdigest()[:16].encode()


def _is_unedited(path: str) -> bool:
    """Whether it is a card as a release left it, but for the line endings that git may change."""
    if not os.path.isfile(path) or os.path.islink(path):
        return False
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES).replace(b"\r\n", b"\n")
    return data == _sealed(data[: -len(_sealed(b""))])


def card_name(record: Record, *, continues: bool) -> str:
    """Returns the card's name. An earlier card is this model's only if the release `continues`."""
    for name in (CARD, _SECOND_CARD):
        path = record.path(name)
        if record.is_input(name) or os.path.isdir(path):
            continue
        if record.force or not os.path.lexists(path) or (continues and _is_unedited(path)):
            return name
    record.check_replaceable([_SECOND_CARD])
    return _SECOND_CARD


def write_card(record: Record, text: str, *, continues: bool) -> str:
    """Returns its name."""
    name = card_name(record, continues=continues)
    path, second = record.path(name), record.path(_SECOND_CARD)
    if os.path.islink(path):  # what it leads to is not in the way
        os.unlink(path)
    save_bytes(path, _sealed(text.encode()))
    if name != CARD:
        warn(
            f"{printable(record.path(CARD))} is your own, or was edited, and is left as it is and "
            f"out of the upload. The new card is {printable(path)}. The Hub shows only a {CARD}: "
            f"to publish yours, add `--include {CARD}` to the upload command."
        )
    elif continues and _is_unedited(second) and not record.is_input(_SECOND_CARD):
        os.unlink(second)
    return name


def draw_chart(identity: Identity, files: Sequence[ReleasedFile]) -> bytes | None:
    points = [(file.target, file) for file in files if relative_loss(file) is not None]
    if points and find_spec("matplotlib") is None:
        note("The card's chart needs ggmlq's `plot` extra: pip install matplotlib")
    elif points:
        return divergence_chart(points, identity.stem, "png")
    return None

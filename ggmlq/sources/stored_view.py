"""A checkpoint's tensors as they are stored, for showing one that cannot be opened as a model."""

from contextlib import closing
from typing import NamedTuple

from ..containers.entry import Entry
from ..containers.input_file import InputFiles
from .hub import folder_at
from .hub_address import is_folder, split_location
from .weights import read_weights, weights_name


class StoredView(NamedTuple):
    format: str
    notes: dict[str, str]
    entries: list[Entry]
    nbytes: int


def stored_view(location: str) -> StoredView:
    """From the headers alone."""
    with closing(InputFiles(headers_only=True)) as files:
        place, name = (location, None) if is_folder(location) else split_location(location)
        folder = folder_at(place, files)
        weights = read_weights(folder, name or weights_name(folder), packed_too=True)
        return StoredView(weights.format, weights.notes, weights.entries, files.nbytes)

"""Reading what torch.save writes, without torch: a pickle, and the storages that it refers to.

Since PyTorch 1.6 they are the members of a zip archive. Before, five pickles came first, and then
each storage after its element count.
"""

import math
from collections.abc import Callable

from ..errors import quoted
from . import torch_zip
from .entry import BITS, Entry
from .input_file import Cursor, InputFile
from .torch_pickle import read_pickle
from .torch_tensors import Storage, View, find_views, read_storage

_OLD_MAGIC = 0x1950A86A20F9469CFC6C

Locate = Callable[[str], tuple[int, int]]  # from a storage's key to its offset and size


def read_torch(file: InputFile) -> tuple[list[Entry], list[str]]:
    """The model's tensors, and the keys of others that were left out, such as an optimizer's."""
    root, locate = _open_zip(file) if file.head(4) == torch_zip.MAGIC else _open_old_form(file)
    views, left_out = find_views(file, root)
    return [_entry(file, view, *locate(view.storage.key)) for view in views], left_out


def _open_zip(file: InputFile) -> tuple[object, Locate]:
    archive = torch_zip.Archive(file)
    if "constants.pkl" in archive:
        raise file.error("is a TorchScript program; save its state_dict with torch.save")
    if "byteorder" in archive:
        offset, size = archive.span("byteorder")
        if file.read(offset, min(size, 8)).tobytes() != b"little":
            raise file.error("is big-endian; load and save it with torch on a little-endian CPU")
    offset, size = archive.span("data.pkl")
    cursor = Cursor(file, offset)
    root = read_pickle(cursor).value
    if cursor.position > offset + size:
        raise file.error("is corrupt: its pickle has no end. Download or copy it again")
    return root, lambda key: archive.span(f"data/{key}")


def _open_old_form(file: InputFile) -> tuple[object, Locate]:
    cursor = Cursor(file)
    magic = read_pickle(cursor).value
    if type(magic) is not int or magic != _OLD_MAGIC:
        raise file.error("is a pickle that torch.save did not write; save the weights with it")
    read_pickle(cursor)  # the version
    read_pickle(cursor)  # the machine's byte order; the data is little-endian regardless
    root, references = read_pickle(cursor)
    storages: dict[str, Storage] = {}
    for reference in references:
        storage = read_storage(file, reference)[0]
        storages.setdefault(storage.key, storage)
    keys = read_pickle(cursor).value
    is_texts = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not is_texts or len(keys) != len(storages) or set(keys) != storages.keys():
        raise file.error("is corrupt: its list of storages is not that of its tensors")
    spans, position = {}, cursor.position
    file.require(position + sum(8 + s.nbytes for s in storages.values()), "the tensor data")
    for key in keys:
        storage = storages[key]
        count = int.from_bytes(file.read(position, 8).tobytes(), "little")
        if count * storage.element_bytes != storage.nbytes:
            raise file.error(f"is corrupt: storage {quoted(key)} has another size than it should")
        spans[key] = position + 8, storage.nbytes
        position += 8 + storage.nbytes
    return root, spans.__getitem__


def _entry(file: InputFile, view: View, offset: int, size: int) -> Entry:
    if size != view.storage.nbytes:
        raise file.error(
            f"is corrupt: the storage of tensor {quoted(view.name)} has {size} bytes, not "
            f"{view.storage.nbytes}. Download or copy it again"
        )
    nbytes = math.prod(view.shape) * BITS[view.dtype] // 8
    strides = view.strides if nbytes and not _is_contiguous(view) else None
    return Entry(file, view.name, view.dtype, view.shape, offset + view.offset, nbytes, strides)


def _is_contiguous(view: View) -> bool:
    return all(
        extent == 1 or view.strides[axis] == math.prod(view.shape[axis + 1 :])
        for axis, extent in enumerate(view.shape)
    )

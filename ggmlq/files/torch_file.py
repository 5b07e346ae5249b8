"""Reading what torch.save writes, without torch: a pickle, and the storages that it refers to.

Since PyTorch 1.6 they are the members of a zip archive. Before, five pickles came first, and then
each storage after its element count.
"""

import io
import math
import os
import struct
import zipfile
from collections.abc import Callable

from ..errors import printable, quoted
from .input_file import Cursor, InputFile
from .safetensors import BITS, Entry
from .torch_pickle import read_pickle
from .torch_tensors import Storage, View, find_views, read_storage

_MAX_DIRECTORY_BYTES = 32 << 20
MAGIC = b"PK\x03\x04"
_OLD_MAGIC = 0x1950A86A20F9469CFC6C

_Locate = Callable[[str], tuple[int, int]]  # from a storage's key to its offset and size


def read_torch(file: InputFile) -> tuple[list[Entry], list[str]]:
    """Return the model's tensors, and the keys of those left out, such as an optimizer's."""
    root, locate = _open_zip(file) if file.head(4) == MAGIC else _open_old_form(file)
    views, left_out = find_views(file, root)
    return [_entry(file, view, *locate(view.storage.key)) for view in views], left_out


class _DirectoryReader(io.RawIOBase):
    """A file for `zipfile` that limits each read, whatever size the directory claims."""

    def __init__(self, file: InputFile) -> None:
        self._file, self._position = file, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("a position before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(self._file.size - self._position, 0)
        count = left if size < 0 else min(size, left)
        Cursor(self._file).bounded(count, _MAX_DIRECTORY_BYTES, "the size of its zip directory")
        self._position += count
        return self._file.read(self._position - count, count).tobytes()


class _Archive:
    """The members of a zip archive, by their names inside its one folder."""

    def __init__(self, file: InputFile) -> None:
        self._file = file
        members = _list_members(file)
        pickles = [m.filename for m in members if m.filename.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            example = f", such as {quoted(members[0].filename)}" if members else ""
            raise file.error(
                f"is a zip archive of other files{example}, and no PyTorch checkpoint; if a model "
                "is inside, unpack it first"
            )
        folder = pickles[0].removesuffix("data.pkl")
        inside = [member for member in members if member.filename.startswith(folder)]
        self._members = {member.filename.removeprefix(folder): member for member in inside}
        if len(self._members) != len(inside):
            raise file.error("is corrupt: two of its members have one name")

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def span(self, name: str) -> tuple[int, int]:
        """Return the offset and the size of a member's bytes."""
        file, label = self._file, f"its member {quoted(name)}"
        if name not in self._members:
            raise file.error(f"is corrupt: {label} is missing. Download or copy it again")
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
            raise file.error(
                f"has {label} compressed or encrypted, which torch.save never does; unzip it, and "
                "zip it again with `zip -0 -r`"
            )
        cursor = Cursor(file, member.header_offset)
        cursor.bounded(member.header_offset, file.size, f"the offset of {label}")
        magic, name_size, extra_size = cursor.unpack("4s22xHH", label)
        if magic != MAGIC:
            raise file.error(f"is corrupt: {label} is not where the directory says")
        cursor.skip(name_size + extra_size, label)
        return cursor.skip(member.file_size, label), member.file_size


def _list_members(file: InputFile) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(_DirectoryReader(file)) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError, struct.error, OSError) as error:
        raise file.error(
            f"is cut off or corrupt: it starts as a zip archive, like PyTorch's pickles, and its "
            f"{file.size} bytes end in no valid directory ({printable(error)[:100]}). Download or "
            "copy it again, or use the model's safetensors version"
        ) from error


def _open_zip(file: InputFile) -> tuple[object, _Locate]:
    archive = _Archive(file)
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


def _open_old_form(file: InputFile) -> tuple[object, _Locate]:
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

"""Where the members of torch.save's zip archive lie."""

import io
import os
import struct
import zipfile

from ..errors import printable, quoted
from .input_file import Cursor, InputFile

MAX_DIRECTORY_BYTES = 32 << 20
MAGIC = b"PK\x03\x04"


class _DirectoryReader(io.RawIOBase):
    """For `zipfile`, which reads as much as the archive says that its directory has."""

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
        Cursor(self._file).bounded(count, MAX_DIRECTORY_BYTES, "the size of its zip directory")
        self._position += count
        return self._file.read(self._position - count, count).tobytes()


class Archive:
    """Members go by their names inside the archive's one folder."""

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
        """The offset and the size of a member's bytes."""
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

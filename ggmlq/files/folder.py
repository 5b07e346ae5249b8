"""The folder of a checkpoint or an adapter, and files that are not what their names say."""

import os

from ..errors import MissingPathError, printable
from ..inputs import parse_json, read_text
from ..settings import Settings
from .input_file import InputFile, InputFiles

_MAX_TEXT_BYTES = 256 << 20
# Any zip archive or binary pickle, so that the reader can say what else it is.
_TORCH_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_IMPOSTORS = (
    (
        (b"version https://git-lfs",),
        "is a Git LFS pointer, not the data; run `git lfs pull`, or download the file itself",
    ),
    (
        (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml"),
        "is an HTML page, probably an error or a login page; download the raw file again",
    ),
    ((b"pk\x03\x04",), "is a zip archive or a PyTorch checkpoint; give the file that is meant"),
    ((b"\x80\x02\x8a\x0a", b"\x80\x02}", b"\x80\x02c", b"\x80\x03}", b"\x80\x03c", b"\x80\x04\x95",
      b"\x80\x05\x95"), "is a pickle or a PyTorch checkpoint; give the file that is meant"),
    ((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zxz"), "is compressed; unpack it first"),
    (
        (b"tjgg", b"fmgg", b"algg"),
        "is in a llama.cpp format from before GGUF; convert the original checkpoint instead",
    ),
)  # fmt: skip


def starts_like_torch(file: InputFile) -> bool:
    return file.head(4).startswith(_TORCH_STARTS)


def refuse_impostors(file: InputFile) -> None:
    """Say what a file really is, if it is a Git LFS pointer, a web page or the like."""
    if file.size == 0:
        raise file.error("is empty; download or copy it again")
    head = file.head(256).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signatures, problem in _IMPOSTORS:
        if head.startswith(signatures):
            raise file.error(problem)


class Folder:
    """A local folder. Every file that is read is added to `files`, whose owner closes them."""

    def __init__(self, path: str, files: InputFiles) -> None:
        self.path, self.files = path, files

    def find(self, name: str) -> str | None:
        path = os.path.join(self.path, name)
        return path if os.path.exists(path) else None

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path or os.curdir))

    def open(self, name: str) -> InputFile:
        path = self.find(name)
        if path is None:
            raise MissingPathError(
                f"{printable(os.path.join(self.path, name))} is missing; download it too."
            )
        return self.files.open(path)

    def text(self, name: str) -> str:
        file = self.open(name)
        refuse_impostors(file)
        file.close()
        return read_text(file.path, _MAX_TEXT_BYTES)

    def settings(self, name: str, *, required: bool = False) -> Settings:
        origin = os.path.join(self.path, name)
        present = required or self.find(name)
        return Settings(parse_json(self.text(name), origin) if present else {}, origin)

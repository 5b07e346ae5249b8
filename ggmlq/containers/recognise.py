"""Saying what a file is, when it is not what was asked for."""

from .input_file import InputFile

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
    if file.size == 0:
        raise file.error("is empty; download or copy it again")
    head = file.head(256).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signatures, problem in _IMPOSTORS:
        if head.startswith(signatures):
            raise file.error(problem)

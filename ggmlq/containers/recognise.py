"""Saying what a file is, when it is not what was asked for."""

from .input_file import InputFile

_PICKLE = (
    "is a {} checkpoint, and loading one can run its code; use the model's safetensors version"
)
_IMPOSTORS = (
    (
        (b"version https://git-lfs",),
        "is a Git LFS pointer, not the data; run `git lfs pull`, or download the file itself",
    ),
    (
        (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml"),
        "is an HTML page, probably an error or a login page; download the raw file again",
    ),
    ((b"pk\x03\x04",), _PICKLE.format("zip archive or a PyTorch pickle")),
    ((b"\x80\x02\x8a\x0a", b"\x80\x02}", b"\x80\x02c", b"\x80\x03}", b"\x80\x03c", b"\x80\x04\x95",
      b"\x80\x05\x95"), _PICKLE.format("pickle")),
    ((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zxz"), "is compressed; unpack it first"),
    (
        (b"tjgg", b"fmgg", b"algg"),
        "is in a llama.cpp format from before GGUF; convert the original checkpoint instead",
    ),
)  # fmt: skip


def refuse_impostors(file: InputFile) -> None:
    if file.size == 0:
        raise file.error("is empty; download or copy it again")
    head = file.head(256).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signatures, problem in _IMPOSTORS:
        if head.startswith(signatures):
            raise file.error(problem)
